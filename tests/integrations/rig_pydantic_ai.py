from pydantic_ai import Agent, DeferredToolRequests, Tool, UsageLimits
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelResponse,
    PartStartEvent,
    TextContent,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from steerq.integrations.pydantic_ai import run_agent, steerable
from tests.integrations.rig import Rig
from tests.integrations.script import ModelDown


def lines(history):
    return [line for message in history for part in message.parts for line in _lines(part)]


def _lines(part):
    match part:
        case UserPromptPart(content=str(text)):
            yield f"user: {text}"
        case UserPromptPart(content=items):
            for item in items:
                if isinstance(item, str | TextContent):
                    yield f"user: {getattr(item, 'content', item)}"
                else:
                    yield f"media: {item.media_type} {getattr(item, 'url', None) or item.data}"
        case TextPart():
            yield f"assistant: {part.content}"
        case ToolCallPart():
            yield f"call: {part.tool_name}"
        case ToolReturnPart():
            yield f"result: {part.tool_name}"


def scripted(script):
    async def respond(history, _):
        reply, calls = script.answer(lines(history))
        if reply.gate:
            await reply.gate.hold()
        if reply.fails:
            raise ModelDown
        parts = [ToolCallPart(name, {}, call_id) for name, call_id in calls]
        return ModelResponse(parts or [TextPart(reply.text)])

    async def stream(history, _):
        reply, calls = script.answer(lines(history))
        if reply.text:
            yield reply.halves[0]
        if reply.gate:
            await reply.gate.hold()
        if reply.fails:
            raise ModelDown
        for index, (name, call_id) in enumerate(calls):
            yield {index: DeltaToolCall(name, "{}", tool_call_id=call_id)}
        if reply.text:
            yield reply.halves[1]

    return FunctionModel(respond, stream_function=stream)


class PydanticAI(Rig):
    saved = b"[]"
    capabilities = ()

    def handler(self):
        async def fast():
            return "fast is done"

        async def slow():
            await self.slow.hold()
            return "slow is done"

        async def deploy():
            self.deployed += 1
            return "deployed"

        async def delegate():
            return (await Agent(scripted(self.subagent_script), tools=[slow]).run("Look")).output

        async def on_events(_, events):
            async for event in events:
                if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    await self.on_text(event.part.content)

        agent = Agent(
            scripted(self.script),
            tools=[fast, slow, delegate, Tool(deploy, requires_approval=True)],
            output_type=[str, DeferredToolRequests],
            capabilities=self.capabilities,
        )

        @steerable
        async def handle(run):
            self.run = run
            self.result = await run_agent(
                run,
                agent,
                message_history=ModelMessagesTypeAdapter.validate_json(self.saved),
                save=self.save if self.durable else None,
                usage_limits=UsageLimits(request_limit=self.limit),
                event_stream_handler=on_events if self.streams else None,
            )
            if not run.paused:
                self.outputs.append(self.result.output)

        return handle

    async def save(self, history):
        self.saved = ModelMessagesTypeAdapter.dump_json(history)

    async def stored(self):
        return lines(ModelMessagesTypeAdapter.validate_json(self.saved))

    async def stored_text(self):
        return self.saved.decode()
