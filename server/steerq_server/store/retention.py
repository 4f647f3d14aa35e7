"""Deleting what is past retention, or belongs to a deleted session, a small batch at a time."""

from typing import Any

from sqlalchemy import (
    CTE,
    ColumnElement,
    Table,
    any_,
    case,
    delete,
    exists,
    func,
    literal_column,
    select,
    update,
)

from steerq_server.rules import limits
from steerq_server.rules.context import Key
from steerq_server.store.database import Source
from steerq_server.store.sql import NOW, Statement, given, number, same, the
from steerq_server.store.tables import (
    claims,
    events,
    messages,
    pieces,
    receipts,
    sessions,
    uploads,
)
from steerq_server.store.uploads import IS_CLAIMED

_ROWS_AT_ONCE = 1000
_UPLOADS_AT_ONCE = 5
_cutoff = NOW - number("retention")


def _place(table: Table) -> ColumnElement[Any]:
    return literal_column(f"{table.name}.ctid")


def _among(table: Table, places: Any) -> ColumnElement[bool]:
    return _place(table) == any_(func.array(places.scalar_subquery()))


def _due(table: Table, age: ColumnElement[int], cutoff: Any, keep: Any, count: int) -> CTE:
    """The oldest rows. `keep` is a later time from which to count a row's age, or null."""
    return (
        select(_place(table).label("place"), keep.label("keep"))
        .select_from(table)
        .where(age <= cutoff)
        .order_by(age)
        .limit(count)
        .with_for_update(of=table, skip_locked=True)
        .cte("due")
    )


def _sweep(
    table: Table,
    age: Any,
    keep: Any,
    *dependents: Table,
    cutoff: Any = _cutoff,
    count: int = _ROWS_AT_ONCE,
) -> Statement:
    due = _due(table, age, cutoff, keep, count)
    kept = (
        update(table)
        .where(_place(table) == due.c.place, due.c.keep.is_not(None))
        .values({age: due.c.keep})
    )
    gone = (
        delete(table)
        .where(_among(table, select(due.c.place).where(due.c.keep.is_(None))))
        .returning(*table.primary_key)
        .cte("gone")
    )
    statement = select(func.count() == count).select_from(due).add_cte(kept.cte("kept"), gone)
    for each in dependents:
        erased = delete(each).where(same(each, gone, "message_id"))
        statement = statement.add_cte(erased.cte(f"{each.name}_gone"))
    return Statement(statement)


def _while_retained(owner: Table, message_id: ColumnElement[str]) -> Any:
    """Keeps a row for as long as a message is there, and makes it due just after that one."""
    other = messages.alias("other")
    return (
        select(func.coalesce(other.c.closed_at, NOW) + 1)
        .where(same(other, owner), other.c.message_id == message_id)
        .correlate(owner)
        .scalar_subquery()
    )


# A merged message lasts as long as the entry that it went into, and so its receipts do too.
_SWEEPS = (
    _sweep(events, events.c.at, literal_column("NULL::bigint")),
    _sweep(
        messages,
        messages.c.closed_at,
        _while_retained(messages, messages.c.folded_into),
        pieces,
        claims,
    ),
    _sweep(
        receipts,
        receipts.c.at,
        _while_retained(receipts, receipts.c.message_id),
        cutoff=_cutoff - limits.HOUR,  # By then most messages are gone, which spares an update.
    ),
    _sweep(
        uploads,
        uploads.c.review_at,
        case((IS_CLAIMED, NOW + limits.HOUR)),
        cutoff=NOW,
        count=_UPLOADS_AT_ONCE,
    ),
)


async def sweep(source: Source, retention: int) -> bool:
    """One batch from each table. True if there may be more."""
    return any([(await source.fetch(each, {"retention": retention}))[0][0] for each in _SWEEPS])


def _erasure(table: Table) -> Statement:
    count = _UPLOADS_AT_ONCE if table is uploads else _ROWS_AT_ONCE
    # On the same snapshot as the rows, so nothing of a later session with this id is touched.
    is_deleted = exists().where(given(sessions), sessions.c.deleted)
    places = select(_place(table)).select_from(table).where(given(table), is_deleted).limit(count)
    erased = (
        delete(table)
        .where(_among(table, places.correlate(None)))
        .returning(table.c.tenant)
        .cte("erased")
    )
    return Statement(select(func.count()).select_from(erased))


_ERASURES = [_erasure(table) for table in (claims, uploads, pieces, messages, events, receipts)]


async def erase_session(source: Source, key: Key) -> None:
    for statement in _ERASURES:
        while (await source.fetch(statement, the(key)))[0][0]:
            pass
