"""Watches: every revision of each session, once and in order.

A watcher that keeps up is handed this replica's changes as they commit. Its buffer is small: one
that falls behind, or misses another replica's changes, catches up from the database.
"""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from steerq.v1.queue_pb2 import Snapshot
from steerq.v1.session_pb2 import Event
from steerq_server.engine.backlog import Result
from steerq_server.engine.committer import Committer
from steerq_server.engine.followers import Followers
from steerq_server.rules import limits
from steerq_server.rules.access import Action, visible
from steerq_server.rules.callers import Caller
from steerq_server.rules.command import session_deleted
from steerq_server.rules.context import Key
from steerq_server.rules.entry import Entry
from steerq_server.rules.errors import Refusal
from steerq_server.rules.lifecycle import Read, Refresh
from steerq_server.rules.session import Change, Session
from steerq_server.store import history
from steerq_server.store.database import Database

_BUFFER_BYTES = 512 * limits.KIB
_EVENT_BYTES = 1000  # An event's or a head's share of memory, beyond the payloads.
_CATCH_UP_BYTES = 2 * limits.MIB
_CURSORS_AT_ONCE = 500
_SNAPSHOTS_AT_ONCE = 25

_Cursor = tuple[Key, int]


class News(NamedTuple):
    session_id: str
    what: Snapshot | Event | Refusal
    entries: Sequence[Entry] = ()


class EventReader:
    """Reads events for all of a replica's watchers together, and each cursor only once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._wanted: dict[_Cursor, asyncio.Future[history.Backlog | Exception]] = {}
        self._has_work = asyncio.Event()

    async def read(self, cursors: Sequence[_Cursor]) -> list[history.Backlog]:
        loop = asyncio.get_running_loop()
        futures = [self._wanted.setdefault(each, loop.create_future()) for each in cursors]
        self._has_work.set()
        await asyncio.wait(futures)  # Cancelling this leaves the shared futures alone.
        backlogs = []
        for future in futures:
            if isinstance(result := future.result(), Exception):
                raise result
            backlogs.append(result)
        return backlogs

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while cursors := list(islice(self._wanted, _CURSORS_AT_ONCE)):
                futures = [self._wanted.pop(each) for each in cursors]
                results: list[history.Backlog | Exception] = []
                try:
                    results += await history.read_backlogs(self._database, cursors, _CATCH_UP_BYTES)
                except Exception as error:
                    results += [error] * len(cursors)
                for future, result in zip(futures, results, strict=True):
                    future.set_result(result)


class Watcher:
    def __init__(
        self,
        caller: Caller,
        cursors: Mapping[Key, int | None],
        committer: Committer,
        followers: Followers,
        events: EventReader,
    ) -> None:
        self._caller = caller
        self._committer = committer
        self._followers = followers
        self._events = events
        # The last revision in the outbox or sent. None while a snapshot is on its way.
        self._cursors = dict(cursors)
        self._behind: dict[Key, None] = {}  # In order, so that each has its turn.
        self._snapshots_owed: dict[Key, bool] = {}  # With whether each is a reset.
        self._snapshots_asked = 0
        self._outbox: list[News] = []
        self._outbox_bytes = 0
        self._failure: Refusal | None = None
        self._has_work = asyncio.Event()

    async def start(self) -> list[News]:
        """The first news, which may be none."""
        commands = []
        for key, cursor in self._cursors.items():
            self._followers.add(key, self)
            if cursor is None:
                self._owe_snapshot(key, reset=False)
            else:
                commands.append(Refresh(key))
        for result in await self._committer.execute_all(commands):
            if isinstance(result, Refusal):
                raise result
        return await self.next() if len(commands) < len(self._cursors) else self._take_outbox()

    async def next(self) -> list[News]:
        while True:
            self._has_work.clear()
            # Even with news in hand, or one busy session would starve the others.
            self._ask_for_snapshots()
            await self._catch_up()
            if self._outbox:
                return self._take_outbox()
            if self._failure:
                raise self._failure
            await self._has_work.wait()

    def fail(self, refusal: Refusal) -> None:
        self._failure = self._failure or refusal
        self.close()
        self._has_work.set()

    def close(self) -> None:
        while self._cursors:
            self._followers.discard(self._cursors.popitem()[0], self)

    def observe(self, session: Session, changes: Sequence[Change]) -> None:
        self._advance(session, changes, _BUFFER_BYTES)

    def _advance(
        self, session: Session, revisions: Sequence[Change | history.Revision], room: float
    ) -> None:
        key = session.key
        if key not in self._cursors:
            return
        try:
            if session.deleted_at:
                raise session_deleted()
            is_visible = visible(self._caller, Action.READ, session)
        except Refusal as refusal:
            self._end(key, refusal)
            return
        cursor = self._cursors[key]
        if cursor is None:
            return
        if not is_visible:  # It must read as empty, which is revision 0.
            if cursor:
                self._owe_snapshot(key, reset=True)
            return
        for each in revisions:
            if each.event.revision == cursor + 1 and self._outbox_bytes < room:
                cursor = self._cursors[key] = cursor + 1
                self._add(News(key[1], each.event, each.entries))
        # A cursor that seems ahead may only be newer than this news. The database will say.
        if cursor != session.revision:
            self._behind[key] = None
            self._has_work.set()

    async def _catch_up(self) -> None:
        behind, self._behind = self._behind, {}
        cursors = [(key, at) for key in behind if (at := self._cursors.get(key)) is not None]
        if not cursors:
            return
        for (key, at), backlog in zip(cursors, await self._events.read(cursors), strict=True):
            header, revisions = backlog
            if revisions is not None:
                self._advance(header, revisions, float("inf"))
            elif self._cursors.get(key) == at:
                self._owe_snapshot(key, reset=True)

    def _owe_snapshot(self, key: Key, *, reset: bool) -> None:
        self._cursors[key] = None
        self._snapshots_owed[key] = reset
        self._has_work.set()

    def _ask_for_snapshots(self) -> None:
        """A few at a time, so that a watcher that does not read holds only a few."""
        if self._snapshots_asked or self._failure:
            return
        for key in list(islice(self._snapshots_owed, _SNAPSHOTS_AT_ONCE)):
            self._snapshots_asked += 1
            taken = partial(self._snapshot_taken, key, self._snapshots_owed.pop(key))
            self._committer.submit(Read(key, self._caller), taken)

    def _snapshot_taken(self, key: Key, reset: bool, result: Result) -> None:
        self._snapshots_asked -= 1
        self._has_work.set()
        if key not in self._cursors:
            return
        if not isinstance(result, Refusal):
            assert result.session
            self._cursors[key] = result.session.revision
            self._add(News(key[1], Snapshot(session=result.session, reset=reset), result.entries))
        elif result.reason == "PERMISSION_DENIED":
            self._end(key, result)
        else:
            self.fail(result)

    def _end(self, key: Key, refusal: Refusal) -> None:
        del self._cursors[key]
        self._followers.discard(key, self)
        self._outbox = [news for news in self._outbox if news.session_id != key[1]]
        self._add(News(key[1], refusal))
        if not self._cursors:
            self._failure = refusal

    def _add(self, news: News) -> None:
        self._outbox.append(news)
        self._outbox_bytes += _EVENT_BYTES + sum(
            _EVENT_BYTES + entry.body.length for entry in news.entries
        )
        self._has_work.set()

    def _take_outbox(self) -> list[News]:
        outbox, self._outbox, self._outbox_bytes = self._outbox, [], 0
        return outbox
