"""A LangChain agent is steered, then waits for an approval. Its model is scripted.

With a server up: python langchain_agent.py
"""

import asyncio
from typing import Any, Self

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models.fake_chat_models import FakeChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from scenario import deploy, play, run_tests

import steerq
from steerq.integrations.langchain import SteeringMiddleware, run_agent, steerable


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


if __name__ == "__main__":
    asyncio.run(play(handle))
