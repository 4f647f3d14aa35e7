"""What a handler calls."""

import io
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

import grpc

from steerq._attachments import Transfers
from steerq._errors import Conflict, invalid, refusal
from steerq._runtime.hold import Hold
from steerq._runtime.link import Link
from steerq._runtime.protocol import new_hold_id
from steerq._runtime.pulling import Puller
from steerq._values import build, from_struct, to_struct
from steerq._views.message import Attachment, Message
from steerq._views.session import OUTCOMES, RunEnding, RunInfo, RunOutcome, ending_view, run_view
from steerq.v1 import frames_pb2 as pb

Messages = Message | Iterable[Message]
_Report = pb.AckFrame | pb.ReleaseFrame | pb.RejectFrame
_SINGLE = (Message, str)


class RunFacts:
    """What Run and AsyncRun know without asking."""

    def __init__(self, hold: Hold, messages: list[Message]) -> None:
        self._hold = hold
        self.id = hold.run_id
        self.session_id = hold.session_id
        self.messages = messages
        """The turn, which the SDK has acknowledged. Empty for a run that took none or resumed."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, session_id={self.session_id!r})"

    @property
    def stopped(self) -> bool:
        """The handler should stop: the run was told to, has ended, or is out of reach."""
        return self._hold.stop is not None

    @property
    def paused(self) -> bool:
        return self._hold.paused

    @property
    def resumed(self) -> bool:
        """It was paused elsewhere, so its turn is in its history already."""
        return self._hold.resumed

    @property
    def resume_payload(self) -> dict[str, Any] | None:
        """What `approve` sent, such as an approval's answer."""
        run = self._hold.run
        return from_struct(run.resume_payload) if run.HasField("resume_payload") else None

    @property
    def info(self) -> RunInfo:
        """The run as of its start, or its latest pause, resume or finish."""
        return run_view(self._hold.run)

    @property
    def outcome(self) -> RunOutcome | None:
        """How it ended, once the service has said."""
        outcome = self._hold.run.outcome
        return OUTCOMES.name(outcome) if outcome else None

    @property
    def ending(self) -> RunEnding | None:
        """What became of its messages, once this process has finished it."""
        ending = self._hold.ending
        return None if ending is None else ending_view(ending)


class AsyncRun(RunFacts):
    """A live run, as its handler sees it."""

    def __init__(self, link: Link, hold: Hold) -> None:
        super().__init__(hold, [Message(each) for each in hold.turn])
        self._link = link
        self._puller = Puller(link, hold)

    async def pull(
        self,
        *,
        final: bool = False,
        limit: int | None = None,
        max_bytes: int | None = None,
        include_queued: bool = False,
        wait: float | None = None,
    ) -> list[Message]:
        """Claims the waiting steers, oldest first. Call it after each batch of tool results.

        Steers claimed by a pull that was cancelled come first in the next. While the service is
        out of reach it returns nothing after a short wait, and logs a warning.

        Args:
            final: The agent has given its last answer. If nothing waits, the run closes to steers.
            limit: At most this many.
            max_bytes: At most this many encoded bytes, but at least one message.
            include_queued: After the steers, also claim the queued prompts that could run.
            wait: If nothing waits, wait this many seconds for a steer.
        """
        frame = build(pb.PullFrame, limit=limit, max_bytes=max_bytes, include_queued=include_queued)
        with self._link.lock:
            if wait and (steers := await self._puller.pull_within(frame, wait)):
                return steers
            frame.final = final
            return await self._puller.pull(frame)

    async def ack(
        self, messages: Messages, *, index: int | None = None, saved: bool = False
    ) -> None:
        """Says that pulled messages are now in the agent's history.

        Args:
            index: The first one's place in the run's content; each next one gets one more.
            saved: The history is durable, so they are delivered now and never handed out again.
        """
        frame = pb.AckFrame(saved=saved)
        handouts = _name(messages, frame, index)
        with self._link.lock:
            unsaved = self._hold.unsaved
            for handout in handouts:
                earlier = unsaved.pop(handout.message_id, None)
                if index is None and earlier and earlier.attempt == handout.attempt:
                    handout.CopyFrom(earlier)
                if not saved:
                    unsaved[handout.message_id] = handout
            await self._report("ack", frame)

    async def saved(self) -> None:
        """Says that the history is durable, which delivers all that is injected so far."""
        with self._link.lock:
            frame = pb.AckFrame(messages=self._hold.unsaved.values(), saved=True)
            if not self.paused:
                self._hold.unsaved.clear()
            await self._report("ack", frame)

    async def release(self, messages: Messages) -> None:
        """Gives messages back, in order: steers to the next pull, a turn to the queue's front."""
        await self._give_up("release", pb.ReleaseFrame(), messages)

    async def reject(self, messages: Messages, reason: str) -> None:
        """Fails messages with a reason that their sender sees, such as a guardrail's name."""
        await self._give_up("reject", build(pb.RejectFrame, reason=reason), messages)

    async def _give_up(
        self, kind: str, frame: pb.ReleaseFrame | pb.RejectFrame, messages: Messages
    ) -> None:
        handouts = _name(messages, frame)
        with self._link.lock:
            hold = self._hold
            for handout in handouts:
                hold.unsaved.pop(handout.message_id, None)
            if kind == "release" and frame.messages:
                frame.messages.extend(hold.give_back())
            await self._report(kind, frame)

    async def _report(self, kind: str, frame: _Report) -> None:
        """Sends news of messages, even for a stopped run: its ending depends on it."""
        hold, link = self._hold, self._link
        if frame.messages:
            hold.check_not_paused()
            # A late saved ack still spares its messages a second hand-out.
            if not link.closing and (not hold.finished or getattr(frame, "saved", False)):
                link.connect()
                await link.answer(hold, link.protocol.send(hold, kind, frame))
        # Only once, so that a handler that is cleaning up can report all that it has to.
        if hold.stop and not hold.told_of_stop:
            hold.may_go_on()

    async def download(self, attachment: Attachment | str) -> bytes:
        """The bytes of an upload that one of this session's messages names."""
        buffer = io.BytesIO()
        await Transfers(self._link.caller, self.session_id, None).download(attachment, buffer, None)
        return buffer.getvalue()

    async def wait_for_steer(self, timeout: float | None = None) -> bool:
        """Waits until a pull would return a steer, and returns whether one would.

        It claims nothing. With `on_stop="signal"` a stop ends the wait too.
        """
        hold = self._hold
        before = hold.steers_received  # A pull that waits too may take the steer at once.
        return await self._wait(lambda: hold.has_steer or hold.steers_received > before, timeout)

    async def wait_for_preempt(self, timeout: float | None = None) -> bool:
        """As `wait_for_steer`, for a steer that asks to cut the model's stream."""
        hold = self._hold
        before = hold.preempts_received
        return await self._wait(
            lambda: hold.has_preempt or hold.preempts_received > before, timeout
        )

    async def wait_for_stop(self, timeout: float | None = None) -> bool:
        """Waits until `stopped` is true, and returns whether it is. For `on_stop="signal"`."""
        await self._wait(lambda: False, timeout)
        return self.stopped

    async def _wait(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        hold = self._hold
        with self._link.lock:
            await hold.changed.wait(lambda: condition() or hold.over, timeout)
            if hold.over:
                return hold.may_go_on()
            return condition()

    async def pause(
        self,
        reason: str = "",
        *,
        metadata: Mapping[str, Any] | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        """Pauses the run for a person, and lets go of it. Call `saved` first if that is true.

        Then either call `resume`, or return, which leaves the run paused for `approve` or
        `resume_run`. Raises RunStopped if the run is stopping, whatever `on_stop` says.

        Args:
            metadata: For whoever answers, such as the tool call to approve.
            timeout: After this long the run ends as "approval_expired". 24 hours by default.
        """
        hold, link = self._hold, self._link
        frame = build(
            pb.PauseFrame,
            reason=reason,
            metadata=to_struct("metadata", metadata),
            timeout=timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout,
            hold_id=hold.hold_id,
        )
        with link.lock:
            if hold.may_go_on():
                request = link.protocol.send(hold, "pause", frame)
                hold.pausing = True
                if not await hold.changed.wait(
                    lambda: request.done or hold.stop, link.caller.timeout
                ):
                    raise link.timeout_error()
                hold.pausing = not request.done
                if request.error and not hold.stop:
                    raise request.error
            if not hold.paused:
                raise hold.tell_of_stop()

    async def resume(self) -> None:
        """Takes the paused run up again. Raises RunStopped if it is over, or someone else has."""
        hold = self._hold
        with self._link.lock:
            if not hold.paused:
                raise refusal(
                    "The run is not paused.", "RUN_NOT_PAUSED", grpc.StatusCode.FAILED_PRECONDITION
                )
            hold.hold_id = new_hold_id()
            try:
                await self._link.acquire(hold, "resume", pb.ResumeFrame())
            except Conflict as error:
                hold.stop, hold.finished = (error.message, error.reason), True
                raise hold.tell_of_stop() from None


def _name(messages: Messages, frame: _Report, index: int | None = None) -> list[pb.Handout]:
    """Adds the messages to the frame."""
    handouts: list[pb.Handout] = []
    for message in [messages] if isinstance(messages, _SINGLE) else messages:
        if not isinstance(message, Message):  # An id alone does not say which attempt is meant.
            raise invalid("messages", f"Give a Message as pulled, not a {type(message).__name__}.")
        place = None if index is None else index + len(handouts)
        handouts.append(
            build(frame.messages.add, message_id=message.id, attempt=message.attempt, index=place)
        )
    return handouts
