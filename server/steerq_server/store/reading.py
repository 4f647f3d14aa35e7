"""The read: all that a batch of commands needs, in one statement and so on one snapshot."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    BigInteger,
    LargeBinary,
    Select,
    Text,
    case,
    cast,
    func,
    literal_column,
    null,
    select,
    true,
    union_all,
)

from steerq.v1.message_pb2 import Message
from steerq_server.rules import limits
from steerq_server.rules.context import Key, Receipt, ReceiptKey
from steerq_server.rules.entry import Body, Entry
from steerq_server.rules.session import Session
from steerq_server.store.bodies import latest_whole, read_bodies
from steerq_server.store.database import Link
from steerq_server.store.records import decode_outcome, decode_session, heads_of
from steerq_server.store.records_pb2 import OutcomeRecord
from steerq_server.store.settings import STORED_SETTINGS
from steerq_server.store.sql import FENCE, NOW, Statement, keyed_rows, same
from steerq_server.store.tables import messages, pieces, receipts, sessions

# The kinds of row in the result.
_WORLD, _SESSION, _DEFERRED, _HEAD, _WHOLE_PIECE, _ADDITION, _RECEIPT = range(7)
# Small requests can name large sessions. Once a read has loaded this much, the rest must wait.
_LOAD_BYTES = 32 * limits.MIB
_ROW_BYTES = 1500

_cached = keyed_rows("cached", revision=BigInteger)
_asked = keyed_rows("asked", request_id=Text, actor=Text)


class Reading(NamedTuple):
    now: int
    settings: str | None
    receipts: dict[tuple[Key, ReceiptKey], Receipt]
    deferred: set[Key]  # Still out of date, for want of room.


class Rewound(Exception):
    """The database is behind a cached session, as after a restore."""


def _row(kind: Any, ordinal: Any, number: Any = None, text: Any = None, data: Any = None) -> Any:
    kind = literal_column(str(kind)) if isinstance(kind, int) else kind
    columns = zip(
        (ordinal, number, text, data), (BigInteger, BigInteger, Text, LargeBinary), strict=True
    )
    return select(kind, *(cast(null(), type_) if each is None else each for each, type_ in columns))


def _stale_sessions() -> CTE:
    """Those that are not at their cached revisions, and whether there is room to load them."""
    stored = (
        select(sessions).where(same(sessions, _cached.table)).limit(literal_column("1")).lateral()
    )
    revision = func.coalesce(stored.c.revision, literal_column("0"))
    moved = (
        select(
            _cached.c.ordinal,
            _cached.c.tenant,
            _cached.c.session_id,
            _cached.c.revision.label("since"),
            revision.label("revision"),
            stored.c.record,
        )
        .outerjoin_from(_cached.table, stored, true())
        .where(revision != _cached.c.revision)
        .offset(FENCE)
        .subquery()
    )
    weight = func.sum(messages.c.size + _ROW_BYTES).filter(messages.c.revision > moved.c.since)
    open_messages = (
        select(
            func.string_agg(messages.c.message_id, literal_column("' '")).label("open_ids"),
            func.coalesce(weight, 0).label("weight"),
        )
        .where(same(messages, moved), messages.c.closed_at.is_(None))
        .lateral()
    )
    ahead = func.sum(open_messages.c.weight).over(rows=(None, 0)) - open_messages.c.weight
    return (
        select(moved, open_messages.c.open_ids, (ahead < _LOAD_BYTES).label("fits"))
        .join_from(moved, open_messages, true())
        .cte("stale")
    )


def _stale_parts() -> list[Select[Any]]:
    """Whatever has changed in those sessions."""
    stale = _stale_sessions()
    changed = (
        select(messages)
        .where(same(messages, stale), messages.c.closed_at.is_(None), stale.c.fits)
        .where(messages.c.revision > stale.c.since)
        .offset(FENCE)
        .lateral()
    )
    fresh = (
        select(
            stale.c.ordinal,
            stale.c.since,
            changed.c.tenant,
            changed.c.session_id,
            changed.c.message_id,
            changed.c.head,
        )
        .join_from(stale, changed, true())
        .cte("fresh")
    )
    piece = (
        select(pieces)
        .where(
            same(pieces, fresh, "message_id"),
            pieces.c.version >= latest_whole(fresh),
            pieces.c.revision > fresh.c.since,
        )
        .offset(FENCE)
        .lateral()
    )
    piece_kind = case(
        (piece.c.whole, literal_column(str(_WHOLE_PIECE))), else_=literal_column(str(_ADDITION))
    )
    return [
        _row(_SESSION, stale.c.ordinal, stale.c.revision, stale.c.open_ids, stale.c.record).where(
            stale.c.fits
        ),
        _row(_DEFERRED, stale.c.ordinal).where(~stale.c.fits),
        _row(_HEAD, fresh.c.ordinal, data=fresh.c.head),
        _row(
            piece_kind, fresh.c.ordinal, piece.c.version, fresh.c.message_id, piece.c.body
        ).join_from(fresh, piece, true()),
    ]


def _receipt_part() -> Select[Any]:
    found = (
        select(receipts)
        .where(same(receipts, _asked.table, "request_id", "actor"))
        .limit(literal_column("1"))
        .lateral()
    )
    fingerprint = func.encode(found.c.fingerprint, literal_column("'hex'"))
    part: Select[Any] = _row(_RECEIPT, _asked.c.ordinal, text=fingerprint, data=found.c.outcome)
    return part.join_from(_asked.table, found, true())


@cache
def _statement(with_receipts: bool) -> Statement:
    parts = [_row(_WORLD, None, NOW, STORED_SETTINGS), *_stale_parts()]
    return Statement(union_all(*parts, _receipt_part()) if with_receipts else union_all(*parts))


_stored_revision = (
    select(sessions.c.revision).where(same(sessions, _cached.table)).scalar_subquery()
)
_any_stale = (
    select(_cached.c.ordinal).where(_stored_revision.is_distinct_from(_cached.c.revision)).exists()
)
_CONFIRM = Statement(select(NOW, STORED_SETTINGS, _any_stale))


async def read(
    link: Link,
    cached: Sequence[Session],
    asked: Sequence[tuple[Key, ReceiptKey]],
    expect_changes: bool,
) -> Reading:
    """Brings the sessions up to date in place, and finds the receipts that are asked for."""
    values = _cached.bind([(*session.key, session.revision) for session in cached])
    if not asked and not expect_changes:  # Such as an empty pull, for which a smaller plan will do.
        ((now, settings, any_stale),) = await link.fetch(_CONFIRM, values)
        if not any_stale:
            return Reading(now, settings, {}, set())
    if asked:
        values |= _asked.bind([key + receipt_key for key, receipt_key in asked])
    stale, found, deferred = [], [], set()
    heads: dict[int, list[bytes]] = defaultdict(list)
    chains: dict[tuple[int, str], list[tuple[int, bool, bytes]]] = defaultdict(list)
    for kind, ordinal, number, text, data in await link.fetch(_statement(bool(asked)), values):
        if kind == _WORLD:
            now, settings = number, text
        elif kind == _SESSION:
            stale.append((ordinal, number, text, data))
        elif kind == _DEFERRED:
            deferred.add(cached[ordinal - 1].key)
        elif kind == _HEAD:
            heads[ordinal].append(data)
        elif kind == _RECEIPT:
            found.append((asked[ordinal - 1], bytes.fromhex(text), data))
        else:
            chains[ordinal, text].append((number, kind == _WHOLE_PIECE, data))

    for ordinal, revision, open_ids, record in stale:
        session = cached[ordinal - 1]
        if revision < session.revision:
            raise Rewound
        fresh = [
            _entry(session, head, chains.get((ordinal, head.id), []))
            for head in map(Message.FromString, heads[ordinal])
        ]
        decode_session(session, revision, record).load(set((open_ids or "").split()), fresh)
    return Reading(now, settings, await _receipts(link, found) if found else {}, deferred)


def _entry(session: Session, head: Message, chain: list[tuple[int, bool, bytes]]) -> Entry:
    if not chain:
        return Entry(head.id, head, session.entries[head.id].body)
    chain.sort()
    encoded = [body for _, _, body in chain]
    starts_whole = chain[0][1]
    if not starts_whole:
        encoded.insert(0, session.entries[head.id].body.encoded)
    return Entry(head.id, head, Body.from_pieces(encoded))


async def _receipts(
    link: Link, found: list[tuple[tuple[Key, ReceiptKey], bytes, bytes]]
) -> dict[tuple[Key, ReceiptKey], Receipt]:
    records = [(asked, mark, OutcomeRecord.FromString(data)) for asked, mark, data in found]
    heads = [(asked[0], head) for asked, _, record in records for head in heads_of(record)]
    bodies = iter(await read_bodies(link, heads))
    return {
        asked: Receipt(asked[1], mark, decode_outcome(record, [next(bodies) for _ in record.heads]))
        for asked, mark, record in records
    }
