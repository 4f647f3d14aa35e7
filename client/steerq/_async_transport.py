"""The transport of AsyncClient: grpc.aio and tasks."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import grpc

from steerq._endpoint import Endpoint
from steerq._errors import client_closed, invalid
from steerq._transport import Future, Signal, Stream, Transport

T = TypeVar("T")


class AsyncTransport(Transport):
    blocking = False

    def __init__(self, endpoint: Endpoint, channel: grpc.aio.Channel | None = None) -> None:
        super().__init__(endpoint, channel)
        self.lock = contextlib.nullcontext()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    def check_open(self) -> None:
        super().check_open()
        loop = asyncio.get_running_loop()
        self._loop = self._loop or loop
        if loop is not self._loop:
            raise invalid("client", "This AsyncClient is another event loop's. Make one for each.")

    async def call(self, method: Any, request: object, timeout: float | None) -> Any:
        self.check_open()
        try:
            return await method(request, timeout=timeout, metadata=self.metadata)
        except grpc.RpcError as error:
            raise self.failure(error) from None
        except asyncio.CancelledError:
            if self.closed and not task_is_cancelled():
                raise client_closed() from None
            raise

    def stream(self, method: Any, request: object) -> Stream[Any]:
        self.check_open()
        return _Stream(self, method(request, metadata=self.metadata))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[..., T], *args: object) -> T:
        return await asyncio.to_thread(work, *args)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def future(self) -> Future[Any]:
        return asyncio.get_running_loop().create_future()

    def signal(self) -> Signal:
        return _Signal()

    async def close(self) -> None:
        self.closed = True
        if self._own_channel is not None:
            await self._own_channel.close()
        if tasks := self._tasks - {asyncio.current_task()}:
            # Let each task begin, so that it tells its callers of the closing.
            await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)


def task_is_cancelled() -> bool:
    """grpc.aio also raises CancelledError for a call that was cancelled from elsewhere."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class _Stream:
    def __init__(self, transport: Transport, call: Any) -> None:
        self._transport = transport
        self._call = call

    async def read(self) -> Any:
        try:
            response = await self._call.read()
        except grpc.RpcError as error:
            raise self._transport.failure(error) from None
        except asyncio.CancelledError:
            if task_is_cancelled():
                raise
            return None
        return None if response is grpc.aio.EOF else response

    def cancel(self) -> None:
        self._call.cancel()

    def __del__(self) -> None:
        # A loop that breaks out of a watch would leave it open until the next collection.
        with contextlib.suppress(RuntimeError):  # Its event loop may be closed.
            self.cancel()


class _Signal:
    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[bool], Callable[[], object]] = {}

    def notify(self) -> None:
        for waiter, condition in self._waiters.items():
            if condition():
                _wake(waiter, True)

    async def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        in_time = True
        while not condition():
            if not in_time:
                return False
            waiter = loop.create_future()
            timer = None if deadline is None else loop.call_at(deadline, _wake, waiter, False)
            self._waiters[waiter] = condition
            try:
                in_time = await waiter
            finally:
                del self._waiters[waiter]
                if timer:
                    timer.cancel()
        return True


def _wake(waiter: asyncio.Future[bool], in_time: bool) -> None:
    if not waiter.done():
        waiter.set_result(in_time)
