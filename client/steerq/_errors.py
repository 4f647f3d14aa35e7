"""The SDK's exceptions, and how the service's errors become them."""

from collections.abc import Mapping
from typing import Any, cast

import grpc

from steerq.v1 import errors_pb2


class SteerqError(Exception):
    """A refusal or a failure. Branch on `reason`, never on the text."""

    message: str
    """What happened and what to do."""
    reason: str
    """A stable name such as "QUEUE_FULL"; errors.proto lists them."""
    code: grpc.StatusCode
    """The canonical gRPC status code."""
    metadata: dict[str, str]
    """The figures, such as "limit", "actual", "field" or "state"."""

    def __init__(
        self,
        message: str,
        reason: str = "INTERNAL",
        code: grpc.StatusCode = grpc.StatusCode.INTERNAL,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason
        self.code = code
        self.metadata = dict(metadata or {})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.message!r}, reason={self.reason!r})"


class InvalidArgument(SteerqError):
    """The request is malformed or past a limit. Sending it again will not help."""


class Unauthenticated(SteerqError):
    """The token is missing, unknown or revoked."""


class PermissionDenied(SteerqError):
    """This caller may not do that in this session."""


class NotFound(SteerqError):
    """The session has no such message within retention."""


class Conflict(SteerqError):
    """The session, message or run is not in the state that the request needs."""


class QueueFull(SteerqError):
    """The session has no room: QUEUE_FULL, STEER_QUEUE_FULL or SESSION_FULL."""


class Unavailable(SteerqError):
    """The service was unreachable or overloaded until the deadline.

    The request may have taken effect. To settle it, send it again with the id in
    `metadata["request_id"]`.
    """


class RunStopped(SteerqError):
    """The run was stopped, or is no longer this handler's. Let it propagate."""


class RunFailed(Exception):
    """Raise this in a handler to fail its run with a reason that the session's users may read.

    Any other exception is reported by its class name alone, since its text may hold secrets.
    """


_CODES = {code.value[0]: code for code in grpc.StatusCode}
_BY_REASON: dict[str, type[SteerqError]] = {
    "UNAVAILABLE": Unavailable,
    "OVERLOADED": Unavailable,
    "QUEUE_FULL": QueueFull,
    "SESSION_FULL": QueueFull,
    "STEER_QUEUE_FULL": QueueFull,
}
_BY_CODE: dict[grpc.StatusCode, type[SteerqError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDenied,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.ABORTED: Conflict,
    grpc.StatusCode.ALREADY_EXISTS: Conflict,
    grpc.StatusCode.FAILED_PRECONDITION: Conflict,
}
# What gRPC itself reports when a connection is refused, breaks or goes quiet.
_BROKEN_CONNECTION = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}
_REASONS: dict[int, str] = {
    number: name.removeprefix("ERROR_REASON_") for name, number in errors_pb2.ErrorReason.items()
}


def reason_name(number: int) -> str:
    return _REASONS.get(number, "UNKNOWN")


def refusal(
    message: str, reason: str, code: grpc.StatusCode, metadata: Mapping[str, str] | None = None
) -> SteerqError:
    kind = _BY_REASON.get(reason) or _BY_CODE.get(code, SteerqError)
    return kind(message, reason, code, metadata)


def invalid(field: str, message: str) -> SteerqError:
    return refusal(message, "INVALID_ARGUMENT", grpc.StatusCode.INVALID_ARGUMENT, {"field": field})


def too_large(field: str, limit: int, actual: int, unit: str) -> SteerqError:
    return refusal(
        f"{field} has {actual:,} {unit}, and the limit is {limit:,}.",
        "LIMIT_EXCEEDED",
        grpc.StatusCode.INVALID_ARGUMENT,
        {"field": field, "limit": str(limit), "actual": str(actual)},
    )


def unreachable(
    address: str, cause: str, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE
) -> SteerqError:
    return refusal(
        f"Cannot reach steerq at {address}: {cause}. Is `steerq serve` running there?",
        "UNAVAILABLE",
        code,
        {"address": address},
    )


def timed_out(address: str) -> SteerqError:
    return unreachable(address, "no answer in time", grpc.StatusCode.DEADLINE_EXCEEDED)


def client_closed() -> SteerqError:
    return SteerqError("The client is closed.", "CLIENT_CLOSED", grpc.StatusCode.CANCELLED)


def for_request(error: SteerqError, request_id: str) -> SteerqError:
    """A copy for one caller, naming the request if its fate is unknown."""
    named = {"request_id": request_id} if request_id and isinstance(error, Unavailable) else {}
    return type(error)(error.message, error.reason, error.code, error.metadata | named)


def from_proto(error: errors_pb2.Error) -> SteerqError:
    code = _CODES.get(error.code, grpc.StatusCode.UNKNOWN)
    return refusal(error.message, reason_name(error.reason), code, error.metadata)


def from_rpc(error: grpc.RpcError, address: str) -> SteerqError:
    # Imported here because only a failure needs them, and start-up time matters.
    from google.rpc import error_details_pb2, status_pb2

    code, details = error.code(), error.details() or ""
    trailers = dict(tuple(pair) for pair in cast(Any, error.trailing_metadata()) or ())
    info = error_details_pb2.ErrorInfo()
    for detail in status_pb2.Status.FromString(
        trailers.get("grpc-status-details-bin", b"")
    ).details:
        detail.Unpack(info)
    if reason := info.reason or trailers.get("steerq-reason"):
        return refusal(details, reason, code, info.metadata)
    if "SSL_ERROR_SSL" in details or "verification" in details.lower():
        return SteerqError(
            f"TLS with {address} failed. Name the server's certificate authority with STEERQ_CA, "
            f"or set STEERQ_PLAINTEXT=1 if it has no TLS. The cause: {details}",
            "TLS_FAILED",
            code,
        )
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out(address)
    if code in _BROKEN_CONNECTION or "Stream removed" in details:
        refused = "Connection refused" in details
        return unreachable(address, "connection refused" if refused else details, code)
    return refusal(details, code.name, code)
