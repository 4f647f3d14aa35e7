"""Steering for Pydantic AI.

@steerable
async def handle(run):
    await run_agent(run, agent, message_history=load(run.session_id), save=...)
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from steerq._runtime.run import AsyncRun
from steerq._views.message import Message
from steerq._views.session import Capabilities
from steerq.integrations._content import Media, Render, plain_text
from steerq.integrations._inbox import DENIED, Inbox, call_back
from steerq.integrations._setup import Handler, declare, needs

with needs("pydantic-ai-slim", extra="pydantic-ai"):
    from pydantic_ai import AgentRunResult, CallToolsNode, RunContext
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability, WrapModelRequestHandler
    from pydantic_ai.exceptions import RunCancelled, UsageLimitExceeded
    from pydantic_ai.messages import (
        BinaryContent,
        DocumentUrl,
        ImageUrl,
        ModelMessage,
        ModelRequest,
        ModelResponse,
        TextContent,
        ToolReturnPart,
        UserContent,
        UserPromptPart,
        repair_messages,
    )
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.output import PendingModelResponse
    from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults, ToolDenied
    from pydantic_ai.usage import RunUsage
    from pydantic_graph import End

__all__ = ["run_agent", "steerable"]

Output = TypeVar("Output")
Save = Callable[[list[ModelMessage]], object]
Mark = dict[str, Any]
"""The metadata by which a message is known in a history: its id and version."""


def steerable(handler: Handler) -> Handler:
    """Declares that a handler takes steers, their attachments, and preemption."""
    return declare(handler, Capabilities(attachments=True, preemption=True))


async def run_agent(
    run: AsyncRun,
    agent: AbstractAgent[Any, Output],
    user_prompt: str | Sequence[UserContent] | None = None,
    *,
    message_history: Sequence[ModelMessage] | None = None,
    save: Save | None = None,
    render: Render = plain_text,
    **options: Any,
) -> AgentRunResult[Output]:
    """`agent.run` on the run's turn, taking its steers. It pauses the run for deferred tools.

    Args:
        user_prompt: Follows the turn. For a run that the app started itself.
        save: Stores the whole history, and may be async. It is called before a model request that
            has new messages, and at the end, even after a stop or an error.
        render: A message's text, if it should say more than `content`.
        options: For `agent.run`, such as `deps` or `event_stream_handler`.
    """
    async with Inbox(run, render) as inbox:
        steering = _Steering(inbox, list(message_history or ()), save)
        try:
            result = await steering.converse(agent, user_prompt, options)
            await steering.record(result.all_messages())
            if isinstance(requests := result.output, DeferredToolRequests):
                await inbox.pause(
                    [
                        {
                            "id": call.tool_call_id,
                            "name": call.tool_name,
                            "args": call.args_as_dict(),
                        }
                        for call in (*requests.approvals, *requests.calls)
                    ]
                )
        except BaseException:
            if save and inbox.holds_run:
                await steering.record(steering.salvage())
            raise
        return result


class _Steering(AbstractCapability[Any]):
    """Given to one run, so the agents that its tools call do not have it."""

    def __init__(self, inbox: Inbox, history: list[ModelMessage], save: Save | None) -> None:
        super().__init__()
        self.history = history
        self._inbox = inbox
        self._save = save
        self._handed_over: set[str] = set()
        self._unscreened: list[Mark] = []
        self._has_new_prompt = True
        self._preempted = False

    async def converse(
        self,
        agent: AbstractAgent[Any, Output],
        user_prompt: str | Sequence[UserContent] | None,
        options: dict[str, Any],
    ) -> AgentRunResult[Output]:
        options["capabilities"] = [*(options.get("capabilities") or ()), self]
        if options.get("deferred_tool_results") is None:
            options["deferred_tool_results"] = self._approvals()
        prompt = await self._turn()
        prompt += [user_prompt] if isinstance(user_prompt, str) else user_prompt or ()
        if prompt and options["deferred_tool_results"] is None:
            # An approval that was never answered leaves calls without results.
            self.history = repair_messages(self.history)
        cut_runs: set[str | None] = set()
        while True:
            try:
                result: AgentRunResult[Output] = await agent.run(
                    prompt or None, message_history=self.history, **options
                )
            except RunCancelled as cut:
                if not self._preempted:
                    raise
                self._preempted = False
                self.history = repair_messages(cut.all_messages())
                cut_runs.add(cut.run_id)
                prompt = [part for steer in self._take_new() for part in await self._parts(steer)]
                options.update(usage=cut.usage, conversation_id=cut.conversation_id)
                options.update(deferred_tool_results=None, run_id=None)
            else:
                self.history = result.all_messages()
                # An app that appends `new_messages()` must get those from before the cut too.
                earlier = [at for at, each in enumerate(self.history) if each.run_id in cut_runs]
                if earlier:
                    result._new_message_index = earlier[0]
                return result

    async def _turn(self) -> list[UserContent]:
        known = [(mark["steerq_id"], mark["steerq_version"]) for _, mark in _marks(self.history)]
        return [part for each in self._inbox.new_turn(known) for part in await self._parts(each)]

    def _approvals(self) -> DeferredToolResults | None:
        if (approved := self._inbox.approved) is None:
            return None
        pending: list[str] = []
        for message in self.history:
            if isinstance(message, ModelResponse):
                pending = [call.tool_call_id for call in message.tool_calls]
            else:
                done = {p.tool_call_id for p in message.parts if isinstance(p, ToolReturnPart)}
                pending = [each for each in pending if each not in done]
        answer = approved or ToolDenied(DENIED)
        return DeferredToolResults(approvals=dict.fromkeys(pending, answer)) if pending else None

    def salvage(self) -> list[ModelMessage]:
        """A valid history, less the messages that the agent's processors have not let through."""
        kept: list[ModelMessage] = []
        for message in self.history:
            if isinstance(message, ModelResponse):
                kept.append(message)
            elif parts := [part for part in message.parts if not self._is_unscreened(part)]:
                kept.append(replace(message, parts=parts))
        return repair_messages(kept)

    def _is_unscreened(self, part: object) -> bool:
        return any(mark in self._unscreened for mark in _marks_of(part))

    async def record(self, history: list[ModelMessage]) -> None:
        if self._save:
            await call_back(self._save, list(history))
        await self._inbox.confirm(_places(history), saved=bool(self._save))

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode):
            self._inbox.raise_if_stopped()
        return node

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        self.history = ctx.messages
        # A provider's unfinished response, such as a server tool's, may not be followed by text.
        if not isinstance(request_context.messages[-1], ModelResponse):
            # Enqueued here, steers pass through the agent's history processors like any prompt.
            await self._inbox.pull()
            await self._enqueue(ctx)
        try:
            return await handler(request_context)
        finally:
            self._inbox.stop_watching()

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        inbox, self.history = self._inbox, ctx.messages
        self._unscreened.clear()
        if inbox.claimed or self._has_new_prompt:
            self._has_new_prompt = False
            await self.record(ctx.messages)
            inbox.note_turn_recorded()
            # A processor that rewrote a steer may have dropped its mark.
            await inbox.confirm(dict.fromkeys(self._handed_over), saved=bool(self._save))
        inbox.raise_if_stopped()
        if _has_room(ctx, under_way=1):
            inbox.watch(lambda: self._cut(ctx))
        return request_context

    def _cut(self, ctx: RunContext[Any]) -> None:
        self._preempted = True
        ctx.cancel()

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        self.history = ctx.messages
        if (
            isinstance(result, End)
            and not isinstance(result.data.output, DeferredToolRequests | PendingModelResponse)
            and _has_room(ctx)
        ):
            while await self._inbox.pull(final=True) or self._inbox.claimed:
                if await self._enqueue(ctx):
                    break
                # The history has them all already.
                await self.record(ctx.messages)
        return result

    async def _enqueue(self, ctx: RunContext[Any]) -> bool:
        steers = self._take_new()
        for steer in steers:
            ctx.enqueue(ModelRequest([UserPromptPart(await self._parts(steer))]))
        return bool(steers)

    def _take_new(self) -> list[Message]:
        if not self._inbox.claimed:
            return []
        known = self._handed_over.union(_places(self.history))
        steers = [each for each in self._inbox.claimed if each.id not in known]
        self._handed_over.update(each.id for each in steers)
        return steers

    async def _parts(self, message: Message) -> list[UserContent]:
        content = await self._inbox.content(message)
        mark = {"steerq_id": message.id, "steerq_version": message.version}
        self._unscreened.append(mark)
        return [TextContent(content.text, metadata=mark), *map(_media_part, content.media)]


def _media_part(media: Media) -> UserContent:
    if media.url is None:
        return BinaryContent.narrow_type(BinaryContent(media.data, media_type=media.mime_type))
    return (ImageUrl if media.is_image else DocumentUrl)(media.url, media_type=media.mime_type)


def _has_room(ctx: RunContext[Any], under_way: int = 0) -> bool:
    """Whether the usage limits allow another request. If not, it would make an answer an error."""
    try:
        if ctx.usage_limits:
            ctx.usage_limits.check_before_request(ctx.usage + RunUsage(requests=under_way))
    except UsageLimitExceeded:
        return False
    return True


def _marks_of(part: object) -> Iterator[Mark]:
    if isinstance(part, UserPromptPart) and not isinstance(part.content, str):
        for item in part.content:
            mark = item.metadata if isinstance(item, TextContent) else None
            if isinstance(mark, dict) and "steerq_id" in mark:
                yield mark


def _marks(history: Sequence[ModelMessage]) -> Iterator[tuple[int, Mark]]:
    for index, message in enumerate(history):
        for part in message.parts:
            for mark in _marks_of(part):
                yield index, mark


def _places(history: Sequence[ModelMessage]) -> dict[str, int]:
    return {mark["steerq_id"]: index for index, mark in _marks(history)}
