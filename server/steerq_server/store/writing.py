"""The write: a batch's changes, in one SERIALIZABLE statement.

Each session is guarded by the revision that was read, and its other rows are written only if its
own was. The statement scans no range and deletes nothing, so it takes no predicate locks by which
unrelated sessions could abort each other.
"""

import json
from collections.abc import Sequence
from functools import cache
from secrets import randbits
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Table,
    func,
    literal_column,
    null,
    select,
    tuple_,
    union_all,
)
from sqlalchemy.dialects.postgresql import insert

from steerq.v1.session_pb2 import EVENT_KIND_SESSION_DELETED
from steerq_server.rules.clock import microseconds
from steerq_server.rules.context import Key
from steerq_server.rules.entry import OPEN
from steerq_server.rules.session import Session
from steerq_server.store import tables
from steerq_server.store.bulk import NULL, Bulk
from steerq_server.store.database import Conflict, Link
from steerq_server.store.records import encode_event, encode_outcome, encode_session
from steerq_server.store.settings import STORED_SETTINGS, read_settings
from steerq_server.store.sql import NOW, Statement, keyed_rows, number, same, string, upsert

# Columns that are the same throughout a write, and so are sent once.
_NOW = number("now")
_SHARED = {"at": _NOW, "commit_id": number("commit_id")}
_TABLES = (
    tables.sessions,
    tables.messages,
    tables.events,
    tables.pieces,
    tables.receipts,
    tables.claims,
)
# How far from the database's time a write that was decided without a read may be.
CLOCK_TOLERANCE = 100_000
_BULK = {table: Bulk(table, _SHARED) for table in _TABLES}
# The guard sees only a row that exists. This fails the statement if it inserted (xmax is 0) a
# session that was taken to exist, which a failover has lost. Looking first would lock a range.
_NOT_FORGOTTEN = literal_column("1 / (xmax != 0 OR previous_revision = 0)::int", BigInteger)


def _lock_number(tenant: ColumnElement[str], session_id: ColumnElement[str]) -> Any:
    return func.hashtextextended(session_id, func.hashtextextended(tenant, 0))


@cache
def _statement(
    children: tuple[Table, ...], *, try_locks: bool, assuming: bool, lone: bool
) -> Statement:
    new = _BULK[tables.sessions].table
    proposed = select(new)
    if assuming:
        proposed = proposed.where(
            STORED_SETTINGS.is_not_distinct_from(string("settings")),
            func.abs(NOW - _NOW) <= CLOCK_TOLERANCE,
        )
    if try_locks:
        # A session that another replica is writing is skipped, so it cannot abort this batch.
        lock = func.pg_try_advisory_xact_lock(_lock_number(new.c.tenant, new.c.session_id))
        proposed = proposed.where(lock)
    head = insert(tables.sessions).from_select(new.c.keys(), proposed)
    guard = tables.sessions.c.revision == head.excluded.previous_revision
    written = upsert(head, where=guard).returning(*tables.sessions.primary_key, _NOT_FORGOTTEN)
    won = written.cte("won")

    winners = select(won.c.tenant, won.c.session_id)
    # Nearly always every session wins, which spares looking each up and listing them.
    all_won = select(func.count()).select_from(won).scalar_subquery() == number("count")
    some_or_all = union_all(winners.where(~all_won), select(null(), null()).where(all_won))
    statement = winners if lone else some_or_all
    for table in children:
        rows = _BULK[table].table
        is_winner = tuple_(rows.c.tenant, rows.c.session_id).in_(winners)
        has_won = winners.exists() if lone else all_won | is_winner  # Less for Postgres to set up.
        child = insert(table).from_select(rows.c.keys(), select(rows).where(has_won))
        child = upsert(child) if table is tables.messages else child
        statement = statement.add_cte(child.cte(f"{table.name}_written"))
    return Statement(statement)


_LOCK = Statement(select(func.pg_advisory_xact_lock(_lock_number(string("tenant"), string("id")))))

_tried = keyed_rows("tried", revision=BigInteger, commit_id=BigInteger)
_COMMITTED = Statement(
    select(_tried.c.tenant, _tried.c.session_id).join_from(
        _tried.table, tables.events, same(tables.events, _tried.table, "revision", "commit_id")
    )
)


async def lock_session(link: Link, key: Key) -> None:
    """Waits its turn, and then keeps other writers off the session until the transaction ends."""
    await link.fetch(_LOCK, {"tenant": key[0], "id": key[1]})


class Assumed(NamedTuple):
    """What was taken for granted in deciding without a read. The write does nothing if it is false.

    So is the write's time, and that its request ids are new, which the receipts' key enforces.
    """

    settings: str | None


class Write:
    """The uncommitted changes of some sessions. Sending it twice applies it at most once."""

    def __init__(
        self, sessions: Sequence[Session], now: int, assumed: Assumed | None = None
    ) -> None:
        self._sessions = sessions
        self._now = now
        self._assumed = assumed
        self._commit_id = randbits(63)
        self._rows = dict(zip(_TABLES, _rows(sessions, now), strict=True))

    async def send(self, link: Link, *, try_locks: bool) -> set[Key]:
        """Returns the sessions that it wrote. The others were locked, or have moved on."""
        return await self._send(link, try_locks, self._assumed)

    async def _send(self, link: Link, try_locks: bool, assumed: Assumed | None) -> set[Key]:
        values: dict[str, object] = {
            "now": self._now,
            "commit_id": self._commit_id,
            "count": len(self._sessions),
            "settings": assumed and assumed.settings,
        }
        used = tuple(table for table, rows in self._rows.items() if rows)
        for table in used:
            values |= _BULK[table].bind(self._rows[table])
        statement = _statement(
            used[1:], try_locks=try_locks, assuming=bool(assumed), lone=len(self._sessions) == 1
        )
        won = await link.fetch(statement, values)
        if won and won[0][0] is None:  # A row of nulls stands for them all.
            return {session.key for session in self._sessions}
        return {(row[0], row[1]) for row in won}

    async def settle(self, link: Link) -> set[Key]:
        """What became of a write whose connection broke.

        It may be yet to arrive, so it is sent again. Every session is then past the revision
        that guards it, and the stored events say whose write that was.
        """
        if self._assumed and self._assumed.settings != await read_settings(link):
            raise Conflict("the settings have changed, so the write cannot be sent again")
        await self._send(link, False, None)
        tried = [(*each.key, each.revision, self._commit_id) for each in self._sessions]
        return {(row[0], row[1]) for row in await link.fetch(_COMMITTED, _tried.bind(tried))}


def _rows(written: Sequence[Session], now: int) -> list[list[tuple[object, ...]]]:
    """For each of `_TABLES`. A tuple has its table's columns, in order."""
    rows: list[list[tuple[object, ...]]] = [[] for _ in _TABLES]
    sessions, messages, events, pieces, receipts, claims = rows
    for session in written:
        tenant, session_id = session.key
        revision = session.revision
        sessions.append(_session_row(session))

        latest = {}
        for change in session.changes:
            heads, size = [], 0
            for entry in change.entries:
                message_id, head, body = entry
                encoded, length, state = head.SerializeToString(), body.length, head.state
                heads.append(encoded)
                size += length
                latest[message_id] = (
                    tenant,
                    session_id,
                    message_id,
                    revision,
                    state,
                    head.held,
                    length,
                    microseconds(head.queued_at),
                    head.run_id,
                    head.folded_into,
                    encoded,
                    NULL if state in OPEN else now,
                )
            record = encode_event(change.event, heads)
            events.append((tenant, session_id, change.event.revision, size + len(record), record))
            for (message_id, head, body), addition in change.pieces:
                version, whole = head.version, addition is None
                piece = body.encoded if whole else addition
                pieces.append((tenant, session_id, message_id, version, revision, whole, piece))
                if body.upload_ids:
                    claims.extend(
                        (tenant, session_id, message_id, upload_id, version)
                        for upload_id in set(body.upload_ids)
                    )
            if change.receipt:
                (request_id, actor), fingerprint, outcome = change.receipt
                message_id = outcome.entries[0].id if outcome.entries else ""
                encoded = encode_outcome(outcome)
                receipts.append(
                    (tenant, session_id, request_id, actor, message_id, fingerprint, encoded)
                )
        messages += latest.values()
    return rows


def _session_row(session: Session) -> tuple[object, ...]:
    config = session.config
    ready_pool = config.pool if session.ready_since else NULL
    tenant, session_id = session.key
    return (
        tenant,
        session_id,
        session.revision,
        session.revision - len(session.changes),
        encode_session(session),
        bool(session.entries or session.run),
        # An id whose tombstone has lapsed stays unlisted until it is used again.
        session.deleted_at > 0 or session.changes[-1].event.kind == EVENT_KIND_SESSION_DELETED,
        json.dumps([config.owner, *config.members]) if config.owner else NULL,
        ready_pool,
        session.ready_since if ready_pool else NULL,
        session.due_at or NULL,
        session.hold.stream,
    )
