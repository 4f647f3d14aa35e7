"""Stopping a run from outside: StopRun, and the stop that SendNow and interrupts imply."""

from steerq.v1 import queue_pb2, session_pb2, steering_pb2
from steerq.v1.session_pb2 import RUN_STATE_PAUSED, RUN_STATE_STOPPING
from steerq_server.rules import limits
from steerq_server.rules.access import Action
from steerq_server.rules.clock import timestamp
from steerq_server.rules.command import Request, named_message, wrong_state
from steerq_server.rules.context import Context, Outcome
from steerq_server.rules.endings import clear_waiting, end_run, hold_open, release_held
from steerq_server.rules.entry import HANDED_OUT, QUEUED, WAITING, Entry, changed
from steerq_server.rules.errors import Refusal
from steerq_server.rules.session import Session
from steerq_server.rules.steerability import replaced
from steerq_server.rules.validation import check_count, check_enum, check_id, check_optional_id


class StopRun(Request[steering_pb2.StopRunRequest]):
    action = Action.CONTROL

    def validate(self) -> None:
        check_optional_id("run_id", self.request.run_id)
        check_enum("then", self.request.then, steering_pb2.AfterStop.DESCRIPTOR)

    def decide(self, session: Session, context: Context) -> Outcome:
        if refusal := replaced(session, self.request.run_id):
            raise refusal
        if self.request.run_id and not session.run:
            return Outcome(session.revision)

        for entry in session.listed(*WAITING, *HANDED_OUT):
            if entry.head.send_now:
                session.put(entry.but(send_now=False))
        clear = self.request.then == steering_pb2.AFTER_STOP_CLEAR
        session.clear_leftovers = clear and session.run is not None
        if clear:
            clear_waiting(session)
        elif self.request.then == steering_pb2.AFTER_STOP_CONTINUE:
            release_held(session)
        else:
            hold_open(session)
        stopped_run_id = _stop(session, context, session_pb2.EVENT_KIND_STOP_REQUESTED)
        return Outcome(session.revision, stopped_run_id=stopped_run_id)


class SendNow(Request[queue_pb2.SendNowRequest]):
    action = Action.CONTROL

    def validate(self) -> None:
        check_optional_id("run_id", self.request.run_id)
        ids = self.request.message_ids
        check_count("message_ids", ids, limits.OPEN_MESSAGES)
        self.size = self.request.ByteSize()
        self.message_ids = list(dict.fromkeys(check_id("message_ids", each) for each in ids))

    def decide(self, session: Session, context: Context) -> Outcome:
        if refusal := replaced(session, self.request.run_id):
            raise refusal
        named = [_queued(session, context, each) for each in self.message_ids]
        entries = named or session.listed(QUEUED)
        if not entries:
            raise Refusal("NOTHING_TO_RUN", "The queue is empty, so there is nothing to send.")
        for entry in entries:
            session.put(entry.but(send_now=True, held=False))
        if not session.run:
            release_held(session)
        stopped_run_id = stop_for_send_now(session, context)
        marked = [entry.id for entry in entries]
        return Outcome(session.revision, message_ids=marked, stopped_run_id=stopped_run_id)


def _queued(session: Session, context: Context, message_id: str) -> Entry:
    entry = named_message(session, context, message_id)
    if entry.head.state != QUEUED:
        raise wrong_state(entry, "queued")
    return entry


def stop_for_send_now(
    session: Session, context: Context, config: session_pb2.SessionConfig | None = None
) -> str:
    """Records the marking of messages as send-now, and stops any live run to make way."""
    # A run that is stopping already has had its choice made.
    if session.run and session.run.state != RUN_STATE_STOPPING:
        hold_open(session)
    return _stop(session, context, session_pb2.EVENT_KIND_MESSAGES_SENT_NOW, config)


def _stop(
    session: Session,
    context: Context,
    cause: session_pb2.EventKind.ValueType,
    config: session_pb2.SessionConfig | None = None,
) -> str:
    run = session.run
    if run and run.state != RUN_STATE_STOPPING:
        session.run = changed(
            run,
            state=RUN_STATE_STOPPING,
            state_since=context.timestamp,
            deadline=timestamp(context.now + limits.STOP_GRACE),
            resume_offered=False,
        )
    session.record(cause, context, config=config, run=session.run)
    if run and run.state == RUN_STATE_PAUSED:  # It has no holder to wait for.
        end_run(session, context, session_pb2.RUN_OUTCOME_ABORTED)
    return run.id if run else ""
