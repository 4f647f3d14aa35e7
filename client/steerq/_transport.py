"""All that differs between the two clients: how to call, wait and run in the background.

The rest of the SDK is written once, as coroutines over a Transport. AsyncClient awaits them.
Client gives them a transport whose methods block and never suspend, so that a single `send`
runs a coroutine to its end, with no event loop.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from functools import cached_property
from types import ModuleType
from typing import Any, Protocol, TypeVar

import grpc

from steerq._endpoint import Endpoint
from steerq._errors import SteerqError, client_closed, from_rpc
from steerq.v1.queue_pb2_grpc import QueueServiceStub
from steerq.v1.settings_pb2_grpc import SettingsServiceStub
from steerq.v1.steering_pb2_grpc import SteeringServiceStub

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_CHANNEL_OPTIONS = {
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Despite its name, this is how long one attempt to connect may take.
    "grpc.min_reconnect_backoff_ms": 5000,
    # Otherwise a new client inherits the backoff of another in the same process.
    "grpc.use_local_subchannel_pool": 1,
    # While a call is open, these notice a frozen server within ten seconds.
    "grpc.keepalive_time_ms": 5000,
    "grpc.keepalive_timeout_ms": 5000,
    "grpc.http2.ping_timeout_ms": 5000,
    "grpc.http2.max_pings_without_data": 0,
    # The SDK retries, so gRPC need not keep a copy of what it sends.
    "grpc.enable_retries": 0,
}


class Future(Protocol[T]):
    def done(self) -> bool: ...
    def cancel(self) -> bool: ...
    def set_result(self, result: T, /) -> None: ...
    def __await__(self) -> Generator[Any, None, T]: ...


class Signal(Protocol):
    """A condition variable. Hold the transport's lock to use it."""

    def notify(self) -> None: ...

    async def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns whether the condition came true in time."""


class Stream(Protocol[T_co]):
    async def read(self) -> T_co | None:
        """The next response, or None once the stream has ended or been cancelled."""

    def cancel(self) -> None: ...


class Transport(ABC):
    blocking: bool
    lock: AbstractContextManager[Any]
    """Makes the code between two waits atomic among threads, as it already is among tasks."""

    def __init__(self, endpoint: Endpoint, channel: Any = None) -> None:
        self.address = endpoint.address
        self.closed = False
        self._endpoint = endpoint
        self.metadata = (("authorization", f"Bearer {endpoint.token}"),)
        self._given_channel = channel
        self._own_channel: Any = None

    @cached_property
    def queue(self) -> QueueServiceStub:
        return QueueServiceStub(self._channel())

    @cached_property
    def steering(self) -> SteeringServiceStub:
        return SteeringServiceStub(self._channel())

    @cached_property
    def settings(self) -> SettingsServiceStub:
        return SettingsServiceStub(self._channel())

    def _channel(self) -> Any:
        # Opened at first use, so that a client may be made before a fork or outside its loop.
        with self.lock:
            self.check_open()
            if self._given_channel is None and self._own_channel is None:
                self._own_channel = self._open_channel(grpc if self.blocking else grpc.aio)
            return self._given_channel or self._own_channel

    def _open_channel(self, api: ModuleType) -> Any:
        endpoint = self._endpoint
        options = [
            *_CHANNEL_OPTIONS.items(),
            ("grpc.enable_http_proxy", int(not endpoint.loopback)),
        ]
        target = f"dns:///{endpoint.address}"
        if not endpoint.tls:
            return api.insecure_channel(target, options)
        credentials = grpc.ssl_channel_credentials(endpoint.root_certificates)
        return api.secure_channel(target, credentials, options)

    def check_open(self) -> None:
        if self.closed:
            raise client_closed()

    def failure(self, error: grpc.RpcError) -> SteerqError:
        return client_closed() if self.closed else from_rpc(error, self.address)

    @abstractmethod
    async def call(self, method: Any, request: object, timeout: float | None) -> Any:
        """Makes one attempt at a call with one response. `request` may be an async iterator."""

    @abstractmethod
    def stream(self, method: Any, request: object | AsyncIterator[object]) -> Stream[Any]:
        """Opens a call with many responses, and no deadline."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def offload(self, work: Callable[..., T], *args: object) -> T:
        """Runs file I/O where it holds nothing else up."""

    @abstractmethod
    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` in a task or a thread of its own."""

    @abstractmethod
    def future(self) -> Future[Any]: ...

    @abstractmethod
    def signal(self) -> Signal: ...

    @abstractmethod
    async def close(self) -> None: ...
