"""Takes a batch of enqueues or steers to the service.

A busy AsyncClient keeps Send streams for this, since a message costs much less than a call. They
are only a short cut: whatever goes wrong on one, the batch goes again as a call, which request ids
make harmless.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

import grpc

from steerq._async_transport import task_is_cancelled
from steerq._caller import Caller
from steerq._errors import timed_out
from steerq.v1 import steering_pb2

# Short, so that a load balancer can go on spreading the work. The service allows twice as long.
_STREAM_SECONDS = 5.0


class _Stream(NamedTuple):
    call: "grpc.aio.StreamStreamCall[steering_pb2.SendRequest, steering_pb2.SendResponse]"
    retires_at: float


class Courier:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._transport = caller.transport
        self._free: list[_Stream] = []
        self._busy_until = 0.0
        self._avoid_until = 0.0

    async def carry(self, requests: Sequence[Any], deadline: float) -> Any:
        """Returns their results. Makes one attempt, as far as its caller can tell."""
        kind = "steer" if isinstance(requests[0], steering_pb2.SteerRequest) else "enqueue"
        wrapped = steering_pb2.SendRequest()
        batch = getattr(wrapped, kind)
        add = batch.requests.add
        for request in requests:
            add().CopyFrom(request)

        transport, now = self._transport, monotonic()
        is_busy = self._avoid_until < now < self._busy_until
        # A thread's call is quick as it is, and a stream would cost it two more threads.
        if not transport.blocking:
            self._busy_until = now + _STREAM_SECONDS
        if is_busy and (response := await self._stream(wrapped, deadline)):
            return getattr(response, kind).results
        method = transport.steering.BatchSteer if kind == "steer" else transport.queue.BatchEnqueue
        return (await self._caller.once(method, batch, deadline)).results

    def avoid_streams(self) -> None:
        """For a while. Their replica may be in trouble, and a call may reach another."""
        self._avoid_until = monotonic() + _STREAM_SECONDS
        while self._free:
            self._free.pop().call.cancel()

    async def _stream(
        self, request: steering_pb2.SendRequest, deadline: float
    ) -> steering_pb2.SendResponse | None:
        stream = self._take()
        try:
            async with asyncio.timeout(None if deadline == math.inf else deadline - monotonic()):
                response = await _exchange(stream.call, request)
        except TimeoutError:
            self.avoid_streams()
            raise timed_out(self._transport.address) from None
        if response is None:
            self.avoid_streams()
        else:
            self._free.append(stream)
        return response

    def _take(self) -> _Stream:
        self._transport.check_open()
        while self._free:
            stream = self._free.pop()
            if monotonic() < stream.retires_at:
                return stream
            self._transport.spawn(_retire(stream.call))
        send: Any = self._transport.steering.Send  # Its stub's type is that of the blocking API.
        return _Stream(send(metadata=self._transport.metadata), monotonic() + _STREAM_SECONDS)


async def _exchange(call: Any, request: object) -> steering_pb2.SendResponse | None:
    try:
        await call.write(request)
        if isinstance(response := await call.read(), steering_pb2.SendResponse):
            return response
    except (grpc.RpcError, asyncio.InvalidStateError):
        pass
    except asyncio.CancelledError:
        if task_is_cancelled():
            call.cancel()
            raise
    call.cancel()
    return None


async def _retire(call: Any) -> None:
    """Not by cancelling, which proxies and tracing would count as a failure."""
    with suppress(grpc.RpcError):
        await call.done_writing()
        await call.code()
