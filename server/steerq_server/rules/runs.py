"""A run's life, and who holds it: start, dispatch, pause, resume, attach and finish."""

from steerq.v1 import session_pb2, steering_pb2
from steerq.v1.session_pb2 import RUN_STATE_PAUSED, RUN_STATE_RUNNING, Capabilities, Run
from steerq_server.rules import limits
from steerq_server.rules.access import Action
from steerq_server.rules.clock import timestamp
from steerq_server.rules.command import Command, Request, keep_receipt, session_deleted
from steerq_server.rules.context import Context, Key, Outcome, Receipt, ReceiptKey
from steerq_server.rules.delivery import claim_turn, release
from steerq_server.rules.endings import end_run
from steerq_server.rules.entry import CLAIMED, HANDED_OUT, changed
from steerq_server.rules.errors import Refusal, invalid
from steerq_server.rules.frames import Frame, answer, live_run, not_holder, run_ended
from steerq_server.rules.metadata import canonical, check_metadata
from steerq_server.rules.session import Hold, Session
from steerq_server.rules.validation import check_id, check_reason

_REPORTABLE = (
    session_pb2.RUN_OUTCOME_COMPLETED,
    session_pb2.RUN_OUTCOME_ABORTED,
    session_pb2.RUN_OUTCOME_FAILED,
    session_pb2.RUN_OUTCOME_ABANDONED,
)


class Start(Frame):
    takes_hold = True

    def validate(self) -> None:
        start = self.frame.start
        hold_id = check_id("hold_id", start.hold_id)
        self.hold = Hold(hold_id, self.subject, self.stream, start.generation)
        self.receipt_key = _run_receipt_key(self.run_id)
        self.needs_holder = start.replace

    def run(self, session: Session, context: Context) -> Outcome:
        start = self.frame.start
        if session.deleted_at:
            raise session_deleted()
        if session.run and session.run.id == self.run_id:
            return _attach(session, context, self.hold)
        if (session.key, self.receipt_key) in context.receipts:
            raise run_ended(session, self.run_id)
        if session.run and not start.replace:
            raise Refusal("RUN_ACTIVE", "The session has a live run.", run_id=session.run.id)
        if session.run:
            gone = session.hold.stream in context.gone_streams
            end_run(session, context, session_pb2.RUN_OUTCOME_REPLACED, holder_gone=gone)
        if start.take_turn and not session.has_turn:
            raise _nothing_to_run()
        return _begin(session, context, self.run_id, self.hold, start.capabilities, start.take_turn)


class Dispatch(Command):
    """Gives a ready session to a worker's slot."""

    def __init__(
        self, key: Key, pool: str, run_id: str, hold: Hold, capabilities: Capabilities
    ) -> None:
        self.key = key
        self.pool = pool
        self.run_id = run_id
        self.hold = hold
        self.capabilities = capabilities

    def run(self, session: Session, context: Context) -> Outcome:
        if not session.is_ready or session.config.pool != self.pool:
            raise _nothing_to_run()
        if session.run:
            return _resume(session, context, self.hold, self.capabilities)
        return _begin(session, context, self.run_id, self.hold, self.capabilities, take_turn=True)


class Attach(Frame):
    takes_hold = True

    def validate(self) -> None:
        attach = self.frame.attach
        hold_id = check_id("hold_id", attach.hold_id)
        self.hold = Hold(hold_id, self.subject, self.stream, attach.generation)

    def run(self, session: Session, context: Context) -> Outcome:
        live_run(session, self.run_id)
        return _attach(session, context, self.hold)


class PauseRun(Frame):
    lets_go = True

    def validate(self) -> None:
        pause = self.frame.pause
        check_reason(pause.reason)
        check_metadata("metadata", pause.metadata)
        self.timeout = limits.DEFAULT_PAUSE
        if pause.HasField("timeout"):
            self.timeout = pause.timeout.ToMicroseconds()
        if not 0 < self.timeout <= limits.LONGEST_PAUSE:
            raise invalid("timeout", "must be more than nothing and at most a year")

    def run(self, session: Session, context: Context) -> Outcome:
        pause, hold = self.frame.pause, session.hold
        run = live_run(session, self.run_id)
        if pause.hold_id:
            if (hold.id, hold.subject) != (pause.hold_id, self.subject):
                raise not_holder()  # Such as a pause that is sent again after its resume.
            if run.state == RUN_STATE_PAUSED:
                return answer(session, run=run)
        if self.held_run(session).state == session_pb2.RUN_STATE_STOPPING:
            raise Refusal("RUN_STOPPING", "The run is stopping, so it cannot pause. Finish it.")

        release(session, [entry for entry in session.scan(CLAIMED) if not entry.is_turn])
        session.hold = hold._replace(stream="")
        session.run = changed(
            run,
            state=RUN_STATE_PAUSED,
            state_since=context.timestamp,
            pause_reason=pause.reason,
            pause_metadata=pause.metadata,
            deadline=timestamp(context.now + self.timeout),
            resume_payload=None,
        )
        session.record(session_pb2.EVENT_KIND_RUN_PAUSED, context, run=session.run)
        return answer(session, run=session.run)


class ResumeHere(Frame):
    takes_hold = True

    def validate(self) -> None:
        resume = self.frame.resume
        hold_id = check_id("hold_id", resume.hold_id)
        self.hold = Hold(hold_id, self.subject, self.stream, resume.generation)

    def run(self, session: Session, context: Context) -> Outcome:
        resume = self.frame.resume
        run = live_run(session, self.run_id)
        if session.hold.id == self.hold.id:
            return _attach(session, context, self.hold)
        if run.state != RUN_STATE_PAUSED:
            raise _not_paused()
        capabilities = resume.capabilities if resume.HasField("capabilities") else run.capabilities
        return _resume(session, context, self.hold, capabilities)


class ResumeRun(Request[steering_pb2.ResumeRunRequest]):
    action = Action.MANAGE

    def validate(self) -> None:
        check_id("run_id", self.request.run_id)
        check_metadata("payload", self.request.payload)

    def comparable(self, context: Context) -> bytes:
        return f"{self.request.run_id}\n{canonical(self.request.payload)}".encode()

    def decide(self, session: Session, context: Context) -> Outcome:
        run = live_run(session, self.request.run_id)
        if run.state != RUN_STATE_PAUSED or run.resume_offered:
            raise _not_paused()
        session.run = changed(run, resume_offered=True, resume_payload=self.request.payload)
        session.record(session_pb2.EVENT_KIND_RUN_RESUME_OFFERED, context, run=session.run)
        return Outcome(session.revision)


class Finish(Frame):
    lets_go = True

    def validate(self) -> None:
        check_reason(self.frame.finish.reason)
        if self.frame.finish.outcome not in _REPORTABLE:
            raise invalid("outcome", "must be completed, aborted, failed or abandoned")

    def run(self, session: Session, context: Context) -> Outcome:
        self.held_run(session)
        finish = self.frame.finish
        run, ending = end_run(
            session,
            context,
            finish.outcome,
            reason=finish.reason,
            continue_queue=finish.continue_queue,
        )
        return answer(session, run=run, ending=ending)


def _begin(
    session: Session,
    context: Context,
    run_id: str,
    hold: Hold,
    capabilities: Capabilities,
    take_turn: bool,
) -> Outcome:
    turn = claim_turn(session, run_id) if take_turn else []
    session.hold = hold
    run = session.run = Run(id=run_id, state=RUN_STATE_RUNNING)
    run.capabilities.CopyFrom(capabilities)
    run.started_at.CopyFrom(context.timestamp)
    run.state_since.CopyFrom(context.timestamp)
    session.record(session_pb2.EVENT_KIND_RUN_STARTED, context, run=session.run)
    # So that a start which arrives again after the run has ended does not begin another.
    receipt = Receipt(_run_receipt_key(run_id), b"", Outcome(session.revision))
    keep_receipt(session, context, receipt)
    return answer(session, turn, run=session.run)


def _resume(session: Session, context: Context, hold: Hold, capabilities: Capabilities) -> Outcome:
    assert session.run
    session.hold = hold
    session.run = changed(
        session.run,
        state=RUN_STATE_RUNNING,
        state_since=context.timestamp,
        capabilities=capabilities,
        pause_reason="",
        deadline=None,
        resume_offered=False,
    )
    session.record(session_pb2.EVENT_KIND_RUN_RESUMED, context, run=session.run)
    return answer(session, session.listed(*HANDED_OUT), run=session.run)


def _attach(session: Session, context: Context, hold: Hold) -> Outcome:
    old = session.hold
    same_holder = (old.id, old.subject) == (hold.id, hold.subject)
    if not (old.stream and same_holder and hold.generation >= old.generation):
        raise not_holder()
    if hold != old:
        session.hold = hold
        session.record(session_pb2.EVENT_KIND_RUN_ATTACHED, context)
    return answer(session, session.listed(*HANDED_OUT), run=session.run)


def _run_receipt_key(run_id: str) -> ReceiptKey:
    return run_id, ""  # No actor has an empty identity.


def _nothing_to_run() -> Refusal:
    return Refusal("NOTHING_TO_RUN", "The session has no turn to take.")


def _not_paused() -> Refusal:
    return Refusal("RUN_NOT_PAUSED", "The run is not paused, or has been resumed already.")
