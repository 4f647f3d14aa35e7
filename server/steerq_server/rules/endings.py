"""How a run ends, whoever ends it.

|                       | completed | aborted, replaced, | failed       | abandoned, |
|                       |           | approval_expired   |              | lost       |
|-----------------------|-----------|--------------------|--------------|------------|
| injected messages     | delivered | delivered          | failed       | go back    |
| an unacknowledged turn| delivered | goes back          | goes back    | goes back  |
| other steers          | left over | left over          | left over    | left over  |
| the queue afterwards  | released  | held               | held, or not | runs on    |
"""

from enum import Enum, auto

from steerq.v1 import session_pb2
from steerq.v1.session_pb2 import RUN_OUTCOME_ABORTED as ABORTED
from steerq.v1.session_pb2 import RUN_OUTCOME_COMPLETED as COMPLETED
from steerq.v1.session_pb2 import RUN_OUTCOME_FAILED as RUN_FAILED
from steerq.v1.session_pb2 import RUN_STATE_ENDED, Run, RunEnding, RunOutcome
from steerq_server.rules import limits
from steerq_server.rules.clock import timestamp
from steerq_server.rules.context import Context
from steerq_server.rules.entry import (
    CANCELLED,
    DELIVERED,
    FAILED,
    HANDED_OUT,
    INJECTED,
    PARKED,
    STEERING,
    WAITING,
    Entry,
    copied,
)
from steerq_server.rules.session import Hold, Session

# The worker went away and the turn should run again, as if it had not begun.
_RERUN = (session_pb2.RUN_OUTCOME_ABANDONED, session_pb2.RUN_OUTCOME_LOST)


class _Fate(Enum):
    DELIVERED = auto()
    FAILED = auto()
    GOES_BACK = auto()
    LEFT_OVER = auto()


def end_run(
    session: Session,
    context: Context,
    outcome: RunOutcome.ValueType,
    *,
    reason: str = "",
    continue_queue: bool = False,
    holder_gone: bool = False,
) -> tuple[Run, RunEnding]:
    assert session.run
    # A stop has already marked what it holds, and must not touch what was sent after it.
    stopped = session.run.state == session_pb2.RUN_STATE_STOPPING
    if stopped:
        outcome, reason = ABORTED, ""

    ending = RunEnding()
    going_back, left_over = [], []
    for entry in session.listed(STEERING, *HANDED_OUT):
        fate = _fate(entry, outcome, holder_gone)
        if fate is _Fate.DELIVERED:
            ending.delivered_ids.append(session.put(entry.closed(DELIVERED)).id)
        elif fate is _Fate.FAILED:
            failed = entry.closed(FAILED, failure_reason=reason or "The run failed.")
            ending.failed_ids.append(session.put(failed).id)
        elif session.clear_leftovers:
            ending.cancelled_ids.append(session.put(entry.closed(CANCELLED)).id)
        elif entry.head.attempt >= entry.head.max_attempts:
            why = f"It came back undelivered from {limits.ATTEMPTS} hand-outs."
            ending.failed_ids.append(session.put(entry.closed(FAILED, failure_reason=why)).id)
        elif fate is _Fate.GOES_BACK:
            going_back.append(entry)
        elif entry.head.park:
            ending.parked_ids.append(session.put(_parked(entry, context)).id)
        else:
            left_over.append(entry)
    if going_back or left_over:
        ending.sent_back_ids.extend(entry.id for entry in going_back)
        ending.left_over_ids.extend(entry.id for entry in left_over)
        _return_to_front(session, going_back + left_over, rerun=outcome in _RERUN, stopped=stopped)

    ended = copied(session.run)
    ended.state, ended.outcome, ended.failure_reason = RUN_STATE_ENDED, outcome, reason
    ended.state_since.CopyFrom(context.timestamp)
    ended.resume_offered = False
    ended.ClearField("deadline")
    session.run, session.hold, session.clear_leftovers = None, Hold(), False
    session.last_run_id, session.last_outcome = ended.id, outcome
    if outcome == COMPLETED:
        release_held(session)
    elif not (stopped or outcome in _RERUN or (outcome == RUN_FAILED and continue_queue)):
        hold_open(session)
    session.record(session_pb2.EVENT_KIND_RUN_ENDED, context, run=ended, ending=ending)
    return ended, ending


def _fate(entry: Entry, outcome: RunOutcome.ValueType, holder_gone: bool) -> _Fate:
    if entry.head.state != INJECTED:
        if not entry.is_turn:
            return _Fate.LEFT_OVER
        return _Fate.DELIVERED if outcome == COMPLETED else _Fate.GOES_BACK
    if outcome in _RERUN:
        return _Fate.GOES_BACK
    if outcome == RUN_FAILED:
        return _Fate.FAILED
    # Nobody is there to save the history that the steer went into.
    return _Fate.LEFT_OVER if holder_gone and not entry.is_turn else _Fate.DELIVERED


def _parked(entry: Entry, context: Context) -> Entry:
    expires_at = timestamp(context.now + limits.PARKING)
    return entry.but(state=PARKED, expires_at=expires_at, held=False, preempt=False, index=None)


def _return_to_front(session: Session, entries: list[Entry], *, rerun: bool, stopped: bool) -> None:
    # An older steer must not follow a newer interrupt, so it joins the interrupt's turn.
    interrupted = session.send_now_count > 0
    for entry, position in zip(entries, session.front(len(entries)), strict=True):
        send_now = interrupted or (rerun and entry.head.send_now)
        # The stop could not hold a message that was marked send-now, so that is done here.
        held = (entry.head.held or (stopped and entry.head.send_now)) and not send_now
        session.put(entry.requeued(position, send_now=send_now, held=held))


def hold_open(session: Session) -> None:
    """Marks the messages that are open now; those in a run keep the mark if they come back."""
    for entry in session.listed(*WAITING, *HANDED_OUT):
        if not entry.head.held and not entry.head.send_now:
            session.put(entry.but(held=True))


def release_held(session: Session) -> None:
    if session.held_count or session.run:
        for entry in session.listed(*WAITING, *HANDED_OUT):
            if entry.head.held:
                session.put(entry.but(held=False))


def clear_waiting(session: Session) -> list[str]:
    return [session.put(entry.closed(CANCELLED)).id for entry in session.listed(*WAITING)]
