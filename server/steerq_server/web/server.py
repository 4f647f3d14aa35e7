"""The HTTP listener: its routes, its headers, and uvicorn inside the replica's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from steerq_server.config import Config
from steerq_server.engine.engine import Engine
from steerq_server.web import settings
from steerq_server.web.connect import Rpcs
from steerq_server.web.errors import refusing
from steerq_server.web.monitoring import Monitoring

_CONSOLE = Path(__file__).with_name("console")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    ("content-security-policy", _POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-cache"),
]
# Longer than load balancers keep a connection idle, or they would reuse one as we close it.
_KEEP_ALIVE = 75


@asynccontextmanager
async def serving_http(
    engine: Engine, config: Config, listening: socket.socket, grace: int
) -> AsyncIterator[None]:
    server = _Server(
        uvicorn.Config(
            _application(engine),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=_HEADERS,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=grace,
            ssl_certfile=config.tls_cert,
            ssl_keyfile=config.tls_key,
        )
    )
    server.config.load()
    # The socket is listening already, so a caller need not wait for this task's first step.
    task = asyncio.create_task(server.serve([listening]))
    try:
        yield
    finally:
        server.should_exit = True
        await task


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # The replica shuts down in an order of its own.


def _application(engine: Engine) -> ASGIApp:
    rpcs, monitoring = Rpcs(engine), Monitoring(engine)
    serve_settings = refusing(settings.SettingsResource(engine).serve)
    others = Starlette(
        routes=[
            Route("/healthz", monitoring.health),
            Route("/metrics", refusing(monitoring.metrics)),
            Route(settings.PATH, serve_settings, methods=["GET", "PATCH"]),
            Route("/", StaticFiles(directory=_CONSOLE, html=True)),
            Mount("/console", StaticFiles(directory=_CONSOLE)),
        ]
    )

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        await (rpcs if scope["path"] in rpcs.paths else others)(scope, receive, send)

    return route
