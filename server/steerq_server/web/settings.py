"""The settings as a plain JSON resource."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from steerq.v1 import settings_pb2 as pb
from steerq_server.engine.engine import Engine
from steerq_server.rpc.settings import SettingsServicer
from steerq_server.rules import limits
from steerq_server.rules.errors import invalid, over_limit

PATH = "/api/v1/system/message-queue/settings"
_BODY_BYTES = 4 * limits.KIB


class _Patch(BaseModel):
    """Stricter than protobuf's JSON, which takes "5" for a number. Defaults are never read."""

    model_config = ConfigDict(strict=True, extra="forbid")

    max_per_session: int = Field(0, ge=0, lt=2**31)
    merge_enabled: bool = False
    auto_merge_enabled: bool = False


class SettingsResource:
    def __init__(self, engine: Engine) -> None:
        self._authenticate = engine.authenticator.authenticate
        self._servicer = SettingsServicer(engine)

    async def serve(self, request: Request) -> Response:
        principal = await self._authenticate(request.headers.get("authorization", ""))
        if request.method == "PATCH":
            update = pb.UpdateSettingsRequest(**_parse(await _read_body(request)))
            return _describe(await self._servicer.UpdateSettings(principal, update))
        return _describe(await self._servicer.GetSettings(principal, pb.GetSettingsRequest()))


async def _read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _BODY_BYTES:
            size = int(request.headers.get("content-length", len(body)))
            raise over_limit("request", size, _BODY_BYTES, "bytes")
    return body


def _parse(body: bytes) -> dict[str, Any]:
    try:
        return _Patch.model_validate_json(body).model_dump(exclude_unset=True)
    except ValidationError as failure:
        error = failure.errors()[0]
    if not error["loc"]:
        raise invalid("request", "must be a JSON object")
    field = str(error["loc"][0])
    if field not in _Patch.model_fields:
        raise invalid(field, f"is not one of {', '.join(_Patch.model_fields)}")
    raise invalid(field, error["msg"].removeprefix("Input "))


def _describe(reply: pb.GetSettingsResponse | pb.UpdateSettingsResponse) -> Response:
    def values(record: pb.Settings | pb.EffectiveSettings) -> dict[str, object]:
        return {name: getattr(record, name) for name in _Patch.model_fields}

    source = pb.SettingSource.Name(reply.effective.source).removeprefix("SETTING_SOURCE_").lower()
    effective = values(reply.effective) | {"source": source, "locked": reply.effective.locked}
    return JSONResponse({"settings": values(reply.settings), "effective": effective})
