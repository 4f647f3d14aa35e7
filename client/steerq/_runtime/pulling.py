"""One run's pulls: in order, through outages, and waiting if asked to."""

from time import monotonic

from steerq._runtime.hold import Hold
from steerq._runtime.link import PATIENCE, Link
from steerq._runtime.protocol import Request, logger
from steerq._views.message import Message
from steerq.v1 import frames_pb2 as pb


class Puller:
    """Hold the link's lock to use it."""

    def __init__(self, link: Link, hold: Hold) -> None:
        self._link = link
        self._hold = hold
        self._turns: list[object] = []
        self._is_waiting = False

    async def pull(self, frame: pb.PullFrame) -> list[Message]:
        hold, turns, ticket = self._hold, self._turns, object()
        turns.append(ticket)
        try:
            if len(turns) > 1:
                await hold.changed.wait(lambda: turns[0] is ticket)
            if self._hold.may_go_on():
                await self._claim(frame)
            return self._take(frame)
        finally:
            turns.remove(ticket)
            if turns:
                hold.changed.notify()

    async def pull_within(self, frame: pb.PullFrame, seconds: float) -> list[Message]:
        hold, protocol, deadline = self._hold, self._link.protocol, monotonic() + seconds
        if self._may_wait_at_service(frame):
            await self._wait_at_service(frame, seconds)
            steers = self._take(frame) if hold.inbox and not hold.pausing else []
        else:
            steers = await self.pull(frame)
        while not (steers or hold.over) and (remaining := deadline - monotonic()) > 0:
            if await hold.changed.wait(
                lambda: hold.over or (hold.has_steer and protocol.open), remaining
            ):
                steers = await self.pull(frame)
        return steers

    def _may_wait_at_service(self, frame: pb.PullFrame) -> bool:
        # Whatever ends the wait there carries the pull out, and so would claim queued prompts.
        if frame.include_queued or self._is_waiting or self._turns:
            return False
        hold = self._hold
        is_quiet = not (hold.has_steer or hold.over or hold.pausing or hold.paused)
        return is_quiet and self._link.protocol.in_contact

    async def _wait_at_service(self, frame: pb.PullFrame, seconds: float) -> None:
        """Any other frame for the run ends the wait early. It never leaves its pull waiting."""
        hold = self._hold
        frame.wait = self._is_waiting = True
        request = self._link.protocol.send(hold, "pull", frame)
        frame.wait = False
        try:
            # The inbox may be filled by the late reply to a pull that was cancelled.
            await hold.changed.wait(lambda: request.done or hold.inbox or hold.over, seconds)
        finally:
            self._is_waiting = False
            self._end_wait(request)
        if not hold.over:
            await self._link.answer(hold, request)

    def _end_wait(self, request: Request) -> None:
        hold = self._hold
        if not (request.done or hold.finished or hold.pausing):
            self._link.protocol.send(hold, "ack", pb.AckFrame())

    async def _claim(self, frame: pb.PullFrame) -> None:
        """Moves what waits at the service into the inbox."""
        hold, protocol = self._hold, self._link.protocol
        give_up = monotonic() + PATIENCE
        while wanted := _remainder(frame, hold):
            if protocol.in_contact:
                request = protocol.send(hold, "pull", wanted)
                hold.awaited_pull = request.frame.number
                try:
                    await self._link.answer(hold, request)
                finally:
                    hold.awaited_pull = 0
                if request.answered:
                    return
                if not request.done:
                    break
            await hold.changed.wait(lambda: protocol.in_contact or hold.stop, give_up - monotonic())
            if hold.over:
                return
            if not protocol.in_contact or monotonic() > give_up:
                break
        else:
            return
        logger.warning("steerq is out of reach, so run %r goes on without new steers.", hold.run_id)

    def _take(self, frame: pb.PullFrame) -> list[Message]:
        if not self._hold.may_go_on():
            return []
        return [Message(each) for each in self._hold.take(frame.limit, frame.max_bytes)]


def _remainder(frame: pb.PullFrame, hold: Hold) -> pb.PullFrame | None:
    """What is left to ask for once the inbox is counted; None if the inbox is enough."""
    if not hold.inbox:
        return frame
    count = frame.limit - len(hold.inbox)
    size = frame.max_bytes - sum(each.payload.ByteSize() for each in hold.inbox)
    if (frame.limit and count <= 0) or (frame.max_bytes and size <= 0):
        return None
    return pb.PullFrame(
        limit=max(count, 0), max_bytes=max(size, 0), include_queued=frame.include_queued
    )
