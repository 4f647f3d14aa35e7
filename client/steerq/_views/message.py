"""Messages, their parts, and the result of sending one."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from steerq._errors import reason_name
from steerq._values import Names, from_struct, from_timestamp, optional_time
from steerq._views.base import View
from steerq.v1 import message_pb2, queue_pb2, steering_pb2

MessageKind = Literal["prompt", "clarification", "lifecycle"]
MessageState = Literal[
    "queued", "steering", "claimed", "injected", "parked",
    "delivered", "failed", "folded", "cancelled", "returned", "expired",
]  # fmt: skip

KINDS: Names[MessageKind] = Names(message_pb2.MessageKind)
STATES: Names[MessageState] = Names(message_pb2.MessageState)


@dataclass(frozen=True)
class Agent(View):
    """Another agent, as a sender: its task, and the session that it runs in."""

    task_id: str = ""
    session_id: str = ""


@dataclass(frozen=True)
class Attachment(View):
    """A file that goes with a message: an upload, or a `uri` that the service never opens."""

    name: str = ""
    mime_type: str = ""
    size_bytes: int = 0
    upload_id: str | None = None
    uri: str | None = None
    sha256: str | None = None


def attachment_view(proto: message_pb2.Attachment) -> Attachment:
    return Attachment(
        proto.name,
        proto.mime_type,
        proto.size_bytes,
        proto.upload_id or None,
        proto.uri or None,
        proto.sha256 or None,
    )


@dataclass(frozen=True, kw_only=True)
class EntityReference(View):
    """A mention of something in another system. The first four fields are its identity."""

    provider: str
    kind: str
    scope: str = ""
    id: str
    title: str = ""
    url: str | None = None


@dataclass(frozen=True)
class ContextFile(View):
    """A file in the agent's workspace."""

    path: str
    name: str = ""
    is_directory: bool | None = None


class Message(View):
    """An accepted message, as it was when it was read. A field that is not set is None."""

    __slots__ = ("_proto",)
    _shown = ("id", "state", "version", "attempt", "content")

    def __init__(self, proto: message_pb2.Message) -> None:
        self._proto = proto

    @property
    def id(self) -> str:
        """Unique. Within a session, ids sort in the order of admission."""
        return self._proto.id

    @property
    def version(self) -> int:
        """Starts at 1, and rises when the payload changes or the message is retried."""
        return self._proto.version

    @property
    def state(self) -> MessageState:
        return STATES.name(self._proto.state)

    @property
    def attempt(self) -> int:
        """How often it has been handed out. Above 1, a runtime may have seen it before."""
        return self._proto.attempt

    @property
    def content(self) -> str:
        return self._proto.payload.content

    @property
    def attachments(self) -> list[Attachment]:
        return [attachment_view(each) for each in self._proto.payload.attachments]

    @property
    def entity_references(self) -> list[EntityReference]:
        return [
            EntityReference(
                provider=each.provider,
                kind=each.kind,
                scope=each.scope,
                id=each.id,
                title=each.title,
                url=each.url or None,
            )
            for each in self._proto.payload.entity_references
        ]

    @property
    def context_files(self) -> list[ContextFile]:
        return [
            ContextFile(
                each.path, each.name, each.is_directory if each.HasField("is_directory") else None
            )
            for each in self._proto.payload.context_files
        ]

    @property
    def metadata(self) -> dict[str, Any]:
        """The app's own data. Whole numbers are ints."""
        return from_struct(self._proto.payload.metadata)

    @property
    def task_id(self) -> str | None:
        return self._proto.payload.task_id or None

    @property
    def model(self) -> str | None:
        return self._proto.payload.model or None

    @property
    def plan_mode(self) -> bool:
        return self._proto.payload.plan_mode

    @property
    def kind(self) -> MessageKind:
        return KINDS.name(self._proto.payload.kind or message_pb2.MESSAGE_KIND_PROMPT)

    @property
    def request_ids(self) -> list[str]:
        """The requests that it was made from, in order."""
        return list(self._proto.request_ids)

    @property
    def queued_by(self) -> str:
        """A user's id, or "agent", "workflow" or "server"."""
        return self._proto.queued_by

    @property
    def queued_at(self) -> datetime:
        return from_timestamp(self._proto.queued_at)

    @property
    def sender_task_id(self) -> str | None:
        return self._proto.sender_task_id or None

    @property
    def sender_session_id(self) -> str | None:
        return self._proto.sender_session_id or None

    @property
    def position(self) -> int:
        """Open messages in one state are ordered by this, lowest first."""
        return self._proto.position

    @property
    def held(self) -> bool:
        """It is skipped until the next completed run, `resume` or `send_now`."""
        return self._proto.held

    @property
    def send_now(self) -> bool:
        """It is part of the very next turn, even if the session is paused."""
        return self._proto.send_now

    @property
    def steered(self) -> bool:
        """It is, or once was, a live run's steer."""
        return self._proto.steered

    @property
    def preempt(self) -> bool:
        """The run was asked to cut its model stream for it."""
        return self._proto.preempt

    @property
    def interrupt(self) -> bool:
        return self._proto.interrupt

    @property
    def park(self) -> bool:
        """If it misses its run it is parked, not queued."""
        return self._proto.park

    @property
    def coalesce_key(self) -> str | None:
        return self._proto.coalesce_key or None

    @property
    def parts(self) -> int:
        """How many messages were folded, appended or merged to make it."""
        return self._proto.parts

    @property
    def max_attempts(self) -> int:
        """It fails if it comes back with this attempt."""
        return self._proto.max_attempts

    @property
    def run_id(self) -> str | None:
        """The run that it is in, or that delivered or failed it."""
        return self._proto.run_id or None

    @property
    def boundary(self) -> int:
        """Which of that run's non-empty pulls handed it out, from 1. 0 is the turn."""
        return self._proto.boundary

    @property
    def index(self) -> int | None:
        """Its place in the run's content, as the runtime acknowledged it."""
        return self._proto.index if self._proto.HasField("index") else None

    @property
    def failure_reason(self) -> str | None:
        return self._proto.failure_reason or None

    @property
    def folded_into(self) -> str | None:
        """The entry that it was merged into."""
        return self._proto.folded_into or None

    @property
    def expires_at(self) -> datetime | None:
        """When a parked message expires."""
        return optional_time(self._proto.expires_at)


Admission = queue_pb2.EnqueueResponse | queue_pb2.AppendResponse | steering_pb2.SteerResponse


class Sent(View):
    """What became of a message that the service accepted."""

    __slots__ = ("_proto",)
    _shown = ("message", "folded", "degraded")

    def __init__(self, proto: Admission) -> None:
        self._proto = proto

    @property
    def message(self) -> Message:
        """The steer, or the queue entry that has the text. Its state says which."""
        return Message(self._proto.message)

    @property
    def folded(self) -> bool:
        """It joined an earlier entry."""
        return self._proto.folded

    @property
    def coalesced(self) -> bool:
        """It replaced the entry with its `coalesce_key`."""
        return getattr(self._proto, "coalesced", False)

    @property
    def degraded(self) -> str | None:
        """Why a steer was queued instead, such as "NO_ACTIVE_RUN"."""
        reason = getattr(self._proto, "degraded", 0)
        return reason_name(reason) if reason else None

    @property
    def stopped_run_id(self) -> str | None:
        """The run that an interrupt stopped."""
        return getattr(self._proto, "stopped_run_id", None) or None

    @property
    def revision(self) -> int:
        """The session's revision after the call."""
        return self._proto.revision
