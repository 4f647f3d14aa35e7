"""Which runtimes' streams are still there.

A stream's id begins with its replica's prefix. The replica renews one row for all of its open
streams, and adds a row for each one that closes, so an idle replica costs the same at any size.
"""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Text, delete, exists, func, select, true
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


_replica_prefix = func.split_part(_streams.c.id, "/", 1, type_=Text) + "/"
_alive_until = select(func.min(leases.c.alive_until)).where(
    leases.c.prefix.in_([_streams.c.id, _replica_prefix])
)
_GONE = Statement(select(_streams.c.id).where(_alive_until.scalar_subquery() <= NOW))


async def gone_streams(source: Source, streams: Collection[str]) -> set[str]:
    return {
        row[0] for row in await source.fetch(_GONE, _streams.bind([(each,) for each in streams]))
    }


_covered = (sessions.c.stream >= leases.c.prefix) & (sessions.c.stream < leases.c.prefix + "~")
_held = (
    select(sessions.c.tenant, sessions.c.session_id, sessions.c.stream)
    .where(_covered)
    .limit(number("count"))
    .lateral()
)
_LAPSED = Statement(
    select(_held)
    .join_from(leases, _held, true())
    .where(leases.c.lapses_at <= NOW)
    .limit(number("count"))
)
# A row outlives its lease, for a frozen replica that wakes and commits one last start.
_FORGET = Statement(
    delete(leases).where(leases.c.lapses_at < NOW - limits.HOUR, ~exists().where(_covered))
)


async def lapsed_runs(source: Source, count: int) -> list[tuple[Key, str]]:
    """Sessions whose run is held by a stream that has been gone for a lease, with that stream."""
    return [((row[0], row[1]), row[2]) for row in await source.fetch(_LAPSED, {"count": count})]


async def forget_old(source: Source) -> None:
    await source.fetch(_FORGET)
