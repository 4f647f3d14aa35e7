"""What every frame of a runtime's stream shares: the fence, and the reply."""

from collections.abc import Sequence

from steerq.v1 import session_pb2
from steerq.v1.frames_pb2 import Reply, RuntimeFrame
from steerq.v1.session_pb2 import Run, RunEnding, RunOutcome
from steerq_server.rules.callers import Principal
from steerq_server.rules.command import Command
from steerq_server.rules.context import Outcome
from steerq_server.rules.entry import STEERING, Entry
from steerq_server.rules.errors import Refusal
from steerq_server.rules.session import Session
from steerq_server.rules.validation import check_id


class Frame(Command):
    """A frame about one run. Its stream was authorized when it opened."""

    # What success means for the stream's hold on the run.
    takes_hold = False
    lets_go = False
    waits = False  # It asks to be held back until a steer waits.

    def __init__(self, principal: Principal, stream: str, frame: RuntimeFrame) -> None:
        self.key = principal.tenant, check_id("session_id", frame.session_id)
        self.run_id = check_id("run_id", frame.run_id)
        self.subject = principal.subject
        self.stream = stream
        self.frame = frame
        self.validate()

    def validate(self) -> None:
        """Refuses a malformed frame, and notes what the command needs."""

    def held_run(self, session: Session) -> Run:
        """The fence: only the holder's stream acts for a run, and only while that run is live."""
        run = live_run(session, self.run_id)
        if session.hold.stream != self.stream:
            raise not_holder()
        return run


def live_run(session: Session, run_id: str) -> Run:
    if session.run and session.run.id == run_id:
        return session.run
    raise run_ended(session, run_id)


def signals(session: Session) -> tuple[bool, bool]:
    """Whether a pull would return steers, and whether one of them asks to preempt."""
    run = session.run
    if not run or not session.count(STEERING) or run.state == session_pb2.RUN_STATE_STOPPING:
        return False, False
    return True, any(entry.head.preempt for entry in session.scan(STEERING))


def answer(
    session: Session,
    entries: Sequence[Entry] = (),
    *,
    run: Run | None = None,
    ending: RunEnding | None = None,
    skipped_ids: Sequence[str] = (),
) -> Outcome:
    reply = Reply()
    reply.revision = session.revision
    reply.state = session.run.state if session.run else session_pb2.RUN_STATE_ENDED
    reply.steers_waiting, reply.preempt = signals(session)
    if run is not None:
        reply.run.CopyFrom(run)
    if ending is not None:
        reply.ending.CopyFrom(ending)
    if skipped_ids:
        reply.skipped_ids.extend(skipped_ids)
    return Outcome(session.revision, entries, reply=reply)


def run_ended(session: Session, run_id: str) -> Refusal:
    if run_id != session.last_run_id:
        return Refusal("RUN_ENDED", "That run is not live.")
    outcome = outcome_name(session.last_outcome)
    return Refusal("RUN_ENDED", f"The run has ended as {outcome}.", outcome=outcome)


def outcome_name(outcome: RunOutcome.ValueType) -> str:
    return RunOutcome.Name(outcome).removeprefix("RUN_OUTCOME_").lower()


def not_holder() -> Refusal:
    return Refusal("NOT_RUN_HOLDER", "This stream does not hold the run.")
