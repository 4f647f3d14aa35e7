"""What every adapter does alike: it follows each steer from its claim to the saved history.

A steer is acknowledged only once it is in the history, and whatever does not get there goes back.
The turn is never called saved. The run's ending delivers it, so that after a crash or with
`on_error="retry"` it runs again, rather than lie in the history unanswered.
"""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from steerq._errors import InvalidArgument, RunStopped
from steerq._runtime.run import AsyncRun
from steerq._views.message import Message
from steerq.integrations._content import Content, Render, read_content

DENIED = "The user did not approve this call."


class Inbox:
    """One run's messages. Leaving its `async with` block gives back what is stranded."""

    def __init__(self, run: AsyncRun, render: Render) -> None:
        self.run = run
        self.render = render
        self.claimed: list[Message] = []
        """Pulled and not yet known to be in the history, oldest first."""
        self.unsaved: list[Message] = []
        """Acknowledged, in a history that is only in memory."""
        self._turn_recorded = False
        self._watcher: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stop_watching()
        unkept: list[Message] = []
        if error is not None and self.run.stopped and self.holds_run:
            # A stop delivers all that was acknowledged, and no result carries these out.
            unkept = [*([] if self._turn_recorded else self.run.messages), *self.unsaved]
        stranded, self.claimed = self.claimed, []
        with suppress(RunStopped):
            await self.run.release([*unkept, *stranded])

    @property
    def holds_run(self) -> bool:
        """If not, the session's next run may have begun, and the history is its to write."""
        hold = self.run._hold
        return not (hold.finished or hold.abandoned)

    @property
    def approved(self) -> bool | None:
        """The answer that resumed the run, if it was `{"approved": ...}`."""
        answer = (self.run.resume_payload or {}).get("approved")
        return answer if isinstance(answer, bool) else None

    def new_turn(self, known: Sequence[tuple[str, int | None]]) -> list[Message]:
        """The turn's messages to add to a history whose user messages have these ids and versions.

        One that a person retried after the conversation had moved on is asked again.
        """
        versions = dict(known)
        return [
            message
            for message in self.run.messages
            if message.id not in versions
            or (versions[message.id] not in (None, message.version) and known[-1][0] != message.id)
        ]

    async def content(self, message: Message) -> Content:
        return await read_content(self.run, message, self.render)

    async def pull(self, *, final: bool = False) -> bool:
        """Adds the waiting steers to `claimed`, and returns whether there were any.

        A stop raises nothing here, so that the tool results around this call are still recorded.
        """
        steers: list[Message] = []
        with suppress(RunStopped):
            steers = await self.run.pull(final=final and not self.claimed)
        self.claimed += steers
        return bool(steers)

    async def confirm(self, places: Mapping[str, int | None], *, saved: bool) -> None:
        """Acknowledges the claimed steers that are in the history, given its ids and indexes."""
        self._turn_recorded |= any(message.id in places for message in self.run.messages)
        if saved:
            await self.confirm_saved([each for each in self.unsaved if each.id in places])
        for steer in [each for each in self.claimed if each.id in places]:
            self.claimed.remove(steer)
            if not saved:
                self.unsaved.append(steer)
            with suppress(RunStopped):
                await self.run.ack(steer, index=places[steer.id], saved=saved)

    async def confirm_saved(self, steers: list[Message]) -> None:
        self.unsaved = [each for each in self.unsaved if each not in steers]
        with suppress(RunStopped):
            await self.run.ack(steers, saved=True)

    async def reject(self, steers: list[Message], reason: str) -> None:
        self.claimed = [each for each in self.claimed if each not in steers]
        with suppress(RunStopped):
            await self.run.reject(steers, reason)

    def note_turn_recorded(self) -> None:
        self._turn_recorded = True

    def raise_if_stopped(self) -> None:
        if self.run.stopped:
            raise self.run._hold.stopped_error()

    async def preempted(self, timeout: float | None = None) -> bool:
        """Waits for a preempting steer and claims it. Its sender may have cancelled it by then."""
        with suppress(RunStopped):
            return await self.run.wait_for_preempt(timeout) and await self.pull()
        return False

    def watch(self, cut: Callable[[], object]) -> None:
        """Until `stop_watching`, calls `cut` once a preempting steer has been claimed."""

        async def wait() -> None:
            while self.holds_run and not self.run.stopped:
                if await self.preempted():
                    cut()
                    return

        self.stop_watching()
        self._watcher = asyncio.create_task(wait())

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def pause(self, calls: list[dict[str, Any]]) -> None:
        """Waits for a person to approve calls, each with an `id`, a `name` and `args`."""
        stranded, self.claimed = self.claimed, []
        await self.run.release(stranded)
        try:
            await self.run.pause("approval", metadata={"calls": calls})
        except InvalidArgument:
            # Arguments, such as a whole file to write, can be more than metadata holds.
            brief = [{**call, "args": None} for call in calls]
            await self.run.pause("approval", metadata={"calls": brief})


async def call_back(callback: Callable[[Any], object], value: object) -> None:
    """Calls one of the app's functions, which may be async."""
    if inspect.isawaitable(result := callback(value)):
        await result
