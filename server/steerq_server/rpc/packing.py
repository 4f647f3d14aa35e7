"""Fits messages into replies that any gRPC client accepts with its default limit of 4 MiB."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from google.protobuf.message import Message as Proto

from steerq.v1.message_pb2 import Message
from steerq_server.rules import limits
from steerq_server.rules.entry import Entry

# What is left of 4 MiB is for a session's configuration, a run and lists of ids.
ROOM = 3 * limits.MIB
# A head with every id at its longest. Only a failure's reason can add to it.
_HEAD_BYTES = 1500

_P = TypeVar("_P", bound=Proto)


def size_of(entry: Entry) -> int:
    return entry.body.length + entry.head.ByteSize() + 8


def fitting(entries: Sequence[Entry], start: int = 0) -> Sequence[Entry]:
    """As many as fit in one reply, and at least one."""
    room = ROOM
    for end in range(start, len(entries)):
        room -= size_of(entries[end])
        if room < 0 and end > start:
            return entries[start:end]
    return entries[start:]


def fill(messages: Any, entries: Iterable[Entry]) -> None:
    for entry in entries:
        entry.write_to(messages.add())


class Allowance:
    """For a reply that cannot page: once it is full, further messages go by id."""

    def __init__(self) -> None:
        self._room = ROOM

    def write(self, entry: Entry, message: Message) -> None:
        size = entry.body.length + _HEAD_BYTES
        if size <= self._room:
            self._room -= size
            entry.write_to(message)
        else:
            message.id, message.version, message.state = (
                entry.id,
                entry.head.version,
                entry.head.state,
            )
            message.payload_omitted = True


def in_parts(whole: _P, contents: Sequence[Sequence[Entry]], field: str) -> Iterable[_P]:
    """Gives each of a stream message's frames or updates its messages, splitting it if need be."""
    items = getattr(whole, field)
    if whole.ByteSize() + sum(map(size_of, chain.from_iterable(contents))) > ROOM:
        return _split(zip(items, contents, strict=True), type(whole), field)
    for index, entries in enumerate(contents):
        if entries:
            fill(items[index].messages, entries)
    return (whole,)


def _split(
    items: Iterable[tuple[Any, Sequence[Entry]]], response_type: type[_P], field: str
) -> Iterator[_P]:
    """An item that is too large is preceded by parts that have only its messages and `more`."""
    response, room = response_type(), ROOM
    for item, entries in items:
        size = item.ByteSize() + 8 + sum(map(size_of, entries))
        if size > room and room < ROOM:
            yield response
            response, room = response_type(), ROOM
        start = 0
        while size > room and start < len(entries):
            some = fitting(entries, start)
            part = getattr(response, field).add()
            part.CopyFrom(item)
            part.ClearField("kind")
            part.more = True
            fill(part.messages, some)
            yield response
            response = response_type()
            start += len(some)
            size -= sum(map(size_of, some))
        last = getattr(response, field).add()
        last.CopyFrom(item)
        if entries:
            fill(last.messages, entries[start:])
        room -= size
    yield response
