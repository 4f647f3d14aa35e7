"""Steering for the OpenAI Agents SDK.

@steerable
async def handle(run):
    await run_agent(run, agent, session=SQLiteSession(run.session_id, "history.db"))
"""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from steerq._runtime.run import AsyncRun
from steerq._views.message import Message
from steerq._views.session import Capabilities
from steerq.integrations._content import Content, Media, Render, plain_text
from steerq.integrations._inbox import DENIED, Inbox, call_back
from steerq.integrations._setup import Handler, declare, needs

with needs("openai-agents", extra="openai-agents"):
    from agents import (
        Agent,
        InputGuardrailTripwireTriggered,
        ItemHelpers,
        RunConfig,
        RunContextWrapper,
        RunHooks,
        RunInputQueue,
        Runner,
        RunResult,
        RunResultStreaming,
        RunState,
        Session,
        StreamEvent,
        ToolApprovalItem,
        TResponseInputItem,
        UserError,
    )
    from agents.run_config import DEFAULT_MAX_TURNS

__all__ = ["run_agent", "steerable"]

Input = str | list[TResponseInputItem] | RunState[Any]


def steerable(handler: Handler) -> Handler:
    """Declares that a handler takes steers and preemption. A steer with attachments is queued."""
    return declare(handler, Capabilities(attachments=False, preemption=True))


async def run_agent(
    run: AsyncRun,
    agent: Agent[Any],
    input: Input | None = None,
    *,
    save_state: Callable[[RunState[Any]], object] | None = None,
    on_event: Callable[[StreamEvent], object] | None = None,
    render: Render = plain_text,
    **options: Any,
) -> RunResult | RunResultStreaming:
    """`Runner.run` on the run's turn, taking its steers. It pauses the run for approvals.

    Args:
        input: Goes before the turn, such as a history that the app keeps. Or a RunState to resume.
        save_state: Stores the RunState before the run is paused, and may be async.
        on_event: Streams the run, and is called with each event. It may be async.
        render: A message's text, if it should say more than `content`.
        options: For `Runner.run`, such as `session`, `context`, `hooks` or `run_config`.
    """
    async with Inbox(run, render) as inbox:
        steering = _Steering(inbox, options)
        config = options.get("run_config") or {}
        config = RunConfig(**config) if isinstance(config, dict) else config
        if config.input_queue is not None:
            raise ValueError("steerq feeds the run's input_queue. Send your messages as steers.")
        options.update(
            hooks=steering, run_config=dataclasses.replace(config, input_queue=steering.queue)
        )
        if isinstance(input, RunState):
            turn_checks = 0
            _answer(input, inbox.approved)
            # No hook fires for a denied call, and steers may have waited through the pause.
            await steering.pull()
        elif run.resumed and input is None:
            raise ValueError("This run was paused. Pass the RunState that save_state was given.")
        else:
            turn_checks = len(agent.input_guardrails) + len(config.input_guardrails or ())
            turn = [_user_item(await inbox.content(message)) for message in run.messages]
            input = [*ItemHelpers.input_to_new_input_list(input or []), *turn]
        try:
            result = await _run(agent, input, on_event, options)
        except InputGuardrailTripwireTriggered as trip:
            if trip.run_data and len(trip.run_data.input_guardrail_results) > turn_checks:
                name = trip.guardrail_result.guardrail.get_name()
                await inbox.reject(steering.offered, f"Refused by the guardrail {name}.")
            raise
        except BaseException:
            await steering.confirm_stored()
            raise
        finally:
            inbox.stop_watching()
        if result.interruptions:
            if save_state:
                await call_back(save_state, result.to_state())
            await inbox.pause([_describe(call) for call in result.interruptions])
        return result


async def _run(
    agent: Agent[Any],
    input: Input,
    on_event: Callable[[StreamEvent], object] | None,
    options: dict[str, Any],
) -> RunResult | RunResultStreaming:
    if on_event is None:
        return await Runner.run(agent, input, **options)
    result = Runner.run_streamed(agent, input, **options)
    events = result.stream_events()
    try:
        async for event in events:
            await call_back(on_event, event)
    except BaseException:
        # The run is a task of its own, which has wound down only once its events end.
        result.cancel()
        async for _ in events:
            pass
        raise
    return result


class _Steering(RunHooks[Any]):
    """Feeds the input queue, which the runner empties after each whole batch of tools."""

    def __init__(self, inbox: Inbox, options: dict[str, Any]) -> None:
        self.queue = RunInputQueue()
        self._inbox = inbox
        self._texts: dict[str, str] = {}
        self._hooks: RunHooks[Any] = options.get("hooks") or RunHooks()
        self._session: Session | None = options.get("session")
        self._in_conversation = bool(options.get("conversation_id"))
        self._max_turns: int | None = options.get("max_turns", DEFAULT_MAX_TURNS)
        self._turns = 0

    @property
    def offered(self) -> list[Message]:
        """The claimed steers that were put in the queue."""
        return [each for each in self._inbox.claimed if each.id in self._texts]

    def _taken(self) -> list[Message]:
        offered = self.offered
        return offered[: len(offered) - len(self.queue.pending_input)]

    async def pull(self, *, final: bool = False) -> None:
        await self._inbox.pull(final=final)
        self._offer(self.queue.add_input)

    def _offer(self, add: Callable[[str], None]) -> None:
        """What the queue cannot carry, or has no room for yet, stays claimed and in order."""
        with suppress(UserError):
            for steer in self._inbox.claimed[len(self.offered) :]:
                if steer.attachments:
                    return
                add(text := self._inbox.render(steer))
                self._texts[steer.id] = text

    async def confirm_stored(self) -> None:
        """A run can be cut off between storing steers and calling the model."""
        if self._session is not None and (taken := self._taken()):
            stored = await self._session.get_items(limit=len(taken))
            if [item.get("content") for item in stored] == [self._texts[each.id] for each in taken]:
                await self._inbox.confirm(dict.fromkeys(each.id for each in taken), saved=True)

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        inbox, taken = self._inbox, self._taken()
        inbox.note_turn_recorded()
        first = max(len(input_items) - len(taken), 0)
        places = {steer.id: index for index, steer in enumerate(taken, first)}
        await inbox.confirm(places, saved=self._session is not None)
        inbox.raise_if_stopped()
        await self._hooks.on_llm_start(context, agent, system_prompt, input_items)
        # A resumed run has used turns already, and a request that is cut uses one too.
        self._turns = (self._turns or context.usage.requests) + 1
        if self._max_turns is None or self._turns < self._max_turns:
            inbox.watch(lambda: self._offer(self.queue.steer))

    async def on_llm_end(self, *arguments: Any, **named: Any) -> None:
        self._inbox.stop_watching()
        if self._in_conversation:
            await self._inbox.confirm_saved(self._inbox.unsaved)
        self._inbox.raise_if_stopped()
        await self._hooks.on_llm_end(*arguments, **named)

    async def on_tool_end(self, *arguments: Any, **named: Any) -> None:
        await self._hooks.on_tool_end(*arguments, **named)
        await self.pull()

    async def on_handoff(self, *arguments: Any, **named: Any) -> None:
        await self._hooks.on_handoff(*arguments, **named)
        await self.pull()

    async def on_agent_end(self, *arguments: Any, **named: Any) -> None:
        await self._hooks.on_agent_end(*arguments, **named)
        await self.pull(final=True)

    async def on_agent_start(self, *arguments: Any, **named: Any) -> None:
        await self._hooks.on_agent_start(*arguments, **named)

    async def on_tool_start(self, *arguments: Any, **named: Any) -> None:
        await self._hooks.on_tool_start(*arguments, **named)


def _answer(state: RunState[Any], approved: bool | None) -> None:
    for call in state.get_interruptions():
        if approved:
            state.approve(call)
        elif approved is not None:
            state.reject(call, rejection_message=DENIED)


def _describe(call: ToolApprovalItem) -> dict[str, Any]:
    args: object = call.arguments
    with suppress(ValueError):  # A custom tool takes free text.
        args = json.loads(call.arguments or "{}")
    return {"id": call.call_id, "name": call.name, "args": args}


def _user_item(content: Content) -> TResponseInputItem:
    parts = [{"type": "input_text", "text": content.text}, *map(_media_part, content.media)]
    item = {"role": "user", "content": parts if content.media else content.text}
    return cast(TResponseInputItem, item)


def _media_part(media: Media) -> dict[str, str]:
    url = media.url or f"data:{media.mime_type};base64,{media.base64}"
    if media.is_image:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if media.url:
        return {"type": "input_file", "file_url": url}
    return {"type": "input_file", "file_data": url, "filename": media.name}
