"""The transport of Client, on plain gRPC and threads, and how its coroutines become calls."""

import concurrent.futures
import contextvars
import functools
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import grpc

from steerq._endpoint import Endpoint
from steerq._threads import Threads
from steerq._transport import Future, Signal, Stream, Transport

P = ParamSpec("P")
T = TypeVar("T")


def complete(work: Awaitable[T]) -> T:
    """Runs a coroutine that awaits only a BlockingTransport, and so never suspends."""
    try:
        work.__await__().send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("A blocking call tried to suspend.")


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of an async method, for a class that keeps its twin in `_twin`."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return complete(method(self._twin, *args, **kwargs))

    return call


def iterate(items: AsyncIterator[T]) -> Iterator[T]:
    while True:
        try:
            item = complete(anext(items))
        except StopAsyncIteration:
            return
        yield item


class BlockingTransport(Transport):
    blocking = True
    lock: "threading.RLock"

    def __init__(self, endpoint: Endpoint, channel: grpc.Channel | None = None) -> None:
        super().__init__(endpoint, channel)
        self.lock = threading.RLock()
        self._threads = Threads()

    async def call(self, method: Any, request: object, timeout: float | None) -> Any:
        try:
            return self._begin(method, request, timeout)
        except grpc.RpcError as error:
            raise self.failure(error) from None

    def stream(self, method: Any, request: object) -> Stream[Any]:
        return _Stream(self, self._begin(method, request, None))

    def _begin(self, method: Any, request: object, timeout: float | None) -> Any:
        self.check_open()
        if isinstance(request, AsyncIterator):
            request = iterate(request)
        try:
            return method(request, timeout=timeout, metadata=self.metadata)
        except ValueError:
            self.check_open()  # Another thread may have just closed the channel.
            raise

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def offload(self, work: Callable[..., T], *args: object) -> T:
        return work(*args)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._threads.run(functools.partial(contextvars.copy_context().run, complete, work))

    def future(self) -> Future[Any]:
        return _Future()

    def signal(self) -> Signal:
        return _Signal(self.lock)

    async def close(self) -> None:
        with self.lock:
            self.closed = True
        if self._own_channel is not None:
            self._own_channel.close()
        self._threads.dismiss_idle()


class _Future(concurrent.futures.Future[Any]):
    def __await__(self) -> Generator[Any, None, Any]:
        yield from ()
        return self.result()


class _Stream:
    def __init__(self, transport: Transport, call: Any) -> None:
        self._transport = transport
        self._call = call
        self._cancelled = False

    async def read(self) -> Any:
        try:
            return next(self._call, None)
        except grpc.RpcError as error:
            if self._cancelled:
                return None
            raise self._transport.failure(error) from None

    def cancel(self) -> None:
        self._cancelled = True
        self._call.cancel()


class _Signal:
    __slots__ = ("_condition",)

    def __init__(self, lock: "threading.RLock") -> None:
        self._condition = threading.Condition(lock)

    def notify(self) -> None:
        self._condition.notify_all()

    async def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        if timeout is not None:
            timeout = min(timeout, threading.TIMEOUT_MAX)
        return bool(self._condition.wait_for(condition, timeout))
