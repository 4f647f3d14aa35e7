"""A refusal as HTTP callers get it, from an RPC or from a plain route."""

import json
from collections.abc import Awaitable, Callable
from functools import wraps
from http import HTTPStatus
from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError, ErrorDetail
from google.rpc import code_pb2, error_details_pb2
from protobuf import wkt
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from steerq_server.rpc.servicer import as_refusal
from steerq_server.rules.errors import Refusal

REASON_HEADER = "steerq-reason"

Route = Callable[[Request], Awaitable[Response]]

_STATUS = {
    Code.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Code.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    Code.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    Code.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
    Code.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}


class RefusalError(ConnectError):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(_code(refusal), refusal.message, [_ErrorInfo(refusal)])
        self.reason = refusal.reason


class _ErrorInfo(ErrorDetail):
    """The same detail as over gRPC, and legible in JSON: connectrpc prints `value` as "debug"."""

    def __init__(self, refusal: Refusal) -> None:
        self._fields = _info(refusal)
        info = error_details_pb2.ErrorInfo(**self._fields)
        type_url = f"type.googleapis.com/{info.DESCRIPTOR.full_name}"
        super().__init__(wkt.Any(type_url=type_url, value=info.SerializeToString()))

    def value(self, *_: Any) -> Any:
        return wkt.Struct.from_json(json.dumps(self._fields))


def refusing(route: Route) -> Route:
    """Turns whatever a plain route raises into a reply."""

    @wraps(route)
    async def serve(request: Request) -> Response:
        try:
            return await route(request)
        except ClientDisconnect:
            return Response(status_code=HTTPStatus.BAD_REQUEST)
        except Exception as error:
            return refusal_response(as_refusal(error, request.scope["path"]))

    return serve


def refusal_response(refusal: Refusal, status: int | None = None) -> Response:
    code = _code(refusal)
    headers = {REASON_HEADER: refusal.reason}
    if code is Code.UNAUTHENTICATED:
        headers["www-authenticate"] = "Bearer"
    body = {
        "code": code.value,
        "message": refusal.message,
        "reason": refusal.reason,
        "metadata": refusal.metadata,
    }
    status = status or _STATUS.get(code, HTTPStatus.INTERNAL_SERVER_ERROR)
    return JSONResponse(body, status, headers)


def _code(refusal: Refusal) -> Code:
    return Code[code_pb2.Code.Name(refusal.code)]


def _info(refusal: Refusal) -> dict[str, Any]:
    return {"reason": refusal.reason, "domain": "steerq", "metadata": refusal.metadata}
