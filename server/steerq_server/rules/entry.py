"""A message as the rules hold it: a small head that changes, and a body that seldom does."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from google.protobuf.message import Message as Proto

from steerq.v1 import message_pb2
from steerq.v1.message_pb2 import Message, MessageState, Payload
from steerq_server.rules import limits
from steerq_server.rules.validation import payload_size

QUEUED = message_pb2.MESSAGE_STATE_QUEUED
STEERING = message_pb2.MESSAGE_STATE_STEERING
CLAIMED = message_pb2.MESSAGE_STATE_CLAIMED
INJECTED = message_pb2.MESSAGE_STATE_INJECTED
PARKED = message_pb2.MESSAGE_STATE_PARKED
DELIVERED = message_pb2.MESSAGE_STATE_DELIVERED
FAILED = message_pb2.MESSAGE_STATE_FAILED
FOLDED = message_pb2.MESSAGE_STATE_FOLDED
CANCELLED = message_pb2.MESSAGE_STATE_CANCELLED
RETURNED = message_pb2.MESSAGE_STATE_RETURNED
EXPIRED = message_pb2.MESSAGE_STATE_EXPIRED

WAITING = (QUEUED, STEERING)
HANDED_OUT = (CLAIMED, INJECTED)
OPEN = (*WAITING, *HANDED_OUT, PARKED)

_COPIED_BYTES = 16 * limits.KIB

_SCALARS = (int, str)
_P = TypeVar("_P", bound=Proto)


def copied(proto: _P) -> _P:
    """The rules never modify a proto that they hold."""
    return proto.__deepcopy__()


def changed(proto: _P, **fields: object) -> _P:
    """A copy with other values; None clears a field."""
    copy = copied(proto)
    for name, value in fields.items():
        if isinstance(value, _SCALARS):
            setattr(copy, name, value)
        elif value is None:
            copy.ClearField(name)
        else:
            getattr(copy, name).CopyFrom(value)
    return copy


def upload_ids(payload: Payload) -> Sequence[str]:
    attachments = payload.attachments
    return [each.upload_id for each in attachments if each.upload_id] if attachments else ()


def state_name(state: MessageState.ValueType) -> str:
    return MessageState.Name(state).removeprefix("MESSAGE_STATE_").lower()


class Body(NamedTuple):
    """A message's payload and request ids, encoded as a Message with only those fields."""

    base: bytes
    size: int  # Of the payload, as the limits count it.
    upload_ids: Sequence[str]
    additions: tuple[bytes, ...] = ()

    @classmethod
    def of(cls, payload: Payload, request_ids: Iterable[str]) -> "Body":
        message = Message()
        message.payload.CopyFrom(payload)
        message.request_ids.extend(request_ids)
        return cls.encode(message)

    @classmethod
    def encode(cls, message: Message) -> "Body":
        payload = message.payload
        return cls(message.SerializeToString(), payload_size(payload), upload_ids(payload))

    @classmethod
    def from_pieces(cls, pieces: Sequence[bytes]) -> "Body":
        """Rebuilds a body from a whole one and the additions that were folded in after it."""
        return cls.of_joined(joined(pieces), pieces)

    @classmethod
    def of_joined(cls, message: Message, pieces: Sequence[bytes]) -> "Body":
        """A large body's versions share its pieces, since one batch may hold a hundred of them."""
        if sum(map(len, pieces)) <= _COPIED_BYTES:
            return cls.encode(message)
        payload = message.payload
        return cls(pieces[0], payload_size(payload), upload_ids(payload), tuple(pieces[1:]))

    @property
    def pieces(self) -> tuple[bytes, ...]:
        return self.base, *self.additions

    @property
    def encoded(self) -> bytes:
        return self.decode().SerializeToString() if self.additions else self.base

    @property
    def length(self) -> int:
        """At least that of `encoded`, and found without making it."""
        return sum(map(len, self.pieces)) if self.additions else len(self.base)

    def decode(self) -> Message:
        return joined(self.pieces) if self.additions else Message.FromString(self.base)


def joined(pieces: Sequence[bytes]) -> Message:
    """Protobuf's merge appends each piece's lists; the content is appended here."""
    message = Message()
    contents = []
    for piece in pieces:
        message.MergeFromString(piece)
        contents.append(message.payload.content)
        message.payload.content = ""
    message.payload.content = "".join(contents)
    return message


class Entry(NamedTuple):
    id: str
    head: Message
    body: Body

    def but(self, **fields: object) -> "Entry":
        return Entry(self.id, changed(self.head, **fields), self.body)

    def closed(self, state: MessageState.ValueType, **fields: object) -> "Entry":
        """In a final state, without the marks that only mean something while it is open."""
        head = changed(self.head, **fields)
        head.state = state
        head.held = head.send_now = False
        head.ClearField("expires_at")
        return Entry(self.id, head, self.body)

    def requeued(self, position: int, **fields: object) -> "Entry":
        """In the queue, and no longer tied to a run."""
        return self.but(
            state=QUEUED,
            position=position,
            run_id="",
            index=None,
            preempt=False,
            park=False,
            expires_at=None,
            **fields,
        )

    @property
    def payload(self) -> Payload:
        return self.body.decode().payload

    @property
    def is_editable(self) -> bool:
        return self.head.attempt == 0 and self.head.state in WAITING

    @property
    def is_turn(self) -> bool:
        """Whether it is in the live run as part of the turn, rather than as a steer."""
        return self.head.boundary == 0 and self.head.state in HANDED_OUT

    def write_to(self, message: Message) -> None:
        message.CopyFrom(self.head)
        message.MergeFromString(self.body.encoded)
