"""Reads of what is retained: messages in any state, and events."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from sqlalchemy import ARRAY, BigInteger, SmallInteger, Text, any_, bindparam, func, select, true

from steerq.v1.message_pb2 import Message
from steerq.v1.session_pb2 import Event
from steerq_server.rules.context import Key
from steerq_server.rules.entry import OPEN, Entry
from steerq_server.rules.session import Session
from steerq_server.store.bodies import read_bodies
from steerq_server.store.database import Source
from steerq_server.store.records import decode_event, entry, session_header
from steerq_server.store.sql import FENCE, Statement, given, keyed_rows, number, same, string, the
from steerq_server.store.tables import events, messages, receipts, sessions

_named = keyed_rows("named", message_id=Text)
_MESSAGES = Statement(
    select(_named.c.ordinal, messages.c.revision, messages.c.head).join_from(
        _named.table, messages, same(messages, _named.table, "message_id")
    )
)


async def read_messages(
    source: Source, named: Sequence[tuple[Key, str]]
) -> list[tuple[Key, int, Entry]]:
    """Those that exist, each with the revision at which it last changed."""
    rows = await source.fetch(_MESSAGES, _named.bind([(*key, id_) for key, id_ in named]))
    heads = [(named[row["ordinal"] - 1][0], Message.FromString(row["head"])) for row in rows]
    bodies = await read_bodies(source, heads)
    return [
        (key, row["revision"], entry(head, body))
        for row, (key, head), body in zip(rows, heads, bodies, strict=True)
        if body
    ]


_REQUESTED = Statement(
    select(receipts.c.message_id)
    .where(given(receipts, "request_id"), receipts.c.message_id != "")
    .order_by(receipts.c.actor != string("actor"), receipts.c.at)
    .limit(1)
)


async def message_id_of_request(source: Source, key: Key, request_id: str, actor: str) -> str:
    rows = await source.fetch(_REQUESTED, the(key, request_id=request_id) | {"actor": actor})
    return str(rows[0][0]) if rows else ""


@cache
def _page_statement(by_run: bool, by_state: bool, open_only: bool, newest_first: bool) -> Statement:
    rows = select(messages).where(given(messages))
    if open_only:
        # Sorting the open ones costs less than walking the history in order.
        rows = rows.where(messages.c.closed_at.is_(None)).offset(FENCE)
    among = rows.subquery()
    id_, after = among.c.message_id, string("after")
    query = select(among.c.size, among.c.head).where(id_ < after if newest_first else id_ > after)
    if by_run:
        query = query.where(among.c.run_id == string("run_id"))
    if by_state:
        query = query.where(among.c.state == any_(bindparam("states", type_=ARRAY(SmallInteger))))
    return Statement(query.order_by(id_.desc() if newest_first else id_).limit(number("count")))


async def list_messages(
    source: Source,
    key: Key,
    *,
    after: str,
    count: int,
    max_bytes: int,
    run_id: str,
    states: Sequence[int],
    newest_first: bool,
) -> tuple[list[Entry], str]:
    """A page, and the id to continue after if there is more."""
    after = after or ("~" if newest_first else "")
    values = the(key) | {"after": after, "count": count + 1, "run_id": run_id, "states": states}
    open_only = bool(states) and all(state in OPEN for state in states)
    statement = _page_statement(bool(run_id), bool(states), open_only, newest_first)
    rows = await source.fetch(statement, values)
    heads: list[tuple[Key, Message]] = []
    for size, head in rows[:count]:
        max_bytes -= size + len(head)
        if heads and max_bytes < 0:
            break
        heads.append((key, Message.FromString(head)))
    bodies = await read_bodies(source, heads)
    page = [entry(head, body) for (_, head), body in zip(heads, bodies, strict=True) if body]
    return page, heads[-1][1].id if len(heads) < len(rows) else ""


class Revision(NamedTuple):
    event: Event
    entries: Sequence[Entry]


class Backlog(NamedTuple):
    header: Session  # As it is now.
    revisions: list[Revision] | None  # None if the next one is gone, or the cursor is ahead.


_EVENTS_AT_ONCE = 500
_cursors = keyed_rows("cursors", after=BigInteger)
_next = (
    select(events.c.revision, events.c.size, events.c.record)
    .where(same(events, _cursors.table), events.c.revision > _cursors.c.after)
    .order_by(events.c.revision)
    .limit(number("each"))
    .lateral()
)
_in_order = (_cursors.c.ordinal, _next.c.revision)
_sized = (
    select(
        _cursors.c.ordinal,
        _next,
        (func.sum(_next.c.size).over(order_by=_in_order) - _next.c.size).label("before"),
    )
    .outerjoin_from(_cursors.table, _next, true())
    .subquery()
)
_EVENTS = Statement(
    select(_sized.c.ordinal, _sized.c.revision, _sized.c.record)
    .where(func.coalesce(_sized.c.before, 0) < number("max_bytes"))
    .order_by(_sized.c.ordinal, _sized.c.revision)
)

_keys = keyed_rows("keys")
_HEADERS = Statement(
    select(sessions.c.revision, sessions.c.record)
    .outerjoin_from(_keys.table, sessions, same(sessions, _keys.table))
    .order_by(_keys.c.ordinal)
)


async def read_headers(source: Source, keys: Sequence[Key]) -> list[Session]:
    rows = await source.fetch(_HEADERS, _keys.bind(keys))
    return [session_header(key, *row) for key, row in zip(keys, rows, strict=True)]


async def read_backlogs(
    source: Source, cursors: Sequence[tuple[Key, int]], max_bytes: int
) -> list[Backlog]:
    """The next events after each cursor, as far as `max_bytes` goes for all of them together."""
    values = _cursors.bind([(*key, after) for key, after in cursors])
    each = max(_EVENTS_AT_ONCE // len(cursors), 20)
    rows = await source.fetch(_EVENTS, values | {"each": each, "max_bytes": max_bytes})
    # Read second, so that access is never decided on a session older than its events.
    headers = await read_headers(source, [key for key, _ in cursors])

    records = [(row[0] - 1, *decode_event(row[2])) for row in rows if row[2]]
    wanted = [(cursors[index][0], head) for index, _, heads in records for head in heads]
    bodies = iter(await read_bodies(source, wanted))
    found: list[list[Revision]] = [[] for _ in cursors]
    for index, event, heads in records:
        entries = [entry(head, body) for head in heads if (body := next(bodies))]
        follows = event.revision == cursors[index][1] + len(found[index]) + 1
        if follows and len(entries) == len(heads):
            found[index].append(Revision(event, entries))

    # A session with no row at all was crowded out, and has its turn next time.
    reached = {row[0] - 1 for row in rows}
    backlogs = []
    for index, (header, (_, after)) in enumerate(zip(headers, cursors, strict=True)):
        missing = not found[index] and index in reached and header.revision != after
        if missing and header.revision > after and not any(i == index for i, *_ in records):
            # The header may be newer than the events that were read.
            missing = not await source.fetch(_HAS_EVENT, the(header.key, revision=after + 1))
        backlogs.append(Backlog(header, None if missing else found[index]))
    return backlogs


_HAS_EVENT = Statement(select(events.c.revision).where(given(events, "revision")))
