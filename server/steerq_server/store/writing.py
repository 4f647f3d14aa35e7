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
    Text,
    func,
    literal_column,
    select,
    true,
    tuple_,
)
from sqlalchemy.dialects.postgresql import insert

from steerq.v1.session_pb2 import EVENT_KIND_SESSION_DELETED
from steerq_server.rules.clock import microseconds
from steerq_server.rules.context import Key
from steerq_server.rules.entry import OPEN
from steerq_server.rules.session import Session
from steerq_server.store import tables
from steerq_server.store.database import Conflict, Link
from steerq_server.store.records import encode_event, encode_outcome, encode_session
from steerq_server.store.settings import STORED_SETTINGS, read_settings
from steerq_server.store.sql import (
    NOW,
    Ids,
    Rows,
    Statement,
    keyed_rows,
    number,
    same,
    string,
    upsert,
)

# Columns that are the same throughout a write, and so are sent once.
_NOW = number("now")
_SHARED = {"at": _NOW, "commit_id": number("commit_id")}


def _rows_of(table: Table) -> Rows:
    """Rows with the table's other columns, in its order."""
    kinds: dict[str, Any] = {each.name: each.type for each in table.c if each.name not in _SHARED}
    for each in table.c:
        if isinstance(each.type, Text):
            kinds[each.name] = Text if each.nullable else Ids
    return Rows(f"new_{table.name}", **kinds)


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
_ROWS = {table: _rows_of(table) for table in _TABLES}
# The guard sees only a row that exists. This fails the statement if it inserted (xmax is 0) a
# session that was taken to exist, which a failover has lost. Looking first would lock a range.
_NOT_FORGOTTEN = literal_column("1 / (xmax != 0 OR previous_revision = 0)::int", BigInteger)


def _lock_number(tenant: ColumnElement[str], session_id: ColumnElement[str]) -> Any:
    return func.hashtextextended(session_id, func.hashtextextended(tenant, 0))


@cache
def _statement(children: tuple[Table, ...], try_locks: bool, assuming: bool) -> Statement:
    new = _ROWS[tables.sessions]
    proposed = select(*(new.c[name] for name in new.names))
    if assuming:
        proposed = proposed.where(
            STORED_SETTINGS.is_not_distinct_from(string("settings")),
            func.abs(NOW - _NOW) <= CLOCK_TOLERANCE,
        )
    if try_locks:
        # A session that another replica is writing is skipped, so it cannot abort this batch.
        lock = func.pg_try_advisory_xact_lock(_lock_number(new.c.tenant, new.c.session_id))
        proposed = select(proposed.where(lock).cte("unlocked").prefix_with("MATERIALIZED"))
    head = insert(tables.sessions).from_select(new.names, proposed)
    guard = tables.sessions.c.revision == head.excluded.previous_revision
    written = upsert(head, where=guard).returning(*tables.sessions.primary_key, _NOT_FORGOTTEN)
    won = written.cte("won")

    statement = winners = select(won.c.tenant, won.c.session_id)
    for table in children:
        rows = _ROWS[table]
        # IS TRUE makes this a hash lookup; as a join it would be planned as a nested loop.
        has_won = tuple_(rows.c.tenant, rows.c.session_id).in_(winners).self_group().is_(true())
        names = table.c.keys()
        chosen = select(*(_SHARED[name] if name in _SHARED else rows.c[name] for name in names))
        child = insert(table).from_select(names, chosen.where(has_won))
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
        self._rows: dict[Table, list[tuple[object, ...]]] = {table: [] for table in _TABLES}
        for session in sessions:
            self._add(session, now)

    async def send(self, link: Link, *, try_locks: bool) -> set[Key]:
        """Returns the sessions that it wrote. The others were locked, or have moved on."""
        return await self._send(link, try_locks, self._assumed)

    async def _send(self, link: Link, try_locks: bool, assumed: Assumed | None) -> set[Key]:
        values: dict[str, object] = {"now": self._now, "commit_id": self._commit_id}
        if assumed:
            values["settings"] = assumed.settings
        used = tuple(table for table, rows in self._rows.items() if rows)
        for table in used:
            values |= _ROWS[table].bind(self._rows[table])
        statement = _statement(used[1:], try_locks, assumed is not None)
        return {(row[0], row[1]) for row in await link.fetch(statement, values)}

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

    def _add(self, session: Session, now: int) -> None:
        # Each tuple has its table's columns, in order.
        _, messages, events, pieces, receipts, claims = self._rows.values()
        tenant, session_id = session.key
        revision = session.revision
        self._rows[tables.sessions].append(_session_row(session))

        latest = {}
        for change in session.changes:
            size = 0
            for entry in change.entries:
                latest[entry.id] = entry
                size += entry.body.length
            record = encode_event(change)
            events.append((tenant, session_id, change.event.revision, size + len(record), record))
            for entry, addition in change.pieces:
                version, whole = entry.head.version, addition is None
                piece = entry.body.encoded if whole else addition
                pieces.append((tenant, session_id, entry.id, version, revision, whole, piece))
                if entry.body.upload_ids:
                    claims.extend(
                        (tenant, session_id, entry.id, upload_id, version)
                        for upload_id in set(entry.body.upload_ids)
                    )
            if change.receipt:
                (request_id, actor), fingerprint, outcome = change.receipt
                message_id = outcome.entries[0].id if outcome.entries else ""
                encoded = encode_outcome(outcome)
                receipts.append(
                    (tenant, session_id, request_id, actor, message_id, fingerprint, encoded)
                )

        for message_id, head, body in latest.values():
            state = head.state
            messages.append(
                (
                    tenant,
                    session_id,
                    message_id,
                    revision,
                    state,
                    head.held,
                    body.length,
                    microseconds(head.queued_at),
                    head.run_id,
                    head.folded_into,
                    head.SerializeToString(),
                    None if state in OPEN else now,
                )
            )


def _session_row(session: Session) -> tuple[object, ...]:
    config = session.config
    ready_pool = (config.pool if session.ready_since else "") or None
    return (
        *session.key,
        session.revision,
        session.revision - len(session.changes),
        encode_session(session),
        bool(session.entries or session.run),
        # An id whose tombstone has lapsed stays unlisted until it is used again.
        bool(session.deleted_at) or session.changes[-1].event.kind == EVENT_KIND_SESSION_DELETED,
        json.dumps([config.owner, *config.members]) if config.owner else None,
        ready_pool,
        session.ready_since if ready_pool else None,
        session.due_at or None,
        session.hold.stream or None,
    )
