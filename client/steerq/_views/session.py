"""Sessions and their runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from steerq._values import Names, from_struct, from_timestamp, optional_time
from steerq._views.base import View
from steerq._views.message import Message, MessageState
from steerq.v1 import message_pb2, queue_pb2, session_pb2

RunState = Literal["running", "paused", "closing", "stopping", "ended"]
RunOutcome = Literal[
    "completed", "aborted", "failed", "abandoned", "replaced", "approval_expired", "lost"
]

RUN_STATES: Names[RunState] = Names(session_pb2.RunState)
OUTCOMES: Names[RunOutcome] = Names(session_pb2.RunOutcome)


@dataclass(frozen=True)
class Capabilities(View):
    """What a runtime can do. A handler's `steerq_capabilities` attribute may hold one."""

    steerable: bool = True
    """It can inject steers, and replay them from its history."""
    attachments: bool = True
    """It can inject steers that have attachments."""
    preemption: bool = False
    """It can cut a model stream short."""


@dataclass(frozen=True)
class RunInfo(View):
    """A run, as anyone who may read its session sees it."""

    id: str
    state: RunState
    capabilities: Capabilities
    started_at: datetime
    state_since: datetime | None
    boundary: int
    """How many pulls have handed something out."""
    pause_reason: str | None
    pause_metadata: dict[str, Any]
    deadline: datetime | None
    """When the service ends it, if it is paused or stopping."""
    resume_offered: bool
    resume_payload: dict[str, Any] | None
    outcome: RunOutcome | None
    failure_reason: str | None


def run_view(run: session_pb2.Run) -> RunInfo:
    can = run.capabilities
    return RunInfo(
        id=run.id,
        state=RUN_STATES.name(run.state),
        capabilities=Capabilities(can.steers, can.attachments, can.preemption),
        started_at=from_timestamp(run.started_at),
        state_since=optional_time(run.state_since),
        boundary=run.boundary,
        pause_reason=run.pause_reason or None,
        pause_metadata=from_struct(run.pause_metadata),
        deadline=optional_time(run.deadline),
        resume_offered=run.resume_offered,
        resume_payload=from_struct(run.resume_payload) if run.HasField("resume_payload") else None,
        outcome=OUTCOMES.name(run.outcome) if run.outcome else None,
        failure_reason=run.failure_reason or None,
    )


@dataclass(frozen=True)
class RunEnding(View):
    """What became of a run's messages when it ended."""

    delivered_ids: list[str]
    failed_ids: list[str]
    sent_back_ids: list[str]
    """Back at the front of the queue, to run again."""
    left_over_ids: list[str]
    """Steers that missed the run, now queued."""
    parked_ids: list[str]
    cancelled_ids: list[str]


def ending_view(ending: session_pb2.RunEnding) -> RunEnding:
    return RunEnding(
        list(ending.delivered_ids),
        list(ending.failed_ids),
        list(ending.sent_back_ids),
        list(ending.left_over_ids),
        list(ending.parked_ids),
        list(ending.cancelled_ids),
    )


@dataclass(frozen=True)
class SessionConfig(View):
    """Whose a session is and where it runs."""

    owner: str | None
    members: list[str]
    task_id: str | None
    parent_task_id: str | None
    pool: str
    """The workers that take its turns; none if empty."""


def config_view(config: session_pb2.SessionConfig) -> SessionConfig:
    return SessionConfig(
        config.owner or None,
        list(config.members),
        config.task_id or None,
        config.parent_task_id or None,
        config.pool,
    )


@dataclass(frozen=True)
class _SessionFields(View):
    id: str
    revision: int
    """Rises by one with each change. 0 for a session that does not exist yet."""
    config: SessionConfig
    run: RunInfo | None
    """The live run."""
    paused: bool
    capacity: int
    """The limit on queued messages; 0 is no limit."""


def _session_fields(session: session_pb2.Session) -> dict[str, Any]:
    return {
        "id": session.id,
        "revision": session.revision,
        "config": config_view(session.config),
        "run": run_view(session.run) if session.HasField("run") else None,
        "paused": session.paused,
        "capacity": session.capacity,
    }


@dataclass(frozen=True)
class Status(_SessionFields):
    """A session and all of its open messages, at one revision. Each list is in order."""

    queue: list[Message]
    """Messages that wait for a turn, held ones included."""
    steers: list[Message]
    """Messages that wait for the live run's next boundary."""
    claimed: list[Message]
    """Handed to the runtime, not yet acknowledged."""
    injected: list[Message]
    """In the run, whose history is not saved yet."""
    parked: list[Message]

    @property
    def messages(self) -> list[Message]:
        """Every open message, by state and then position."""
        return [*self.queue, *self.steers, *self.claimed, *self.injected, *self.parked]


def status_view(session: session_pb2.Session, messages: Iterable[message_pb2.Message]) -> Status:
    by_state: dict[MessageState, list[Message]] = {}
    for message in map(Message, sorted(messages, key=lambda each: (each.position, each.id))):
        by_state.setdefault(message.state, []).append(message)
    return Status(
        **_session_fields(session),
        queue=by_state.get("queued", []),
        steers=by_state.get("steering", []),
        claimed=by_state.get("claimed", []),
        injected=by_state.get("injected", []),
        parked=by_state.get("parked", []),
    )


@dataclass(frozen=True)
class SessionSummary(_SessionFields):
    """A session with counts in place of its messages."""

    queued: int
    held: int
    steering: int
    parked: int
    waiting_since: datetime | None
    """When its oldest waiting message was admitted."""
    ready_since: datetime | None
    """Since when it has been waiting only for a worker."""
    updated_at: datetime | None


def summary_view(summary: queue_pb2.SessionSummary) -> SessionSummary:
    return SessionSummary(
        **_session_fields(summary.session),
        queued=summary.queued,
        held=summary.held,
        steering=summary.steering,
        parked=summary.parked,
        waiting_since=optional_time(summary.waiting_since),
        ready_since=optional_time(summary.ready_since),
        updated_at=optional_time(summary.updated_at),
    )


@dataclass(frozen=True)
class Change(View):
    """The result of an operation on a whole session."""

    revision: int
    """The session's revision after the call."""
    message_ids: list[str]
    """What `clear` withdrew, or `send_now` marked."""
    stopped_run_id: str | None
    """The run that `stop` or `send_now` stopped."""


def change_view(response: Any) -> Change:
    return Change(
        response.revision,
        list(getattr(response, "message_ids", ())),
        getattr(response, "stopped_run_id", None) or None,
    )
