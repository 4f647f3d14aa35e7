"""What a command is told of the world, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from steerq.v1 import errors_pb2, session_pb2
from steerq.v1.frames_pb2 import Reply
from steerq.v1.message_pb2 import Attachment
from steerq_server.rules.clock import timestamp
from steerq_server.rules.entry import Entry
from steerq_server.rules.settings import Settings

Key = tuple[str, str]  # A tenant and a session id.
ReceiptKey = tuple[str, str]  # A request id and whose it is.


@dataclass(slots=True)
class Outcome:
    """A command's result. Each transport makes its own reply of it."""

    revision: int
    entries: Sequence[Entry] = ()
    folded: bool = False
    coalesced: bool = False
    degraded: errors_pb2.ErrorReason.ValueType = errors_pb2.ERROR_REASON_UNSPECIFIED
    message_ids: Sequence[str] = ()
    stopped_run_id: str = ""
    config: session_pb2.SessionConfig | None = None
    # No receipt keeps the rest.
    session: session_pb2.Session | None = None
    reply: Reply | None = None
    replayed: bool = False


class Receipt(NamedTuple):
    key: ReceiptKey
    fingerprint: bytes
    outcome: Outcome


class Upload(NamedTuple):
    """One that is complete, and is claimed or has not lapsed."""

    attachment: Attachment
    uploader: str
    claimed: bool


@dataclass(slots=True)
class Context:
    """The time, the settings, and whatever else the commands of one batch said that they need."""

    now: int
    settings: Settings = field(default_factory=Settings)
    receipts: dict[tuple[Key, ReceiptKey], Receipt] = field(default_factory=dict)
    finals: dict[tuple[Key, str], Entry] = field(default_factory=dict)
    uploads: dict[tuple[Key, str], Upload] = field(default_factory=dict)
    prefer_queue: set[tuple[str, str]] = field(default_factory=set)  # Tenants and users.
    gone_streams: set[str] = field(default_factory=set)
    timestamp: Timestamp = field(init=False)
    event: session_pb2.Event = field(init=False)  # What all of the batch's events have in common.

    def __post_init__(self) -> None:
        self.timestamp = timestamp(self.now)
        self.event = session_pb2.Event(capacity=self.settings.max_per_session)
        self.event.time.CopyFrom(self.timestamp)
