"""A real, throwaway steerq for tests.

Put `pytest_plugins = ["steerq_server.testing"]` in your top conftest.py, and ask for the
`steerq_server` or `steerq_client` fixture.
"""

import asyncio
import os
import re
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar
from uuid import uuid4

import pytest

import steerq
from steerq_server.rules.callers import DEFAULT_TENANT, Role
from steerq_server.store import database, tokens
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.embedded import EmbeddedPostgres

__all__ = ["Database", "Server", "steerq_client", "steerq_postgres", "steerq_server"]

_T = TypeVar("_T")


def _run(action: Callable[[], Awaitable[_T]]) -> _T:
    """On a thread, so that async tests can call it too."""

    async def run() -> _T:
        return await action()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, run()).result()


class Database:
    """One database of a Postgres."""

    def __init__(self, address: DatabaseAddress) -> None:
        self.address = address
        self.url = address.url
        self._clock_offset = timedelta()

    def create_sibling(self) -> "Database":
        """A new, empty database in the same Postgres."""
        name = f"test_{uuid4().hex}"
        self.sql(f"CREATE DATABASE {name}")
        return Database(self.address.with_database(name))

    def sql(self, query: str, *arguments: object) -> list[Any]:
        """Runs one statement. steerq's tables are in the schema `steerq`."""

        async def fetch() -> list[Any]:
            connection = await self.address.connect()
            try:
                return await connection.fetch(query, *arguments)
            finally:
                await connection.close()

        return _run(fetch)

    def advance_clock(self, by: timedelta) -> None:
        """Moves the service's clock forward, for good: a day's expiry then takes no time."""
        self._clock_offset += by
        offset = self._clock_offset // timedelta(microseconds=1)
        self.sql(
            "CREATE OR REPLACE FUNCTION steerq.now() RETURNS bigint LANGUAGE sql STABLE "
            f"RETURN (extract(epoch FROM statement_timestamp()) * 1000000)::bigint + {offset}"
        )

    def create_token(self, subject: str, role: str, tenant: str = DEFAULT_TENANT) -> str:
        async def create() -> str:
            async with database.Database(self.address, size=1) as source:
                return await tokens.create_token(source, subject, Role(role), tenant)

        return _run(create)


class Server:
    """A `steerq serve` process. `options` are its options, such as `lease="1s"`."""

    def __init__(self, database: Database, folder: Path, **options: object) -> None:
        self.database = database
        self.address = ""
        self.http_url = ""
        self.token = ""
        """An admin's."""
        self._log_path = folder / f"steerq-{uuid4().hex[:8]}.log"
        self._options = {
            "listen": "127.0.0.1:0",
            "http_listen": "127.0.0.1:0",
            "database_url": database.url,
            "poll_interval": "200ms",
        } | options
        self._process: subprocess.Popen[str] | None = None

    @property
    def pid(self) -> int:
        assert self._process, "the server is not running"
        return self._process.pid

    @property
    def log(self) -> str:
        return self._log_path.read_text()

    def start(self) -> Self:
        """Returns once it is serving. After `stop` or `kill`, it has the same ports as before."""
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("STEERQ_")
        }
        environment |= {
            f"STEERQ_{name.upper()}": str(value) for name, value in self._options.items()
        }
        with self._log_path.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "steerq_server", "serve"],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert self._process.stdout
        for line in self._process.stdout:
            if found := re.search(r"listening on (\S+)", line):
                self.address = self._options["listen"] = found[1]
            elif found := re.search(r"console is at (https?://([^/\s]+))", line):
                self.http_url, self._options["http_listen"] = found[1], found[2]
            elif line.startswith("Ready"):
                self.token = self.token or self.create_token("admin", "admin")
                return self
        self.kill()
        raise RuntimeError(f"steerq did not start:\n{self.log}")

    def stop(self) -> None:
        """Shuts it down gracefully."""
        self._end(signal.SIGTERM)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def create_token(self, subject: str, role: str, tenant: str = DEFAULT_TENANT) -> str:
        return self.database.create_token(subject, role, tenant)

    def client(self, token: str | None = None, **options: Any) -> steerq.Client:
        return steerq.Client(self.address, token=token or self.token, **options)

    def async_client(self, token: str | None = None, **options: Any) -> steerq.AsyncClient:
        return steerq.AsyncClient(self.address, token=token or self.token, **options)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _end(self, how: signal.Signals) -> None:
        if process := self._process:
            self._process = None
            process.send_signal(how)
            process.communicate()


@pytest.fixture(scope="session")
def steerq_postgres(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Database]:
    """An embedded Postgres. STEERQ_TEST_POSTGRES_BIN names another version's `bin` folder."""
    binaries = os.environ.get("STEERQ_TEST_POSTGRES_BIN")
    folder = tmp_path_factory.mktemp("postgres")
    with EmbeddedPostgres(folder, binaries=Path(binaries) if binaries else None) as postgres:
        yield Database(postgres.address)


@pytest.fixture(scope="session")
def steerq_server(
    steerq_postgres: Database, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Server]:
    """One server for the whole test session. Give each test session ids of its own."""
    with Server(steerq_postgres.create_sibling(), tmp_path_factory.mktemp("steerq")) as server:
        yield server


@pytest.fixture
def steerq_client(steerq_server: Server) -> Iterator[steerq.Client]:
    """A client with an admin's token."""
    with steerq_server.client() as client:
        yield client
