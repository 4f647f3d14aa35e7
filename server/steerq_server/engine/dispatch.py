"""Gives ready sessions to the slots that workers have offered, longest-waiting first.

Readiness is stored, so a worker on any replica finds it. A pool asks the database only when it may
be missing something. While it is drained, a session that becomes ready goes straight out.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from typing import Protocol

from steerq.v1.session_pb2 import Capabilities
from steerq_server.engine.backlog import Job, Result
from steerq_server.engine.committer import Committer
from steerq_server.rules.context import Key
from steerq_server.rules.errors import Refusal
from steerq_server.rules.runs import Dispatch
from steerq_server.rules.session import Hold
from steerq_server.store.database import Database, DatabaseLost
from steerq_server.store.listing import ready_sessions

_TURNS_AT_ONCE = 500


class Worker(Protocol):
    def dispatched(self, command: Dispatch, result: Result) -> None: ...


@dataclass(slots=True, eq=False)
class Offer:
    """One stream's free slots in one pool."""

    worker: Worker
    tenant: str
    pool: str
    hold: Hold
    capabilities: Capabilities
    slots: int = 0
    in_flight: int = 0
    withdrawn: Callable[[], None] | None = None  # To call once nothing is in flight.


@dataclass(slots=True)
class _Pool:
    offers: deque[Offer] = field(default_factory=deque)  # Those with a free slot, in turn.
    in_flight: set[Key] = field(default_factory=set)
    drained: bool = False
    searching: bool = False
    members: int = 0


class Dispatcher:
    def __init__(self, database: Database, committer: Committer) -> None:
        self._database = database
        self._committer = committer
        self._pools: dict[tuple[str, str], _Pool] = {}
        self._searches: set[asyncio.Task[None]] = set()

    def join(self, offer: Offer) -> None:
        self._pools.setdefault((offer.tenant, offer.pool), _Pool()).members += 1

    def add_slots(self, offer: Offer, count: int) -> None:
        pool = self._pools[offer.tenant, offer.pool]
        if not offer.slots:
            pool.offers.append(offer)
        offer.slots += count
        self._search_if_needed(offer.tenant, offer.pool, pool)

    def withdraw(self, offer: Offer, then: Callable[[], None] = lambda: None) -> None:
        """Calls `then` when the last turn for this offer has been given to its worker."""
        pool = self._pools[offer.tenant, offer.pool]
        if offer.slots:
            pool.offers.remove(offer)
        pool.members -= 1
        if not pool.members:
            del self._pools[offer.tenant, offer.pool]
        offer.slots, offer.withdrawn = 0, then
        if not offer.in_flight:
            then()

    def is_ready(self, key: Key, name: str) -> None:
        """A session of this pool has been seen to be ready."""
        pool = self._pools.get((key[0], name))
        if not pool:
            return
        if job := self.turn_for(key, name):
            self._committer.submit(job.command, job.done)
        else:
            pool.drained = False
            self._search_if_needed(key[0], name, pool)

    def turn_for(self, key: Key, name: str) -> Job | None:
        """Takes a slot for a ready session, if one is free and no other session is waiting."""
        pool = self._pools.get((key[0], name))
        if pool and pool.drained and pool.offers and not (pool.searching or key in pool.in_flight):
            return self._take_slot(pool, key)
        return None

    def poll(self) -> None:
        for (tenant, name), pool in self._pools.items():
            pool.drained = False
            self._search_if_needed(tenant, name, pool)

    def _search_if_needed(self, tenant: str, name: str, pool: _Pool) -> None:
        if pool.offers and not pool.drained and not pool.searching:
            pool.searching = True
            task = asyncio.create_task(self._search(tenant, name, pool))
            self._searches.add(task)
            task.add_done_callback(self._searches.discard)

    async def _search(self, tenant: str, name: str, pool: _Pool) -> None:
        try:
            with suppress(DatabaseLost):  # The next poll tries again.
                while pool.offers and not pool.drained:
                    pool.drained = True
                    # The database may yet list those that are being dispatched now.
                    taken = set(pool.in_flight)
                    free = min(sum(offer.slots for offer in pool.offers), _TURNS_AT_ONCE)
                    count = free + len(taken) + 1
                    ready = await ready_sessions(self._database, tenant, name, count)
                    if len(ready) == count:
                        pool.drained = False
                    for key in ready:
                        if not pool.offers:
                            pool.drained = False
                        elif key not in taken:
                            job = self._take_slot(pool, key)
                            self._committer.submit(job.command, job.done)
        finally:
            pool.searching = False

    def _take_slot(self, pool: _Pool, key: Key) -> Job:
        offer = pool.offers.popleft()
        offer.slots -= 1
        offer.in_flight += 1
        if offer.slots:
            pool.offers.append(offer)
        pool.in_flight.add(key)
        command = Dispatch(key, offer.pool, f"run_{token_hex(16)}", offer.hold, offer.capabilities)
        return Job(command, partial(self._dispatched, pool, offer, command))

    def _dispatched(self, pool: _Pool, offer: Offer, command: Dispatch, result: Result) -> None:
        pool.in_flight.discard(command.key)
        offer.in_flight -= 1
        offer.worker.dispatched(command, result)
        if offer.withdrawn:
            if not offer.in_flight:
                offer.withdrawn()
        elif isinstance(result, Refusal):
            # After a fault, wait for the poll: asking again at once would find the same session.
            pool.drained = pool.drained or result.reason != "NOTHING_TO_RUN"
            self.add_slots(offer, 1)
