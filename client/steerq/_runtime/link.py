"""Keeps one Connect stream open for all of a client's runs."""

from collections.abc import AsyncIterator
from typing import Any

from steerq._caller import Caller, pause_after
from steerq._errors import SteerqError, client_closed, timed_out, unreachable
from steerq._runtime.hold import Hold
from steerq._runtime.protocol import Protocol, Request, logger
from steerq._transport import Stream
from steerq.v1 import steering_pb2

PATIENCE = 2.0
"""How long an agent is kept waiting, in seconds, for a service that is out of reach."""


class Link:
    """Hold `lock` to call any of its methods, or its protocol's."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.transport = caller.transport
        self.lock = caller.transport.lock
        self.protocol = Protocol(caller.transport.signal)
        self.closing = False
        self._running = False
        self._stream: Stream[steering_pb2.ConnectResponse] | None = None
        self._last_failure: SteerqError | None = None
        self._attempt = 0

    def connect(self) -> None:
        """Makes sure that a stream is open, or being opened."""
        if self.closing:
            raise client_closed()
        if not self._running:
            self._running = True
            self.transport.spawn(self._stay_connected())

    def timeout_error(self) -> SteerqError:
        cause = None if self.protocol.in_contact else self._last_failure
        return cause or timed_out(self.transport.address)

    async def acquire(self, hold: Hold, kind: str, body: Any) -> None:
        """Starts or resumes a run. If the caller gives up, the run is not left without it."""
        self.connect()
        body.hold_id, body.generation = hold.hold_id, self.protocol.generation
        request = self.protocol.send(hold, kind, body)
        try:
            if not await hold.changed.wait(lambda: request.done, self.caller.timeout):
                raise self.timeout_error()
        except BaseException:
            request.unwanted = True
            if request.done and not request.error:
                self.protocol.finish(hold)
            raise
        if request.error:
            raise request.error

    async def answer(self, hold: Hold, request: Request) -> None:
        """Waits for a reply, unless the service is out of reach. The request stands either way."""
        protocol = self.protocol
        await hold.changed.wait(lambda: request.done or not protocol.open, self.caller.timeout)
        if request.error and not hold.finished:
            raise request.error

    async def close(self) -> None:
        """Abandons the runs that are left, and gives what is unsent a moment to arrive."""
        if self.closing:
            return
        protocol = self.protocol
        protocol.leave()
        try:
            await protocol.changed.wait(lambda: not (protocol.pending and protocol.open), PATIENCE)
        finally:
            self.closing = True
            protocol.fail(client_closed())
            if self._stream:
                self._stream.cancel()

    async def _stay_connected(self) -> None:
        protocol = self.protocol
        failures = 0
        while True:
            try:
                await self._converse()
                error = unreachable(self.transport.address, "the stream ended")
            except SteerqError as failure:
                error = failure
            except BaseException as fault:
                with self.lock:
                    protocol.disconnected()
                    protocol.fail(SteerqError(f"The runtime's stream failed: {fault!r}"))
                    self._running = False
                raise
            with self.lock:
                had_contact = protocol.in_contact
                failures = 1 if had_contact else failures + 1
                self._last_failure = error
                protocol.disconnected()
                if not self._may_reconnect(error):
                    protocol.fail(error)
                if protocol.idle:
                    self._running = False
                    return
                if failures == 1:
                    logger.warning("No connection to steerq; trying again. %s", error)
                if had_contact and protocol.holds:
                    self.transport.spawn(self._watch_lease())
                if await protocol.changed.wait(lambda: self.closing, pause_after(error, failures)):
                    return

    def _may_reconnect(self, error: SteerqError) -> bool:
        # The service may count a broken stream against the token until it notices the break.
        crowded = error.reason == "TOO_MANY_STREAMS" and self.protocol.generation > 0
        return not self.closing and (crowded or self.caller.may_retry(error))

    async def _converse(self) -> None:
        with self.lock:
            if self.closing:
                return
            stream = self._stream = self.transport.stream(
                self.transport.steering.Connect, self._requests(self._attempt)
            )
        try:
            while (response := await stream.read()) is not None:
                self.caller.fail_fast = False
                with self.lock:
                    for frame in response.frames:
                        self.protocol.receive(frame)
        finally:
            with self.lock:
                self._attempt += 1
                self.protocol.writable.notify()
            stream.cancel()

    async def _requests(self, attempt: int) -> AsyncIterator[steering_pb2.ConnectRequest]:
        """Whatever has gathered while the last write was under way goes out as one message."""
        protocol = self.protocol
        while True:
            with self.lock:
                await protocol.writable.wait(lambda: protocol.outbox or self._attempt != attempt)
                if self._attempt != attempt:
                    return
                request = protocol.take_frames()
            yield request

    async def _watch_lease(self) -> None:
        protocol = self.protocol
        with self.lock:
            contacts = protocol.contacts
            if not await protocol.changed.wait(
                lambda: protocol.contacts != contacts or protocol.in_contact or self.closing,
                protocol.lease,
            ):
                logger.warning("No contact with steerq for a whole lease; stopping its runs.")
                protocol.lapse()
