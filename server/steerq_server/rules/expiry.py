"""What time alone does to a session."""

from steerq.v1 import session_pb2
from steerq_server.rules.clock import microseconds
from steerq_server.rules.command import Command
from steerq_server.rules.context import Context, Key, Outcome
from steerq_server.rules.endings import end_run
from steerq_server.rules.entry import EXPIRED, PARKED
from steerq_server.rules.session import Session


def is_due(session: Session, now: int) -> bool:
    return 0 < session.due_at <= now and not session.deleted_at


class Expire(Command):
    """Carries out what is due. It goes before any other command, so none sees stale state."""

    def __init__(self, key: Key) -> None:
        self.key = key

    def run(self, session: Session, context: Context) -> Outcome:
        run = session.run
        if run and 0 < microseconds(run.deadline) <= context.now:
            # A stopping run ends as aborted, whatever is asked for here.
            outcome = session_pb2.RUN_OUTCOME_APPROVAL_EXPIRED
            end_run(
                session, context, outcome, holder_gone=session.hold.stream in context.gone_streams
            )
        expired = [
            entry
            for entry in session.scan(PARKED)
            if microseconds(entry.head.expires_at) <= context.now
        ]
        if expired:
            for entry in expired:
                session.put(entry.closed(EXPIRED))
            session.record(session_pb2.EVENT_KIND_PARKED_EXPIRED, context)
        return Outcome(session.revision)


class LoseRun(Command):
    """Ends the run of a stream whose lease has lapsed, unless the run has moved since."""

    def __init__(self, key: Key, stream: str) -> None:
        self.key = key
        self.stream = stream

    def run(self, session: Session, context: Context) -> Outcome:
        if session.run and session.hold.stream == self.stream:
            end_run(session, context, session_pb2.RUN_OUTCOME_LOST, holder_gone=True)
        return Outcome(session.revision)
