"""Keeps this replica's streams alive in the database, and ends the runs of those that are gone."""

import asyncio
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Protocol

import structlog

from steerq_server.rules.context import Key
from steerq_server.rules.errors import Refusal, unavailable
from steerq_server.store import leases
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.database import Conflict, DatabaseLost, Link, Source, StatementFailed

log = structlog.get_logger()

# Under a stop's ten seconds, so that by its deadline a dead replica's streams are known to be gone.
_LONGEST_PATIENCE = 9.0
_RETRY_INTERVAL = 0.2
_RUNS_AT_ONCE = 5000
_FAILURES = (DatabaseLost, Conflict, StatementFailed, TimeoutError)


class Stream(Protocol):
    def fail(self, refusal: Refusal) -> None: ...


class Leases:
    def __init__(
        self, address: DatabaseAddress, lease: timedelta, lose_run: Callable[[Key, str], None]
    ) -> None:
        self.lease = lease
        self.has_peers = True
        self.healthy = False
        self.on_health: Callable[[bool], None] = lambda _: None
        self._lose_run = lose_run
        self._link = Link(address)  # Its own, so that no load can delay a renewal.
        # How long one renewal vouches for the streams.
        self._patience = min(lease.total_seconds() / 2, _LONGEST_PATIENCE)
        self._prefix = _new_prefix()
        self._numbers = count(1)
        self._open: dict[str, Stream] = {}
        self._closed: set[str] = set()  # Not yet stored.
        self._healthy_since = 0.0
        self._renewed_at = 0
        self._renewed_before = False
        self._deadline: asyncio.TimerHandle | None = None
        self._wake = asyncio.Event()

    def open(self, stream: Stream) -> str:
        if not self._deadline:
            raise _cannot_renew()
        stream_id = f"{self._prefix}{next(self._numbers)}/"
        self._open[stream_id] = stream
        return stream_id

    def close(self, stream_id: str, *, may_hold_runs: bool) -> None:
        del self._open[stream_id]
        if may_hold_runs:
            self._closed.add(stream_id)
            self._wake.set()

    def fail_streams(self, refusal: Refusal) -> None:
        for stream in list(self._open.values()):
            stream.fail(refusal)

    async def gone_streams(self, source: Source, streams: Collection[str]) -> set[str]:
        own = {each for each in streams if each.startswith(self._prefix)}
        others = set(streams) - own
        gone = await leases.gone_streams(source, others) if others else set()
        return gone | (own - self._open.keys())

    async def run(self) -> None:
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        self._patience / 4 if self.healthy else _RETRY_INTERVAL
                    ):
                        await self._wake.wait()
                self._wake.clear()
                await self.renew()
        finally:
            if self._deadline:
                self._deadline.cancel()

    async def renew(self) -> None:
        loop = asyncio.get_running_loop()
        began, prefix, closed = loop.time(), self._prefix, set(self._closed)
        lease, patience = _microseconds(self.lease.total_seconds()), _microseconds(self._patience)
        try:
            async with asyncio.timeout(_LONGEST_PATIENCE):
                now, self.has_peers = await leases.renew(self._link, prefix, patience, lease)
                if prefix == self._prefix:
                    if self._deadline:
                        self._deadline.cancel()
                    self._deadline = loop.call_at(began + self._patience, self._give_up)
                if not self.healthy or now - self._renewed_at > patience:
                    self._healthy_since = began
                self._renewed_at = now
                self._set_health(True)
                if closed:
                    await leases.close(self._link, closed, lease)
                    self._closed -= closed
                # An outage is not the runtimes' fault, so they get a whole lease after it.
                if began - self._healthy_since >= self.lease.total_seconds():
                    for key, stream_id in await leases.lapsed_runs(self._link, _RUNS_AT_ONCE):
                        if stream_id not in self._open:
                            self._lose_run(key, stream_id)
        except _FAILURES as error:
            self._set_health(False, str(error) or "it did not answer")

    async def resign(self) -> None:
        """Starts the leases of all this replica's streams running, as it shuts down."""
        with suppress(*_FAILURES):
            async with asyncio.timeout(1):
                lease = _microseconds(self.lease.total_seconds())
                await leases.close(self._link, {self._prefix, *self._closed}, lease)
        await self._link.close()

    def _give_up(self) -> None:
        """Other replicas now take these streams for gone, so make that true."""
        self._deadline = None
        self._prefix = _new_prefix()
        self._set_health(False, "a renewal came too late")
        self.fail_streams(_cannot_renew())

    def _set_health(self, healthy: bool, cause: str = "") -> None:
        if healthy != self.healthy:
            if not healthy:
                log.warning("the database is unreachable", cause=cause)
            elif self._renewed_before:
                log.info("the database is reachable again")
            self.healthy, self._renewed_before = healthy, True
            self.on_health(healthy)


def _new_prefix() -> str:
    return f"{secrets.token_hex(8)}/"


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _cannot_renew() -> Refusal:
    return unavailable("The server cannot renew its streams' leases in the database.")
