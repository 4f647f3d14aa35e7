"""Tells other replicas which sessions changed, and hears the same from them."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

import asyncpg
import structlog

from steerq_server.rules.context import Key
from steerq_server.store import notices
from steerq_server.store.address import DatabaseAddress, explain
from steerq_server.store.database import (
    CONNECT_FAILURES,
    Conflict,
    DatabaseLost,
    Link,
    StatementFailed,
)

log = structlog.get_logger()

_PROBE_INTERVAL = 10.0
_PROBE_TIMEOUT = 2.0
_RECONNECT_INTERVAL = 0.5
_REFUSALS_BEFORE_WARNING = 3  # Fewer may be the end of an outage.
_SEND_FAILURES = (DatabaseLost, Conflict, StatementFailed)
_LISTEN_FAILURES = (*CONNECT_FAILURES, *_SEND_FAILURES)


class Peers:
    def __init__(
        self,
        address: DatabaseAddress,
        listen_address: DatabaseAddress,
        on_notice: Callable[[notices.Notice], None],
        on_hearing: Callable[[], Awaitable[None]],
    ) -> None:
        self.can_hear = False
        self._name = secrets.token_hex(8)
        self._link = Link(address)
        self._probe_link = Link(address)
        self._listen_address = listen_address
        self._on_notice = on_notice
        self._on_hearing = on_hearing
        self._changed: dict[Key, str] = {}
        self._has_news = asyncio.Event()
        self._heard_self = asyncio.Event()
        self._warned = False
        self._refusals = 0

    def announce(self, key: Key, ready_pool: str) -> None:
        self._changed[key] = ready_pool
        self._has_news.set()

    async def send_notices(self) -> None:
        """After the commit, since NOTIFY inside it would take a lock on the whole cluster."""
        while True:
            await self._has_news.wait()
            await self._flush()

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._flush()
        await self._link.close()
        await self._probe_link.close()

    async def _flush(self) -> None:
        changed, self._changed = self._changed, {}
        self._has_news.clear()
        if changed:
            with suppress(*_SEND_FAILURES):  # The others' polls will find it.
                await notices.send(self._link, self._name, changed)

    async def listen(self) -> None:
        while True:
            with suppress(*_LISTEN_FAILURES):
                connection = await self._connect()
                try:
                    await self._listen_on(connection)
                finally:
                    self.can_hear = False
                    connection.terminate()
            await asyncio.sleep(_RECONNECT_INTERVAL)

    async def _connect(self) -> "asyncpg.Connection[asyncpg.Record]":
        try:
            connection = await self._listen_address.connect(command_timeout=_PROBE_TIMEOUT)
        except CONNECT_FAILURES as error:
            await self._probe_link.connect()  # If this fails too, the leases report an outage.
            self._refusals += 1
            if self._refusals == _REFUSALS_BEFORE_WARNING:
                cause = str(explain(self._listen_address, error))
                log.warning("cannot connect for LISTEN; polling instead", cause=cause)
            raise
        self._refusals = 0
        return connection

    async def _listen_on(self, connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        closed = asyncio.Event()
        connection.add_termination_listener(lambda _: closed.set())
        await connection.add_listener(notices.CHANNEL, self._hear)
        while not closed.is_set():
            if not await self._probe():
                if not self.can_hear:
                    self._warn_of_deafness()
                    await _wait(closed, 6 * _PROBE_INTERVAL)
                return
            if not self.can_hear:
                self.can_hear = True
                await self._on_hearing()
            await _wait(closed, _PROBE_INTERVAL)

    async def _probe(self) -> bool:
        """A pooler accepts LISTEN and delivers nothing. This also greets the other replicas."""
        self._heard_self.clear()
        await notices.send(self._probe_link, self._name, {})
        return await _wait(self._heard_self, _PROBE_TIMEOUT)

    def _hear(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        if str(payload).startswith(self._name):
            self._heard_self.set()
        else:
            self._on_notice(notices.decode(str(payload)))

    def _warn_of_deafness(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "LISTEN delivers nothing, as behind a pooler in transaction mode; polling instead. "
                "Give --database-listen-url for prompt wake-ups between replicas"
            )


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
