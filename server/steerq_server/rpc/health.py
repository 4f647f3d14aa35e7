"""Standard gRPC health checking, which follows the database and needs no token."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from steerq_server.engine.engine import Engine


class Health(health_pb2_grpc.HealthServicer):
    def __init__(self, engine: Engine, services: Iterable[str]) -> None:
        self._engine = engine
        self._services = {"", *services}
        self._changed = asyncio.Event()
        engine.leases.on_health = self._announce

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, "No such service.")
        return self._status(request.service)

    async def Watch(
        self, request: HealthCheckRequest, context: Any
    ) -> AsyncIterator[HealthCheckResponse]:
        while True:
            changed = self._changed
            yield self._status(request.service)
            await changed.wait()

    def _announce(self, _healthy: bool) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._engine.is_ready else "NOT_SERVING")
