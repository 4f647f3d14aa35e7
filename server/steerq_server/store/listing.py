"""Finding sessions: for people to browse, and for the engine to act on."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from sqlalchemy import BigInteger, FromClause, Select, func, select, text, true, union

from steerq.v1.queue_pb2 import SessionSummary
from steerq_server.rules.clock import timestamp
from steerq_server.rules.context import Key
from steerq_server.rules.entry import PARKED, QUEUED, STEERING
from steerq_server.store.database import Source
from steerq_server.store.records import session_header
from steerq_server.store.sql import FENCE, NOW, Statement, keyed_rows, number, same, string
from steerq_server.store.tables import IS_SHARED, messages, sessions

_is_open = messages.c.closed_at.is_(None)
_is_waiting = (messages.c.state == QUEUED) | (messages.c.state == STEERING)


def _page_of(source: FromClause, active_only: bool) -> Select[Any]:
    id_ = source.c.session_id
    query = select(source.c.tenant, id_, source.c.revision, source.c.record).where(
        source.c.tenant == string("tenant"),
        id_ > string("after"),
        id_ >= string("prefix"),
        id_ <= string("prefix") + "\U0010ffff",
        ~source.c.deleted,
    )
    if active_only:
        query = query.where(source.c.active)
    return query.order_by(id_).limit(number("count"))


def _users_page(active_only: bool) -> Select[Any]:
    """From two indexes. With one condition, Postgres would walk all of the tenant's sessions."""
    own = select(sessions).where(sessions.c.users.has_key(string("user"))).offset(FENCE).subquery()
    shared = _page_of(sessions, active_only).where(text(IS_SHARED))
    both = union(_page_of(own, active_only), shared).subquery()
    return select(both).order_by(both.c.session_id).limit(number("count"))


@cache
def _summaries(for_user: bool, active_only: bool) -> Statement:
    page = (_users_page(active_only) if for_user else _page_of(sessions, active_only)).subquery()
    counts = (
        select(
            func.count().filter(messages.c.state == QUEUED).label("queued"),
            func.count().filter(messages.c.state == QUEUED, messages.c.held).label("held"),
            func.count().filter(messages.c.state == STEERING).label("steering"),
            func.count().filter(messages.c.state == PARKED).label("parked"),
            func.min(messages.c.queued_at).filter(_is_waiting).label("waiting_since"),
        )
        .where(same(messages, page), _is_open)
        .lateral()
    )
    return Statement(
        select(page, counts).join_from(page, counts, true()).order_by(page.c.session_id)
    )


async def list_sessions(
    source: Source,
    tenant: str,
    *,
    user: str | None,
    active_only: bool,
    prefix: str,
    after: str,
    count: int,
    capacity: int,
) -> list[SessionSummary]:
    values = {
        "tenant": tenant,
        "user": user,
        "prefix": prefix,
        "after": after,
        "count": count,
    }
    summaries = []
    for row in await source.fetch(_summaries(user is not None, active_only), values):
        session = session_header((tenant, row["session_id"]), row["revision"], row["record"])
        summaries.append(
            SessionSummary(
                session=session.describe(capacity),
                queued=row["queued"],
                held=row["held"],
                steering=row["steering"],
                parked=row["parked"],
                waiting_since=row["waiting_since"] and timestamp(row["waiting_since"]),
                ready_since=timestamp(session.ready_since) if session.ready_since else None,
                updated_at=timestamp(session.updated_at),
            )
        )
    return summaries


_READY = Statement(
    select(sessions.c.session_id)
    .where(sessions.c.tenant == string("tenant"), sessions.c.ready_pool == string("pool"))
    .order_by(sessions.c.ready_since)
    .limit(number("count"))
)


async def ready_sessions(source: Source, tenant: str, pool: str, count: int) -> list[Key]:
    """Longest-waiting first."""
    rows = await source.fetch(_READY, {"tenant": tenant, "pool": pool, "count": count})
    return [(tenant, row[0]) for row in rows]


_due = (
    select(sessions.c.tenant, sessions.c.session_id)
    .where(sessions.c.due_at <= NOW)
    .order_by(sessions.c.due_at)
    .limit(number("count"))
)
_DUE = {
    False: Statement(_due.where(~sessions.c.deleted)),
    True: Statement(_due.where(sessions.c.deleted)),
}


async def due_sessions(source: Source, count: int, *, deleted: bool = False) -> list[Key]:
    return [(row[0], row[1]) for row in await source.fetch(_DUE[deleted], {"count": count})]


_known = keyed_rows("known", revision=BigInteger)
_stored_revision = select(sessions.c.revision).where(same(sessions, _known.table)).scalar_subquery()
_MOVED = Statement(
    select(_known.c.tenant, _known.c.session_id).where(_stored_revision != _known.c.revision)
)


async def moved_sessions(source: Source, revisions: Mapping[Key, int]) -> list[Key]:
    """Those that are no longer at these revisions."""
    known = _known.bind([(*key, revision) for key, revision in revisions.items()])
    return [(row[0], row[1]) for row in await source.fetch(_MOVED, known)]


_LONGEST_WAIT = Statement(
    select(NOW - func.min(messages.c.queued_at)).where(_is_open, _is_waiting, ~messages.c.held)
)


async def longest_wait(source: Source) -> int:
    """The age of the oldest waiting message that is not held; 0 if there is none."""
    return int((await source.fetch(_LONGEST_WAIT))[0][0] or 0)
