"""What a watch yields."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from steerq._errors import SteerqError, from_proto
from steerq._values import Names, optional_time
from steerq._views.base import View
from steerq._views.message import Message
from steerq._views.session import RunEnding, RunInfo, Status, ending_view, run_view
from steerq.v1 import queue_pb2, session_pb2

_KINDS: Names[str] = Names(session_pb2.EventKind)


class Event(View):
    """News of one session: a snapshot, one change, or the end of the watch on it."""

    __slots__ = ("_read_status", "_status", "_update")
    _shown = ("session_id", "revision", "kind", "messages")

    def __init__(self, update: queue_pb2.Update, read_status: Callable[[], Status]) -> None:
        self._update = update
        self._read_status = read_status
        self._status: Status | None = None

    @property
    def session_id(self) -> str:
        return self._update.session_id

    @property
    def revision(self) -> int:
        """Pass the last one that you saw as `after` to go on from there. 0 for "ended"."""
        return self._update.event.revision or self._update.snapshot.session.revision

    @property
    def kind(self) -> str:
        """The cause, such as "steer_applied" or "run_ended"; or "snapshot", or "ended"."""
        kind = self._update.WhichOneof("kind")
        return _KINDS.name(self._update.event.kind) if kind == "event" else kind or "unknown"

    @property
    def reset(self) -> bool:
        """This snapshot stands in for events that are no longer kept."""
        return self._update.snapshot.reset

    @property
    def time(self) -> datetime | None:
        return optional_time(self._update.event.time)

    @property
    def messages(self) -> list[Message]:
        """Those that changed, each whole; for a snapshot, all that are open."""
        return [Message(each) for each in self._update.messages]

    @property
    def run(self) -> RunInfo | None:
        """The run if it changed, even by ending; for a snapshot, the live run."""
        update = self._update
        source = update.event if update.HasField("event") else update.snapshot.session
        return run_view(source.run) if source.HasField("run") else None

    @property
    def ending(self) -> RunEnding | None:
        """What became of the run's messages, if it ended."""
        event = self._update.event
        return ending_view(event.ending) if event.HasField("ending") else None

    @property
    def error(self) -> SteerqError | None:
        """For "ended": why this session, one of several, is no longer followed."""
        return from_proto(self._update.ended) if self._update.HasField("ended") else None

    @property
    def status(self) -> Status:
        """The whole session after this event, worked out when it is first read.

        While a watch that began with `after` catches up, it is the session as the watch found it.
        """
        if self._status is None:
            self._status = self._read_status()
        return self._status

    def to_dict(self) -> dict[str, Any]:
        """Its fields, ready for `json.dumps`. Only a snapshot includes its status."""
        return self._to_dict(without=None if self.kind == "snapshot" else "status")

    def __eq__(self, other: object) -> bool:
        return self._update == other._update if isinstance(other, Event) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.session_id, self.revision))
