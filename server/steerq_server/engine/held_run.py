"""What a runtime has last been told of a run that it holds, and so what is news to it."""

from collections.abc import Callable
from dataclasses import dataclass

from steerq.v1.frames_pb2 import Reply, ServiceFrame
from steerq.v1.session_pb2 import RUN_STATE_RUNNING, RUN_STATE_STOPPING, RunState
from steerq_server.rules.frames import Frame, signals
from steerq_server.rules.session import Session


@dataclass(slots=True)
class HeldRun:
    revision: int = 0
    state: RunState.ValueType = RUN_STATE_RUNNING
    steers_waiting: bool = False
    preempt: bool = False
    waiting_pull: Frame | None = None  # Not yet submitted.

    @property
    def is_quiet(self) -> bool:
        """A pull would have nothing to claim, to reopen or to report."""
        return self.state == RUN_STATE_RUNNING and not self.steers_waiting

    def note(self, reply: Reply) -> None:
        self.revision, self.state = reply.revision, reply.state
        self.steers_waiting, self.preempt = reply.steers_waiting, reply.preempt

    def push_news(self, session: Session, new_frame: Callable[[str, str], ServiceFrame]) -> None:
        """The session's live run must be this one."""
        if self.revision == session.revision:
            return
        assert session.run
        session_id, run_id = session.key[1], session.run.id
        waiting, preempt = signals(session)
        if session.run.state == RUN_STATE_STOPPING != self.state:
            new_frame(session_id, run_id).stop.SetInParent()
        if waiting != self.steers_waiting:
            new_frame(session_id, run_id).steers_waiting.waiting = waiting
        if preempt != self.preempt:
            new_frame(session_id, run_id).preempt.requested = preempt
        self.revision, self.state = session.revision, session.run.state
        self.steers_waiting, self.preempt = waiting, preempt
