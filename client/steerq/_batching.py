"""Lets concurrent enqueues and steers share batch RPCs.

There is no timer: a batch is whatever has gathered when a sender is free. A session is in at
most one batch at a time, retries included, which keeps its calls in the order they began.
"""

from collections import deque
from time import monotonic
from typing import Any

from steerq._caller import Caller
from steerq._courier import Courier
from steerq._errors import SteerqError, Unavailable, client_closed, from_proto, timed_out
from steerq._transport import Future

_MAX_ITEMS = 500
_MAX_BYTES = 2 * 1024 * 1024
_MAX_SENDERS = 3
# With two halves in flight, the server decides one while the database writes the other.
_WORTH_HALVING = 32


class Call:
    """One enqueue or steer. Its future gets the response or a SteerqError, as a result."""

    __slots__ = ("deadline", "future", "request", "session_id", "size")

    def __init__(self, session_id: str, request: Any, future: Future[Any], deadline: float) -> None:
        self.session_id = session_id
        self.request = request
        self.future = future
        self.deadline = deadline
        self.size = 0
        """The encoded size; 0 while it only keeps its place, waiting for its uploads."""


class _Lines:
    """Each session's calls in order, and which sessions may join the next batch."""

    def __init__(self) -> None:
        self.waiting: dict[str, deque[Call]] = {}
        self.ready: dict[str, deque[Call]] = {}
        self._in_flight: set[str] = set()

    def add(self, call: Call) -> None:
        if line := self.waiting.get(call.session_id):
            line.append(call)
        else:
            self.waiting[call.session_id] = deque((call,))
            self.review(call.session_id)

    def review(self, session_id: str) -> None:
        line = self.waiting.get(session_id)
        if line and line[0].size and session_id not in self._in_flight:
            self.ready[session_id] = line

    def take(self) -> list[Call]:
        """The next batch: calls of one kind, from the fronts of the longest-waiting lines."""
        batch: list[Call] = []
        taken, size, kind, most = [], 0, None, _MAX_ITEMS
        if len(self.ready) >= _WORTH_HALVING and not self._in_flight:
            most = min(most, (len(self.ready) + 1) // 2)
        for session_id, line in self.ready.items():
            kind = kind or type(line[0].request)
            before = len(batch)
            while line and line[0].size and type(line[0].request) is kind:
                size += line[0].size
                if batch and (size > _MAX_BYTES or len(batch) == most):
                    break
                batch.append(line.popleft())
            if len(batch) > before:
                taken.append(session_id)
            if size > _MAX_BYTES or len(batch) == most:
                break
        for session_id in taken:
            if not self.ready.pop(session_id):
                del self.waiting[session_id]
        self._in_flight.update(taken)
        return batch

    def release(self, session_ids: set[str]) -> None:
        self._in_flight -= session_ids
        for session_id in session_ids & self.waiting.keys():
            self.review(session_id)


class Batcher:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._transport = caller.transport
        self._courier = Courier(caller)
        self._lines = _Lines()
        self._senders = 0
        self._sender_starting = False

    def reserve(self, session_id: str, request: Any) -> Call:
        """Takes a place in the session's line. Follow it with `fill`, whatever happens."""
        call = Call(session_id, request, self._transport.future(), self._caller.deadline())
        with self._transport.lock:
            self._lines.add(call)
        return call

    def fill(self, call: Call) -> None:
        """Says that a reserved call's request is complete, or that its future is cancelled."""
        with self._transport.lock:
            call.size = call.request.ByteSize()
            # The time that an upload took counts against neither it nor the calls behind it.
            deadline = self._caller.deadline()
            for each in self._lines.waiting[call.session_id]:
                each.deadline = deadline
            self._lines.review(call.session_id)
            self._start_sender()

    def submit(self, session_id: str, request: Any, size: int) -> Call:
        transport = self._transport
        call = Call(session_id, request, transport.future(), monotonic() + self._caller.timeout)
        call.size = size
        with transport.lock:
            self._lines.add(call)
            if not self._sender_starting:
                self._start_sender()
        return call

    async def send_alone(self, session_id: str, request: Any, size: int) -> Call:
        """As `submit`, but a thread that has the client to itself does its own sending."""
        with self._transport.lock:
            if self._senders or self._lines.waiting:
                return self.submit(session_id, request, size)
            self._senders += 1
            self._sender_starting = True
            call = self.submit(session_id, request, size)
            self._sender_starting = False
            batch = self._lines.take()
        try:
            await self._deliver(batch)
        finally:
            with self._transport.lock:
                self._senders -= 1
                self._start_sender()
        return call

    def close(self) -> None:
        self._courier.avoid_streams()

    def _start_sender(self) -> None:
        if self._lines.ready and not self._sender_starting and self._senders < _MAX_SENDERS:
            self._senders += 1
            self._sender_starting = True
            self._transport.spawn(self._send_batches())

    async def _send_batches(self) -> None:
        with self._transport.lock:
            self._sender_starting = False
        try:
            while True:
                with self._transport.lock:
                    if not (batch := self._lines.take()):
                        return
                    self._start_sender()
                await self._deliver(batch)
        finally:
            with self._transport.lock:
                self._senders -= 1
                self._start_sender()

    async def _deliver(self, batch: list[Call]) -> None:
        """Settles every call of the batch, however the sending ends."""
        held = {call.session_id for call in batch}
        failure: Exception = timed_out(self._transport.address)

        async def attempt() -> None:
            nonlocal batch, held, failure
            now = monotonic()
            self._settle([(call, failure) for call in batch if call.deadline <= now])
            batch = [call for call in batch if not call.future.done()]
            try:
                if batch:
                    await self._exchange(batch)
            except Unavailable as error:
                failure = error
                # Sessions that have their answers need not wait for the others' retries.
                unanswered = {call.session_id for call in batch if not call.future.done()}
                with self._transport.lock:
                    self._lines.release(held - unanswered)
                    self._start_sender()
                held = unanswered
                raise

        try:
            await self._caller.retry(attempt, max(call.deadline for call in batch))
        except BaseException as error:
            failure = error if isinstance(error, Exception) else client_closed()
            self._settle([(call, failure) for call in batch])
            if failure is not error:
                raise
        finally:
            with self._transport.lock:
                self._lines.release(held)

    async def _exchange(self, batch: list[Call]) -> None:
        """Sends the batch once. Raises if any call is left to be tried again."""
        requests = [call.request for call in batch]
        results = await self._courier.carry(requests, min(call.deadline for call in batch))
        outcomes: list[tuple[Call, object]] = []
        transient: SteerqError | None = None
        for call, result in zip(batch, results, strict=True):
            if not result.HasField("error"):
                outcomes.append((call, result.response))
            elif isinstance(error := from_proto(result.error), Unavailable):
                transient = error
            else:
                outcomes.append((call, error))
        self._settle(outcomes)
        if transient:
            self._courier.avoid_streams()
            raise transient

    def _settle(self, outcomes: list[tuple[Call, Any]]) -> None:
        with self._transport.lock:
            for call, outcome in outcomes:
                if not call.future.done():
                    call.future.set_result(outcome)
