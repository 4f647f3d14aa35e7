"""`steerq serve`: from a configuration to a listening replica, and back down in order."""

import asyncio
import gc
import signal
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext

import structlog
import uvloop

from steerq import profile
from steerq_server.config import Config, Listener
from steerq_server.engine.engine import Engine
from steerq_server.failures import StartupError
from steerq_server.logs import configure_logging
from steerq_server.rpc.server import start_server
from steerq_server.rules.callers import DEFAULT_TENANT, Role
from steerq_server.store import schema, tokens
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.database import Database
from steerq_server.store.embedded import EmbeddedPostgres, default_data_dir
from steerq_server.web.server import serving_http

log = structlog.get_logger()

_STOP_GRACE = 2


def serve(config: Config) -> None:
    configure_logging(config)
    _check_tls_files(config)
    # Before the database, so that a mistake here leaves nothing behind.
    with _listen(config.http_listen, "--http-listen") as http_socket:
        _listen(config.listen, "--listen").close()  # gRPC binds its own.
        _serve_with_database(config, http_socket)


def _serve_with_database(config: Config, http_socket: socket.socket) -> None:
    embedded: AbstractContextManager[EmbeddedPostgres | None] = nullcontext()
    if not config.database_url:
        embedded = EmbeddedPostgres(config.data_dir or default_data_dir(), run_as=config.run_as)
    with embedded as postgres:
        if postgres:
            address = postgres.address
        else:
            assert config.database_url
            address = DatabaseAddress.parse(config.database_url.get_secret_value())
        uvloop.run(_serve(config, address, http_socket))


async def _serve(config: Config, address: DatabaseAddress, http_socket: socket.socket) -> None:
    address = await schema.prepare(address)
    listen_url = config.database_listen_url
    listen_address = DatabaseAddress.parse(listen_url.get_secret_value()) if listen_url else address
    engine = Engine(config, address, listen_address)

    stopping = asyncio.Event()
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, stopping.set)

    http_listener = config.http_listen._replace(port=http_socket.getsockname()[1])
    http_url = f"{'https' if config.tls_cert else 'http'}://{_reachable(http_listener)}"

    async with engine.running(), serving_http(engine, config, http_socket, _STOP_GRACE):
        server, listener = await start_server(engine, config)
        try:
            advice = await _first_steps(config, engine.database, listener, http_url)
            _tune_garbage_collection()
            where = address if config.database_url else config.data_dir or default_data_dir()
            print(f"steerq is listening on {listener}")
            print(f"Its console is at {http_url}")
            print(f"Its data is in {where}")
            print(f"{advice}Ready.", flush=True)
            await stopping.wait()
            log.info("shutting down")
            await engine.drain()
        finally:
            await server.stop(_STOP_GRACE)


async def _first_steps(
    config: Config, database: Database, listener: Listener, http_url: str
) -> str:
    """Keeps the local profile working, and says what a newcomer should know."""
    known = await tokens.list_tokens(database)
    create = "steerq token create YOUR_NAME --role admin"
    if config.database_url:
        if any(not each.revoked_at for each in known):
            return ""
        return f"There is no token yet. With the same database URL, run: {create}\n"

    saved = profile.load()
    if saved and await tokens.find_principal(database, tokens.digest(saved.token)):
        token = saved.token
    elif any(each.for_profile and each.revoked_at for each in known):
        return f"The local profile's token was revoked. For another, run: {create}\n"
    else:
        token = await tokens.create_token(
            database, "admin", Role.ADMIN, DEFAULT_TENANT, for_profile=True
        )
    ca = str(config.tls_cert.resolve()) if config.tls_cert else None
    try:
        profile.save(profile.Profile(str(_reachable(listener)), token, http_url, ca))
    except OSError as error:
        return f"The local profile cannot be saved ({error}). For a token, run: {create}\n"
    return f"The CLI and the SDK find it through {profile.path()}\n"


def _reachable(listener: Listener) -> Listener:
    everywhere = listener.host in ("0.0.0.0", "::")
    return listener._replace(host="localhost") if everywhere else listener


def _listen(listener: Listener, option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in listener.host else socket.AF_INET
    try:
        return socket.create_server(listener, family=family, dualstack_ipv6=listener.host == "::")
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0].lower()
        raise StartupError(
            f"Cannot listen on {listener}: {cause}. Give another {option}."
        ) from None


def _check_tls_files(config: Config) -> None:
    if config.tls_cert:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(config.tls_cert, config.tls_key, password="")
        except OSError as error:
            raise StartupError(
                f"Cannot use {config.tls_cert} with {config.tls_key}: {error}. "
                "They must be a PEM certificate and its unencrypted PEM key."
            ) from None


def _tune_garbage_collection() -> None:
    # Requests make many short-lived objects and almost no cycles, and the cache makes a scan slow.
    gc.freeze()
    gc.set_threshold(10_000, 10, 10)
