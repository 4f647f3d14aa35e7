"""Finds the payloads that go with heads, at the version that each head names."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlalchemy import ColumnElement, FromClause, Integer, Text, func, select, true

from steerq.v1.message_pb2 import Message
from steerq_server.rules.context import Key
from steerq_server.rules.entry import Body
from steerq_server.store.database import Source
from steerq_server.store.sql import Statement, keyed_rows, same
from steerq_server.store.tables import pieces


def latest_whole(
    message: FromClause, at_most: ColumnElement[int] | None = None
) -> ColumnElement[int]:
    """The version from which a message's body is rebuilt."""
    base = pieces.alias("base")
    query = select(base.c.version).where(same(base, message, "message_id"), base.c.whole)
    if at_most is not None:
        query = query.where(base.c.version <= at_most)
    return query.order_by(base.c.version.desc()).limit(1).correlate(message).scalar_subquery()


_wanted = keyed_rows("wanted", message_id=Text, oldest=Integer, newest=Integer)
_found = (
    select(pieces.c.version, pieces.c.whole, pieces.c.body)
    .where(
        same(pieces, _wanted.table, "message_id"),
        pieces.c.version >= func.coalesce(latest_whole(_wanted.table, _wanted.c.oldest), 0),
        pieces.c.version <= _wanted.c.newest,
    )
    .order_by(pieces.c.version)
    .lateral()
)
_PIECES = Statement(select(_wanted.c.ordinal, _found).join_from(_wanted.table, _found, true()))


async def read_bodies(source: Source, heads: Sequence[tuple[Key, Message]]) -> list[Body | None]:
    """None for a body that retention has erased."""
    if not heads:
        return []
    versions: dict[tuple[Key, str], set[int]] = defaultdict(set)
    for key, head in heads:
        versions[key, head.id].add(head.version)
    spans = [(message, span) for message, each in versions.items() for span in _spans(each)]
    wanted = [(*key, id_, *span) for (key, id_), span in spans]

    bodies: dict[tuple[tuple[Key, str], int], Body] = {}
    chains: dict[int, list[bytes]] = {}
    for ordinal, version, whole, body in await source.fetch(_PIECES, _wanted.bind(wanted)):
        if whole:
            chains[ordinal] = []
        elif ordinal not in chains:
            continue
        chains[ordinal].append(body)
        message, _ = spans[ordinal - 1]
        if version in versions[message]:
            bodies[message, version] = Body.from_pieces(chains[ordinal])
            chains[ordinal] = list(bodies[message, version].pieces)
    return [bodies.get(((key, head.id), head.version)) for key, head in heads]


def _spans(versions: set[int]) -> Iterable[tuple[int, int]]:
    """The oldest and newest of each unbroken run. What lies between two runs may be any size."""
    oldest = sorted(each for each in versions if each - 1 not in versions)
    newest = sorted(each for each in versions if each + 1 not in versions)
    return zip(oldest, newest, strict=True)
