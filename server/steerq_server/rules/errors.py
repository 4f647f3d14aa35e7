"""The one exception that reaches callers."""

from google.rpc import code_pb2

from steerq.v1 import errors_pb2
from steerq.v1.errors_pb2 import ErrorReason

# Every other reason is FAILED_PRECONDITION.
_CODES = {
    "INVALID_ARGUMENT": code_pb2.INVALID_ARGUMENT,
    "LIMIT_EXCEEDED": code_pb2.INVALID_ARGUMENT,
    "STEER_TOO_LONG": code_pb2.INVALID_ARGUMENT,
    "CONTENT_REJECTED": code_pb2.INVALID_ARGUMENT,
    "UNAUTHENTICATED": code_pb2.UNAUTHENTICATED,
    "PERMISSION_DENIED": code_pb2.PERMISSION_DENIED,
    "UNAVAILABLE": code_pb2.UNAVAILABLE,
    "INTERNAL": code_pb2.INTERNAL,
    "REQUEST_ID_REUSED": code_pb2.ALREADY_EXISTS,
    "MESSAGE_NOT_FOUND": code_pb2.NOT_FOUND,
    "QUEUE_CHANGED": code_pb2.ABORTED,
    "MESSAGE_CHANGED": code_pb2.ABORTED,
    "OVERLOADED": code_pb2.RESOURCE_EXHAUSTED,
    "TOO_MANY_STREAMS": code_pb2.RESOURCE_EXHAUSTED,
    "QUEUE_FULL": code_pb2.RESOURCE_EXHAUSTED,
    "SESSION_FULL": code_pb2.RESOURCE_EXHAUSTED,
    "STEER_QUEUE_FULL": code_pb2.RESOURCE_EXHAUSTED,
    "UPLOAD_QUOTA_EXCEEDED": code_pb2.RESOURCE_EXHAUSTED,
}


class Refusal(Exception):
    """A request that was not carried out. The message never quotes a user's content."""

    def __init__(self, reason: str, message: str, **figures: object) -> None:
        super().__init__(message)
        self.reason = reason
        self.number = ErrorReason.Value(f"ERROR_REASON_{reason}")
        self.message = message
        self.metadata = {name: str(value) for name, value in figures.items()}

    @property
    def code(self) -> int:
        return int(_CODES.get(self.reason, code_pb2.FAILED_PRECONDITION))

    def to_proto(self) -> errors_pb2.Error:
        return errors_pb2.Error(
            reason=self.number, message=self.message, metadata=self.metadata, code=self.code
        )


def invalid(field: str, problem: str) -> Refusal:
    return Refusal("INVALID_ARGUMENT", f"{field} {problem}.", field=field)


def over_limit(field: str, actual: int, limit: int, unit: str) -> Refusal:
    message = f"{field} has {actual:,} {unit}; the limit is {limit:,}."
    return Refusal("LIMIT_EXCEEDED", message, field=field, actual=actual, limit=limit)


def internal() -> Refusal:
    return Refusal("INTERNAL", "The server failed to carry this out. Its log has the cause.")


def unavailable(cause: str) -> Refusal:
    return Refusal("UNAVAILABLE", f"{cause} Try again, with the same request id.")
