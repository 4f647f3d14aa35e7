"""The gRPC transport: authentication, errors, health, reflection and keepalive."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status

from steerq_server.config import Config, Listener
from steerq_server.engine.engine import Engine
from steerq_server.failures import StartupError
from steerq_server.rpc.health import Health
from steerq_server.rpc.methods import Method, all_methods
from steerq_server.rpc.servicer import as_refusal
from steerq_server.rules import limits
from steerq_server.rules.errors import Refusal, invalid

REQUEST_BYTES = 8 * limits.MIB

_HANDLERS: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
_Context = grpc.aio.ServicerContext[bytes, bytes]


async def start_server(engine: Engine, config: Config) -> tuple[grpc.aio.Server, Listener]:
    server = grpc.aio.server(options=_options(config))
    services: dict[str, dict[str, Any]] = defaultdict(dict)
    for method in all_methods(engine):
        services[method.service][method.name] = _handler(engine, method)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, each) for name, each in services.items()]
    )
    health_pb2_grpc.add_HealthServicer_to_server(Health(engine, services), server)
    reflection.enable_server_reflection(
        [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    try:
        if config.tls_cert and config.tls_key:
            pair = config.tls_key.read_bytes(), config.tls_cert.read_bytes()
            port = server.add_secure_port(str(config.listen), grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(str(config.listen))
    except RuntimeError:
        raise StartupError(f"Cannot listen on {config.listen}. Give another --listen.") from None
    await server.start()
    return server, config.listen._replace(port=port)


def _options(config: Config) -> list[tuple[str, int]]:
    # A frozen runtime is noticed within two of these, and its lease then begins.
    ping_ms = round(min(max(config.lease.total_seconds() / 6, 1), 10) * 1000)
    return [
        ("grpc.so_reuseport", 0),  # Or a second server would silently share the port.
        ("grpc.max_receive_message_length", REQUEST_BYTES),
        # Left to grow, the window lets a whole upload pile up here while the database is slow.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 2 * limits.MIB),
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", ping_ms),
        ("grpc.http2.ping_timeout_ms", ping_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_ping_strikes", 0),
        # Past 1,000 by default, gRPC cancels calls at random. Our backlog refuses with a reason.
        ("grpc.server.max_pending_requests", config.max_backlog + 1000),
        ("grpc.server.max_pending_requests_hard_limit", config.max_backlog + 2000),
    ]


def _handler(engine: Engine, method: Method) -> Any:
    authenticate = engine.authenticator.authenticate

    # Requests are parsed here, so that a malformed one gets a reason like any other refusal.
    def parse(encoded: bytes) -> Proto:
        try:
            return method.request_type.FromString(encoded)
        except DecodeError:
            raise invalid("request", "is not valid protobuf, or is nested too deeply") from None

    async def parse_all(context: _Context) -> AsyncIterator[Proto]:
        while isinstance(encoded := await context.read(), bytes):
            yield parse(encoded)

    async def handle(request: Any, context: _Context) -> bytes | None:
        try:
            principal = await authenticate(_authorization(context))
            served = method.serve(
                principal, parse_all(context) if method.client_streams else parse(request)
            )
            if not method.server_streams:
                return bytes((await served).SerializeToString())
            async with aclosing(served):
                async for response in served:
                    await context.write(response.SerializeToString())
        except grpc.aio.BaseError:
            pass  # The caller has gone.
        except Exception as error:
            _refuse(context, as_refusal(error, method.name))
        return None

    return _HANDLERS[method.client_streams, method.server_streams](handle)


def _authorization(context: _Context) -> str:
    for name, value in context.invocation_metadata() or ():
        if name == "authorization":
            return str(value)
    return ""


def _refuse(context: _Context, refusal: Refusal) -> None:
    """Not with `abort`, whose exception holds the request until the next garbage collection."""
    status = status_pb2.Status(code=refusal.code, message=refusal.message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(
            reason=refusal.reason, domain="steerq", metadata=refusal.metadata
        )
    )
    rich = rpc_status.to_status(status)
    context.set_code(rich.code)
    context.set_details(rich.details)
    context.set_trailing_metadata((*rich.trailing_metadata, ("steerq-reason", refusal.reason)))
