"""Which runtimes' streams are still there.

A stream's id begins with its replica's prefix. The replica renews one row for all of its open
streams, and adds a row for each one that closes, so an idle replica costs the same at any size.
"""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import (
    CTE,
    ColumnElement,
    FromClause,
    Text,
    case,
    delete,
    exists,
    func,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import insert

from steerq_server.rules import limits
from steerq_server.rules.context import Key
from steerq_server.store.database import Source
from steerq_server.store.sql import NOW, Rows, Statement, number, string, upsert
from steerq_server.store.tables import leases, sessions


class Renewal(NamedTuple):
    now: int
    has_peers: bool


_renew = insert(leases).values(
    prefix=string("prefix"),
    alive_until=NOW + number("patience"),
    lapses_at=NOW + number("patience") + number("lease"),
)
_others = leases.alias("others")
_has_peers = exists().where(_others.c.prefix != string("prefix"), _others.c.alive_until > NOW)
_RENEW = Statement(upsert(_renew).returning(NOW, _has_peers))


async def renew(source: Source, prefix: str, patience: int, lease: int) -> Renewal:
    values = {"prefix": prefix, "patience": patience, "lease": lease}
    return Renewal(*(await source.fetch(_RENEW, values))[0])


_streams = Rows("streams", id=Text)
_close = insert(leases).from_select(
    ["prefix", "alive_until", "lapses_at"], select(_streams.c.id, NOW, NOW + number("lease"))
)
_CLOSE = Statement(upsert(_close))


async def close(source: Source, prefixes: Collection[str], lease: int) -> None:
    """From now on these streams are gone, and their runs have one lease left."""
    await source.fetch(_CLOSE, _streams.bind([(each,) for each in prefixes]) | {"lease": lease})


def _replica_prefix(stream: ColumnElement[str]) -> ColumnElement[str]:
    return func.split_part(stream, "/", 1, type_=Text) + "/"


_alive_until = select(func.min(leases.c.alive_until)).where(
    leases.c.prefix.in_([_streams.c.id, _replica_prefix(_streams.c.id)])
)
_GONE = Statement(select(_streams.c.id).where(_alive_until.scalar_subquery() <= NOW))


async def gone_streams(source: Source, streams: Collection[str]) -> set[str]:
    return {
        row[0] for row in await source.fetch(_GONE, _streams.bind([(each,) for each in streams]))
    }


def _covered_by(lease: FromClause) -> ColumnElement[bool]:
    return (sessions.c.stream >= lease.c.prefix) & (sessions.c.stream < lease.c.prefix + "~")


def _leases_that_may_cover_runs() -> CTE:
    """Walks the leases in order, skipping from each to the next stream that holds a run.

    Most closed streams hold none, and most streams that hold one have no row, so this takes far
    fewer steps than a walk of either.
    """
    in_order = select(leases.c.prefix, leases.c.lapses_at).order_by(leases.c.prefix).limit(1)
    walk = select(in_order.subquery()).cte("walk", recursive=True)
    holder = (
        select(sessions.c.stream)
        .where(sessions.c.stream >= walk.c.prefix)
        .order_by(sessions.c.stream)
        .limit(1)
        .lateral()
    )
    # A replica's row comes before those of its streams, and must not be skipped.
    replica = _replica_prefix(holder.c.stream)
    skip_to = case((replica > walk.c.prefix, replica), else_=holder.c.stream)
    following = in_order.where(
        leases.c.prefix > walk.c.prefix, leases.c.prefix >= skip_to
    ).lateral()
    return walk.union_all(select(following).join_from(walk, holder, true()).join(following, true()))


_candidates = _leases_that_may_cover_runs()
_held = (
    select(sessions.c.tenant, sessions.c.session_id, sessions.c.stream)
    .where(_covered_by(_candidates))
    .limit(number("count"))
    .lateral()
)
_LAPSED = Statement(
    select(_held)
    .join_from(_candidates, _held, true())
    .where(_candidates.c.lapses_at <= NOW)
    .limit(number("count"))
)
# A row outlives its lease, for a frozen replica that wakes and commits one last start.
_FORGET = Statement(
    delete(leases).where(
        leases.c.lapses_at < NOW - limits.HOUR, ~exists().where(_covered_by(leases))
    )
)


async def lapsed_runs(source: Source, count: int) -> list[tuple[Key, str]]:
    """Sessions whose run is held by a stream that has been gone for a lease, with that stream."""
    return [((row[0], row[1]), row[2]) for row in await source.fetch(_LAPSED, {"count": count})]


async def forget_old(source: Source) -> None:
    await source.fetch(_FORGET)
