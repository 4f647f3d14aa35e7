"""The RPCs over the Connect protocol, but for the bidirectional ones, which need HTTP/2."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from connectrpc.compression.gzip import GzipCompression
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.request import RequestContext
from connectrpc.server import ConnectASGIApplication, Endpoint
from google.protobuf.message import Message as Proto
from starlette.datastructures import MutableHeaders
from starlette.types import Receive, Scope, Send

from steerq_server.engine.engine import Engine
from steerq_server.rpc.methods import Method, all_methods
from steerq_server.rpc.server import REQUEST_BYTES
from steerq_server.rpc.servicer import as_refusal
from steerq_server.rules.callers import Principal
from steerq_server.rules.errors import invalid, over_limit
from steerq_server.web.codecs import BinaryCodec, JsonCodec
from steerq_server.web.errors import REASON_HEADER, RefusalError, refusal_response

_Context = RequestContext[Any, Any]
_principal: ContextVar[Principal] = ContextVar("principal")

_UNARY_TYPES = "application/json", "application/proto"
_STREAM_TYPES = "application/connect+json", "application/connect+proto"
_CURL_DEFAULT_TYPES = "application/x-www-form-urlencoded", ""


class Rpcs:
    """An ASGI application for the requests whose path is in `paths`."""

    def __init__(self, engine: Engine) -> None:
        self.paths = {
            f"/{method.service}/{method.name}": _endpoint(method)
            for method in all_methods(engine)
            if not (method.client_streams and method.server_streams)
        }
        self._connect = _Application(
            service=None,
            endpoints=lambda _: self.paths,
            interceptors=[_Gate(engine)],
            read_max_bytes=REQUEST_BYTES,
            compressions=[GzipCompression()],
            codecs=[BinaryCodec(), JsonCodec()],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        # Compressing a large reply would hold up every commit. That is a job for a proxy.
        headers["accept-encoding"] = headers["connect-accept-encoding"] = "identity"
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        is_unary = self.paths[scope["path"]].method.stream_type is StreamType.UNARY
        if is_unary and media_type in _CURL_DEFAULT_TYPES:
            media_type = _UNARY_TYPES[0]
        accepted = _UNARY_TYPES if is_unary else _STREAM_TYPES
        if media_type in accepted:
            headers["content-type"] = media_type
            await self._connect(scope, receive, send)
        else:
            refusal = invalid("content-type", f"must be {' or '.join(accepted)} for this method")
            await refusal_response(refusal, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)(scope, receive, send)


class _Application(ConnectASGIApplication[None]):
    @property
    def path(self) -> str:
        return "/"


class _Gate:
    """Authenticates before the body is read, and names an error's reason in a header."""

    def __init__(self, engine: Engine) -> None:
        self._authenticate = engine.authenticator.authenticate

    async def on_start(self, ctx: _Context) -> None:
        headers = ctx.request_headers
        try:
            _principal.set(await self._authenticate(headers.get("authorization", "")))
            size = int(headers.get("content-length", "0"))
            if size > REQUEST_BYTES and ctx.method.stream_type is not StreamType.CLIENT_STREAM:
                raise over_limit("request", size, REQUEST_BYTES, "bytes")
        except Exception as cause:
            error = RefusalError(as_refusal(cause, ctx.method.name))
            await self.on_end(None, ctx, error)  # connectrpc does not, after a failed start.
            raise error from None

    async def on_end(self, token: None, ctx: _Context, error: Exception | None) -> None:
        # connectrpc keeps the error in a frame that its traceback holds, beside the request. Such
        # cycles would pile up until the next garbage collection.
        cause: BaseException | None = error
        while cause and isinstance(error, ConnectError):
            cause = cause.with_traceback(None).__context__
        if isinstance(error, RefusalError):
            is_unary = ctx.method.stream_type is StreamType.UNARY
            metadata = ctx.response_headers if is_unary else ctx.response_trailers
            metadata[REASON_HEADER] = error.reason


@contextmanager
def _refusing(method: str) -> Iterator[None]:
    try:
        yield
    except ConnectError:  # From reading a stream of requests.
        raise
    except Exception as error:
        raise RefusalError(as_refusal(error, method)) from None


def _endpoint(method: Method) -> Any:
    async def reply(request: Any, _: _Context) -> Any:
        with _refusing(method.name):
            return await method.serve(_principal.get(), request)

    async def stream(request: Proto, _: _Context) -> AsyncIterator[Proto]:
        with _refusing(method.name):
            async with aclosing(method.serve(_principal.get(), request)) as responses:
                async for response in responses:
                    yield response

    def info(stream_type: StreamType) -> MethodInfo[Proto, Proto]:
        return MethodInfo(
            name=method.name,
            service_name=method.service,
            input=method.request_type,
            output=method.response_type,
            idempotency_level=IdempotencyLevel.UNKNOWN,
            stream_type=stream_type,
        )

    if method.server_streams:
        return Endpoint.server_stream(info(StreamType.SERVER_STREAM), stream)
    if method.client_streams:
        return Endpoint.client_stream(info(StreamType.CLIENT_STREAM), reply)
    return Endpoint.unary(info(StreamType.UNARY), reply)
