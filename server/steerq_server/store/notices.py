"""Hints between replicas that sessions have changed. Nothing depends on one arriving."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sqlalchemy import Text, func, select

from steerq_server.rules.context import Key
from steerq_server.store.database import Source
from steerq_server.store.sql import Rows, Statement

CHANNEL = "steerq"
_PAYLOAD_BYTES = 7999  # Postgres refuses 8,000.

_payloads = Rows("payloads", text=Text)
_NOTIFY = Statement(select(func.pg_notify(CHANNEL, _payloads.c.text)))


class Notice(NamedTuple):
    sender: str
    changed: dict[Key, str]  # Each session's pool if it is ready for a worker, else "".


async def send(source: Source, sender: str, changed: Mapping[Key, str]) -> None:
    await source.fetch(_NOTIFY, _payloads.bind([(each,) for each in _encode(sender, changed)]))


def _encode(sender: str, changed: Mapping[Key, str]) -> Iterator[str]:
    # No id has a control character, so tabs and line breaks can separate them.
    lines, size = [sender], len(sender)
    for (tenant, session_id), pool in changed.items():
        line = f"\n{tenant}\t{session_id}\t{pool}"
        length = len(line.encode())
        if size + length > _PAYLOAD_BYTES:
            yield "".join(lines)
            lines, size = [sender], len(sender)
        lines.append(line)
        size += length
    yield "".join(lines)


def decode(payload: str) -> Notice:
    sender, *lines = payload.split("\n")
    fields = (line.split("\t") for line in lines)
    return Notice(sender, {(each[0], each[1]): each[2] for each in fields if len(each) == 3})
