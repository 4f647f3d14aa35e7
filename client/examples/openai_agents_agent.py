"""An OpenAI Agents SDK agent is steered, then waits for an approval. Its model is scripted.

With a server up: python openai_agents_agent.py
"""

import asyncio
from collections import defaultdict

from agents import Agent, RunState, SQLiteSession, function_tool, set_tracing_disabled
from agents.items import TResponseOutputItem
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call
from scenario import deploy, play, run_tests

import steerq
from steerq.integrations.openai_agents import run_agent, steerable

set_tracing_disabled(True)


def model(call: ModelCall) -> list[TResponseOutputItem]:
    results = [item["output"] for item in call.input if "output" in item]
    if not results:
        return [function_call("run_tests", {}, call_id="1")]
    if len(results) == 1:
        to = "staging" if "Staging only" in str(call.input) else "production"
        return [function_call("deploy", {"to": to}, call_id="2")]
    return [assistant_message(results[-1])]


agent = Agent(
    name="Shipper",
    model=ScriptedModel([ModelStep.respond(model)] * 3),
    tools=[function_tool(run_tests), function_tool(deploy, needs_approval=True)],
)
# A real app keeps both in its database.
sessions: dict[str, SQLiteSession] = defaultdict(lambda: SQLiteSession("in-memory"))
states: dict[str, str] = {}


@steerable
async def handle(run: steerq.AsyncRun) -> None:
    result = await run_agent(
        run,
        agent,
        await RunState.from_string(agent, states[run.id]) if run.resumed else None,
        session=sessions[run.session_id],
        save_state=lambda state: states.update({run.id: state.to_string()}),
    )
    if not run.paused:
        print(result.final_output)


if __name__ == "__main__":
    asyncio.run(play(handle))
