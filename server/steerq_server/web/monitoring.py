"""/healthz and /metrics."""

import asyncio
import math
import time
from http import HTTPStatus

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from steerq_server.engine import metrics
from steerq_server.engine.committer import database_unavailable
from steerq_server.engine.engine import Engine
from steerq_server.rules.callers import Role
from steerq_server.rules.errors import Refusal
from steerq_server.store.database import DatabaseLost

_DATABASE_PATIENCE = 2.0  # Twice this is well within Prometheus's default time-out.
_SCRAPER_REMEMBERED_FOR = 300.0


class Monitoring:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Metrics matter most in an outage, when no token can be checked.
        self._last_scrapes: dict[str, float] = {}

    async def health(self, request: Request) -> Response:
        if self._engine.is_ready:
            return PlainTextResponse("ok\n")
        return PlainTextResponse("not ready\n", HTTPStatus.SERVICE_UNAVAILABLE)

    async def metrics(self, request: Request) -> Response:
        await self._authorize(request.headers.get("authorization", ""))
        try:
            async with asyncio.timeout(_DATABASE_PATIENCE):
                await self._engine.refresh_gauges()
        except (DatabaseLost, TimeoutError):
            metrics.OLDEST_WAITING.set(math.nan)
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.REGISTRY), media_type=media_type)

    async def _authorize(self, authorization: str) -> None:
        now = time.monotonic()
        self._last_scrapes = {
            header: at
            for header, at in self._last_scrapes.items()
            if now - at < _SCRAPER_REMEMBERED_FOR
        }
        try:
            async with asyncio.timeout(_DATABASE_PATIENCE):
                principal = await self._engine.authenticator.authenticate(authorization)
        except (DatabaseLost, TimeoutError):
            if authorization not in self._last_scrapes:
                raise database_unavailable() from None
        except Refusal:
            self._last_scrapes.pop(authorization, None)
            raise
        else:
            if principal.role is Role.USER:
                raise Refusal("PERMISSION_DENIED", "A user's token may not read the metrics.")
        self._last_scrapes[authorization] = now
