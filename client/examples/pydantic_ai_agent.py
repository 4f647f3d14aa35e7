"""A Pydantic AI agent is steered, then waits for an approval. Its model is scripted.

With a server up: python pydantic_ai_agent.py
"""

import asyncio
import os
from uuid import uuid4

from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import steerq
from steerq.integrations.pydantic_ai import run_agent, steerable

os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")

testing, tested = asyncio.Event(), asyncio.Event()


async def run_tests() -> str:
    """Runs the tests, which take long enough for the user to say more."""
    testing.set()
    await tested.wait()
    return "passed"


async def deploy(to: str) -> str:
    """Deploys the fix."""
    return f"Deployed to {to}"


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


async def main() -> None:
    async with steerq.AsyncClient(fail_fast=True) as sq:
        chat = sq.session(f"pydantic-ai-{uuid4().hex[:8]}")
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
