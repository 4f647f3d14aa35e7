"""A LangChain agent is steered, then waits for an approval. Its model is scripted.

With a server up: python langchain_agent.py
"""

import asyncio
from typing import Any, Self
from uuid import uuid4

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models.fake_chat_models import FakeChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver

import steerq
from steerq.integrations.langchain import SteeringMiddleware, run_agent, steerable

testing, tested = asyncio.Event(), asyncio.Event()


async def run_tests() -> str:
    """Runs the tests, which take long enough for the user to say more."""
    testing.set()
    await tested.wait()
    return "passed"


async def deploy(to: str) -> str:
    """Deploys the fix."""
    return f"Deployed to {to}"


def reply(history: list[BaseMessage]) -> AIMessage:
    results = [message.text for message in history if isinstance(message, ToolMessage)]
    if not results:
        return AIMessage("", tool_calls=[{"id": "1", "name": "run_tests", "args": {}}])
    if len(results) == 1:
        to = "staging" if "Staging only" in str(history) else "production"
        return AIMessage("", tool_calls=[{"id": "2", "name": "deploy", "args": {"to": to}}])
    return AIMessage(results[-1])


class Model(FakeChatModel):
    def bind_tools(self, *_: Any, **__: Any) -> Self:
        return self

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=reply(messages))])


agent = create_agent(
    Model(),
    tools=[run_tests, deploy],
    middleware=[SteeringMiddleware(), HumanInTheLoopMiddleware({"deploy": True})],
    checkpointer=InMemorySaver(),  # A real app keeps checkpoints in its database.
)


@steerable
async def handle(run: steerq.AsyncRun) -> None:
    result = await run_agent(run, agent)
    if not run.paused:
        print(result["messages"][-1].text)


async def main() -> None:
    async with steerq.AsyncClient(fail_fast=True) as sq:
        chat = sq.session(f"langchain-{uuid4().hex[:8]}")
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
