import asyncio
import base64
from contextlib import suppress
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver

import steerq
from steerq.integrations.langchain import SteeringMiddleware, run_agent, run_agent_sync, steerable
from tests.integrations.rig import Rig
from tests.integrations.script import ModelDown, tool_of


def lines(history):
    return [line for message in history for line in _lines(message)]


def _lines(message):
    if isinstance(message, ToolMessage):
        yield f"result: {tool_of(message.tool_call_id)}"
    elif isinstance(message, AIMessage):
        yield from [f"call: {call['name']}" for call in message.tool_calls] or [
            f"assistant: {message.text}"
        ]
    else:
        for block in message.content_blocks:
            if block["type"] == "text":
                yield f"user: {block['text']}"
            else:
                source = block.get("url") or base64.b64decode(block["base64"])
                yield f"media: {block['mime_type']} {source}"


class Scripted(FakeMessagesListChatModel):
    script: Any
    responses: list = []  # noqa: RUF012

    def bind_tools(self, tools, **_):
        return self

    def _pieces(self, history):
        """The reply's chunks, and its gate among them."""
        reply, calls = self.script.answer(lines(history))
        yield ChatGenerationChunk(message=AIMessageChunk(reply.halves[0]))
        if reply.gate:
            yield reply.gate
        if reply.fails:
            raise ModelDown
        calls = [{"name": name, "args": {}, "id": call_id} for name, call_id in calls]
        yield ChatGenerationChunk(message=AIMessageChunk(reply.halves[1], tool_calls=calls))

    def _stream(self, messages, *_, **__):
        for piece in self._pieces(messages):
            if isinstance(piece, ChatGenerationChunk):
                yield piece
            else:
                piece.block()

    async def _astream(self, messages, *_, **__):
        for piece in self._pieces(messages):
            if isinstance(piece, ChatGenerationChunk):
                yield piece
            else:
                await piece.hold()

    def _generate(self, messages, *_, **__):
        return _whole(*self._stream(messages))

    async def _agenerate(self, messages, *_, **__):
        return _whole(*[chunk async for chunk in self._astream(messages)])


def _whole(first, last):
    message = AIMessage(first.text + last.text, tool_calls=last.message.tool_calls)
    return ChatResult(generations=[ChatGeneration(message=message)])


def tool(name, function, coroutine=None):
    schema = {"type": "object", "properties": {}}
    return StructuredTool(
        name=name, description=name, args_schema=schema, func=function, coroutine=coroutine
    )


class LangChain(Rig):
    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self.saver = InMemorySaver()
        self.middleware = []

    def agent(self):
        def deploy():
            self.deployed += 1
            return "deployed"

        async def adelegate():
            return (await subagent.ainvoke({"messages": "Look"}))["messages"][-1].text

        slow = tool("slow", self.slow.block, self.slow.hold)
        # Even with the middleware, it must not be steered.
        subagent = create_agent(
            Scripted(script=self.subagent_script), [slow], middleware=[SteeringMiddleware()]
        )
        delegate = tool(
            "delegate",
            lambda: subagent.invoke({"messages": "Look"})["messages"][-1].text,
            adelegate,
        )

        async def afast():
            return "fast is done"

        return create_agent(
            Scripted(script=self.script),
            [tool("fast", lambda: "fast is done", afast), slow, tool("deploy", deploy), delegate],
            middleware=[
                SteeringMiddleware(),
                ModelCallLimitMiddleware(run_limit=self.limit, exit_behavior="error"),
                HumanInTheLoopMiddleware({"deploy": True}),
                *self.middleware,
            ],
            checkpointer=self.saver if self.durable else None,
        )

    def handler(self):
        agent = self.agent()

        async def on_chunk(chunk):
            if text := _text(chunk):
                await self.on_text(text)

        @steerable
        async def handle(run):
            self.run = run
            self.note(await run_agent(run, agent, on_chunk=on_chunk if self.streams else None))

        return handle

    def note(self, result):
        if "__interrupt__" not in result:
            self.outputs.append(result["messages"][-1].text)

    def _checkpointed(self):
        checkpoint = self.saver.get({"configurable": {"thread_id": self.chat.id}})
        return checkpoint["channel_values"].get("messages", []) if checkpoint else []

    async def stored(self):
        return lines(self._checkpointed())

    async def stored_text(self):
        return str(self._checkpointed())


def _text(chunk):
    _, (message, _) = chunk
    return message.text if isinstance(message, AIMessageChunk) else ""


class BlockingLangChain(LangChain):
    def handler(self):
        agent = self.agent()

        def on_chunk(chunk):
            if text := _text(chunk):
                self.streamed.append(text)
                self.first_word.block()

        @steerable
        def handle(run):
            self.run = run
            self.note(run_agent_sync(run, agent, on_chunk=on_chunk if self.streams else None))

        return handle

    async def drain(self, **options):
        session = self.runtime.session(self.chat.id)
        return await asyncio.to_thread(session.drain, self.handler(), **options)

    async def serve(self, **options):
        await asyncio.to_thread(self.runtime.serve, self.handler(), **options)

    async def told_of_stop(self):
        with suppress(steerq.RunStopped):
            await asyncio.to_thread(self.run.wait_for_stop)
