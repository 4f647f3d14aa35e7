"""An OpenAI Agents SDK agent is steered, then waits for an approval. Its model is scripted.

With a server up: python openai_agents_agent.py
"""

import asyncio
from collections import defaultdict
from uuid import uuid4

from agents import Agent, RunState, SQLiteSession, function_tool, set_tracing_disabled
from agents.items import TResponseOutputItem
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call

import steerq
from steerq.integrations.openai_agents import run_agent, steerable

set_tracing_disabled(True)

testing, tested = asyncio.Event(), asyncio.Event()


@function_tool
async def run_tests() -> str:
    """Runs the tests, which take long enough for the user to say more."""
    testing.set()
    await tested.wait()
    return "passed"


@function_tool(needs_approval=True)
async def deploy(to: str) -> str:
    """Deploys the fix."""
    return f"Deployed to {to}"


def model(call: ModelCall) -> list[TResponseOutputItem]:
    results = [item["output"] for item in call.input if "output" in item]
    if not results:
        return [function_call("run_tests", {}, call_id="1")]
    if len(results) == 1:
        to = "staging" if "Staging only" in str(call.input) else "production"
        return [function_call("deploy", {"to": to}, call_id="2")]
    return [assistant_message(results[-1])]


agent = Agent(
    name="Shipper", model=ScriptedModel([ModelStep.respond(model)] * 3), tools=[run_tests, deploy]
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


async def main() -> None:
    async with steerq.AsyncClient(fail_fast=True) as sq:
        chat = sq.session(f"openai-agents-{uuid4().hex[:8]}")
        await chat.configure(pool=chat.id)  # A pool of its own, apart from any other workers.
        done = asyncio.Event()
        worker = asyncio.create_task(sq.serve(handle, pool=chat.id, until=done))

        # The rest could be in any other process.
        async with chat.watch() as events:
            await chat.enqueue("Ship the fix")
            await testing.wait()
            await chat.steer("Staging only")
            tested.set()
            async for event in events:
                if event.kind == "run_paused" and event.run:
                    print("Approving", event.run.pause_metadata["calls"][0]["name"])
                    await chat.approve(event.run.id, {"approved": True})
                elif event.kind == "run_ended":
                    break
        done.set()
        await worker


if __name__ == "__main__":
    asyncio.run(main())
