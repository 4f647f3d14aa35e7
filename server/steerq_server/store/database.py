"""Connections that come back by themselves, and the three ways in which a statement fails."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import asyncpg

from steerq_server.store.address import DatabaseAddress
from steerq_server.store.sql import Statement

Row = asyncpg.Record


class DatabaseLost(Exception):
    """The database cannot be reached. A statement that was under way may have committed."""


class Conflict(Exception):
    """The transaction lost to another, and was rolled back."""


class StatementFailed(Exception):
    """The database refused a statement, and would refuse it again."""


_CONFLICTS = (
    asyncpg.SerializationError,
    asyncpg.DeadlockDetectedError,
    asyncpg.LockNotAvailableError,
)
_LOSSES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,  # A former primary, after a failover.
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.InternalClientError,  # Postgres has said its last word, but the socket is still open.
)
# The last of these includes finding no primary among a URL's hosts, as during a failover.
CONNECT_FAILURES = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

_STATEMENT_TIMEOUT = 15.0
_SETTINGS = {
    # Dropping a connection does not stop its statement, so Postgres keeps the same time limit.
    "statement_timeout": f"{_STATEMENT_TIMEOUT:.0f}s",
    "lock_timeout": "2s",
    "idle_in_transaction_session_timeout": "5s",
    # Every statement has an index. Plans that were made while a table was small must still use it.
    "enable_seqscan": "off",
    "jit": "off",
}
_HOT_SETTINGS = {"plan_cache_mode": "force_generic_plan", "enable_bitmapscan": "off"}
_KEEP_COMMITS_DURABLE = (
    "SELECT set_config('synchronous_commit', 'on', {local}) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)


async def is_pooled(connection: "asyncpg.Connection[Row]") -> bool:
    """A pooler such as PgBouncer gives its clients a process id of its own invention."""
    status = await connection.execute(
        f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid():d}"
    )
    return status != "SELECT 1"


class Link:
    """One connection, for one task at a time. It connects when it is needed."""

    def __init__(
        self,
        address: DatabaseAddress,
        *,
        isolation: str = "read committed",
        hot: bool = False,
        on_connect: Callable[[], None] = lambda: None,
    ) -> None:
        self._address = address
        self._on_connect = on_connect
        self._connection: asyncpg.Connection[Row] | None = None
        self._in_transaction = False
        settings = _SETTINGS | (_HOT_SETTINGS if hot else {})
        # Behind a pooler nothing outlives a transaction, so each one sets itself up.
        scope = "LOCAL" if address.pooled else "SESSION"
        setup = [f"SET {scope} {name} = '{value}'" for name, value in settings.items()]
        setup.append(_KEEP_COMMITS_DURABLE.format(local=address.pooled))
        begin = f"BEGIN ISOLATION LEVEL {isolation}"
        self._begin = ";".join([begin, *setup]) if address.pooled else begin
        self._setup = ";".join([f"SET default_transaction_isolation = '{isolation}'", *setup])

    async def fetch(self, statement: Statement, values: Mapping[str, object] = {}) -> list[Row]:
        """Runs one statement: in the open transaction, or else as a transaction of its own."""
        arguments = statement.arguments(values)
        connection = await self.connect()
        if self._address.pooled and not self._in_transaction:
            async with self.transaction():
                return await self.fetch(statement, values)
        try:
            return await connection.fetch(statement.sql, *arguments)
        except BaseException as error:
            raise self._classified(error) from None

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        connection = await self.connect()
        await self._execute(connection, self._begin)
        self._in_transaction = True
        try:
            yield
        except BaseException:
            # A lost connection rolls back too, and must not hide why the transaction failed.
            with suppress(DatabaseLost):
                await self._execute(connection, "ROLLBACK")
            raise
        else:
            await self._execute(connection, "COMMIT")
        finally:
            self._in_transaction = False

    async def close(self) -> None:
        if self._connection and not self._connection.is_closed():
            self._connection.terminate()

    async def connect(self) -> "asyncpg.Connection[Row]":
        """Does nothing while it is connected."""
        if self._connection and not self._connection.is_closed():
            return self._connection
        if self._in_transaction:
            raise DatabaseLost("the connection closed during a transaction")
        try:
            connection = await self._address.connect(command_timeout=_STATEMENT_TIMEOUT)
        except CONNECT_FAILURES as error:
            raise DatabaseLost(_describe(error)) from None
        self._on_connect()
        self._connection = connection
        if not self._address.pooled:
            await self._execute(connection, self._setup)
        return connection

    async def _execute(self, connection: "asyncpg.Connection[Row]", sql: str) -> None:
        try:
            await connection.execute(sql)
        except BaseException as error:
            classified = self._classified(error)
            connection.terminate()
            raise classified from None

    def _classified(self, error: BaseException) -> BaseException:
        assert self._connection
        if isinstance(error, _CONFLICTS):
            return Conflict(_describe(error))
        cancelled = isinstance(error, asyncio.CancelledError)
        if cancelled or isinstance(error, _LOSSES) or self._connection.is_closed():
            self._connection.terminate()
            return error if cancelled else DatabaseLost(_describe(error))
        if isinstance(error, asyncpg.PostgresError | asyncpg.InterfaceError):
            return StatementFailed(_describe(error))
        return error


def _describe(error: BaseException) -> str:
    """For the log. The details of a refusal may quote a row, so they are left out."""
    if isinstance(error, asyncpg.PostgresError):
        return f"{type(error).__name__}: {error.as_dict().get('message', '')}"
    return (
        f"{type(error).__name__}: {error}" if isinstance(error, OSError) else type(error).__name__
    )


class Database:
    """A few links, shared by everything but the path of commands."""

    def __init__(self, address: DatabaseAddress, size: int = 6) -> None:
        self.address = address
        self._links = [Link(address) for _ in range(size)]
        self._idle: asyncio.LifoQueue[Link] = asyncio.LifoQueue()
        for link in self._links:
            self._idle.put_nowait(link)

    async def fetch(self, statement: Statement, values: Mapping[str, object] = {}) -> list[Row]:
        link = await self._borrow()
        try:
            return await link.fetch(statement, values)
        finally:
            self._idle.put_nowait(link)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Link]:
        link = await self._borrow()
        try:
            async with link.transaction():
                yield link
        finally:
            self._idle.put_nowait(link)

    async def close(self) -> None:
        for link in self._links:
            await link.close()

    async def __aenter__(self) -> "Database":
        return self

    async def __aexit__(self, *_: Any) -> None:
        await self.close()

    async def _borrow(self) -> Link:
        if not self._idle.empty():
            return self._idle.get_nowait()
        try:
            async with asyncio.timeout(_STATEMENT_TIMEOUT):
                return await self._idle.get()
        except TimeoutError:
            raise DatabaseLost("no connection came free") from None


Source = Link | Database
