"""A Pydantic AI agent is steered, then waits for an approval. Its model is scripted.

With a server up: python pydantic_ai_agent.py
"""

import asyncio
import os

from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from scenario import deploy, play, run_tests

import steerq
from steerq.integrations.pydantic_ai import run_agent, steerable

os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")


def model(history: list[ModelMessage], _: AgentInfo) -> ModelResponse:
    results = [part for each in history for part in each.parts if isinstance(part, ToolReturnPart)]
    if not results:
        return ModelResponse([ToolCallPart("run_tests")])
    if len(results) == 1:
        to = "staging" if "Staging only" in str(history) else "production"
        return ModelResponse([ToolCallPart("deploy", {"to": to})])
    return ModelResponse([TextPart(results[-1].model_response_str())])


agent = Agent(
    FunctionModel(model),
    tools=[run_tests, Tool(deploy, requires_approval=True)],
    output_type=[str, DeferredToolRequests],
)
histories: dict[str, list[ModelMessage]] = {}  # A real app keeps these in its database.


@steerable
async def handle(run: steerq.AsyncRun) -> None:
    result = await run_agent(
        run,
        agent,
        message_history=histories.get(run.session_id),
        save=lambda history: histories.update({run.session_id: history}),
    )
    if not run.paused:
        print(result.output)


if __name__ == "__main__":
    asyncio.run(play(handle))
