"""Handing messages out, and hearing what became of them: pull, ack, release and reject."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from steerq.v1 import session_pb2
from steerq.v1.frames_pb2 import Handout, Reply
from steerq.v1.message_pb2 import MESSAGE_KIND_PROMPT
from steerq.v1.session_pb2 import RUN_STATE_CLOSING, RUN_STATE_RUNNING, Run
from steerq_server.rules import limits
from steerq_server.rules.context import Context, Outcome
from steerq_server.rules.entry import (
    CANCELLED,
    CLAIMED,
    DELIVERED,
    FAILED,
    HANDED_OUT,
    INJECTED,
    QUEUED,
    STEERING,
    WAITING,
    Entry,
    copied,
)
from steerq_server.rules.errors import Refusal
from steerq_server.rules.frames import Frame, answer
from steerq_server.rules.session import Session
from steerq_server.rules.steerability import unsupported
from steerq_server.rules.validation import check_count, check_id, check_reason

_HANDED_OUT_OR_WAITING = (*HANDED_OUT, *WAITING)


def claim_turn(session: Session, run_id: str) -> list[Entry]:
    """All the send-now messages in the order sent, else the first entry that is not held."""
    turn = list(islice(_runnable(session), session.send_now_count or 1))
    return [_claim(session, entry, run_id, boundary=0) for entry in turn]


def _runnable(session: Session) -> Iterator[Entry]:
    """The queued messages that could run, in the order in which they would."""
    if session.send_now_count:
        yield from sorted(entry for entry in session.scan(QUEUED) if entry.head.send_now)
    if not session.paused:
        for entry in session.scan(QUEUED):
            if not (entry.head.held or entry.head.send_now):
                yield entry


def _claim(session: Session, entry: Entry, run_id: str, boundary: int) -> Entry:
    head = copied(entry.head)
    if head.state == QUEUED:
        head.position = session.back()  # Within a run, it follows the order of joining.
    head.state, head.run_id, head.boundary = CLAIMED, run_id, boundary
    head.attempt += 1
    if boundary:
        head.steered = True
    return session.put(Entry(entry.id, head, entry.body))


class Pull(Frame):
    def validate(self) -> None:
        self.waits = self.frame.pull.wait

    def seems_to_change(self, session: Session) -> bool:
        return session.count(STEERING) > 0 or self.frame.pull.final

    def run(self, session: Session, context: Context) -> Outcome:
        run = self.held_run(session)
        if run.state == session_pb2.RUN_STATE_STOPPING:
            return answer(session)
        chosen = self._choose(session, run)
        state = RUN_STATE_CLOSING if self.frame.pull.final and not chosen else RUN_STATE_RUNNING
        if not chosen and state == run.state:
            return answer(session)

        run = copied(run)
        if state != run.state:
            run.state = state
            run.state_since.CopyFrom(context.timestamp)
        if chosen:
            run.boundary += 1
            cause = session_pb2.EVENT_KIND_STEER_CLAIMED
        elif state == RUN_STATE_CLOSING:
            cause = session_pb2.EVENT_KIND_RUN_CLOSING
        else:
            cause = session_pb2.EVENT_KIND_RUN_REOPENED
        claimed = [_claim(session, entry, run.id, run.boundary) for entry in chosen]
        session.run = run
        session.record(cause, context, run=run)
        return answer(session, claimed)

    def _choose(self, session: Session, run: Run) -> list[Entry]:
        pull = self.frame.pull
        candidates = session.scan(STEERING)
        if pull.include_queued:
            candidates = chain(candidates, _queued_that_could_run(session, run))
        chosen: list[Entry] = []
        size = 0
        for entry in candidates:
            size += entry.body.size
            if chosen and (len(chosen) == pull.limit or 0 < pull.max_bytes < size):
                break
            chosen.append(entry)
        return chosen


def _queued_that_could_run(session: Session, run: Run) -> Iterator[Entry]:
    for entry in _runnable(session):
        payload = entry.payload
        if payload.kind != MESSAGE_KIND_PROMPT or unsupported(run, payload):
            return
        yield entry


class _Report(Frame):
    """A frame that names messages which the run was handed."""

    def report_on(self, handouts: Sequence[Handout]) -> None:
        check_count("messages", handouts, limits.OPEN_MESSAGES)
        self.handouts = {check_id("message_id", each.message_id): each for each in handouts}

    def matching(self, session: Session, states: Sequence[int]) -> list[Entry]:
        """The named messages that are in one of these states, at the named attempt."""
        return [
            entry
            for message_id, handout in self.handouts.items()
            if (entry := session.entries.get(message_id))
            and entry.head.state in states
            and entry.head.attempt == handout.attempt > 0
        ]

    def skipped(self, matched: list[Entry]) -> list[str]:
        if len(matched) == len(self.handouts):
            return []
        ids = {entry.id for entry in matched}
        return [each for each in self.handouts if each not in ids]


class Ack(_Report):
    def validate(self) -> None:
        self.report_on(self.frame.ack.messages)

    def run(self, session: Session, context: Context) -> Outcome:
        saved = self.frame.ack.saved
        try:
            self.held_run(session)
        except Refusal:
            if not (saved and (late := self.matching(session, WAITING))):
                raise
            self._acknowledge(session, context, late)
            run = session.run
            state = run.state if run and run.id == self.run_id else session_pb2.RUN_STATE_ENDED
            reply = Reply(revision=session.revision, state=state, skipped_ids=self.skipped(late))
            return Outcome(session.revision, reply=reply)

        # One that waits again is in the saved history, so another hand-out would only repeat it.
        entries = self.matching(session, _HANDED_OUT_OR_WAITING if saved else (CLAIMED,))
        if entries:
            self._acknowledge(session, context, entries)
        return answer(session, skipped_ids=self.skipped(entries))

    def _acknowledge(self, session: Session, context: Context, entries: list[Entry]) -> None:
        saved = self.frame.ack.saved
        for entry in entries:
            if saved:
                acknowledged = entry.closed(DELIVERED)
                acknowledged.head.run_id = self.run_id
            else:
                acknowledged = entry.but(state=INJECTED)
            if (handout := self.handouts[entry.id]).HasField("index"):
                acknowledged.head.index = handout.index
            session.put(acknowledged)

        boundaries = [entry.head.boundary for entry in entries if entry.head.state != INJECTED]
        if any(boundaries):
            cause = session_pb2.EVENT_KIND_STEER_APPLIED
        elif boundaries:
            cause = session_pb2.EVENT_KIND_TURN_ACKNOWLEDGED
        else:
            cause = session_pb2.EVENT_KIND_MESSAGES_SAVED
        session.record(cause, context)


class Release(_Report):
    def validate(self) -> None:
        self.report_on(self.frame.release.messages)

    def run(self, session: Session, context: Context) -> Outcome:
        self.held_run(session)
        entries = self.matching(session, HANDED_OUT)
        if entries:
            release(session, entries)
            session.record(session_pb2.EVENT_KIND_MESSAGES_RELEASED, context)
        return answer(session, skipped_ids=self.skipped(entries))


def release(session: Session, entries: list[Entry]) -> None:
    front = iter(session.front(sum(entry.is_turn for entry in entries)))
    for entry in sorted(entries, key=lambda each: each.head.position):
        uncounted = entry.head.max_attempts + 1
        if session.clear_leftovers:
            session.put(entry.closed(CANCELLED))
        elif entry.is_turn:
            session.put(entry.requeued(next(front), max_attempts=uncounted))
        else:
            session.put(entry.but(state=STEERING, index=None, max_attempts=uncounted))


class Reject(_Report):
    def validate(self) -> None:
        self.report_on(self.frame.reject.messages)
        self.reason = check_reason(self.frame.reject.reason) or "The runtime rejected it."

    def run(self, session: Session, context: Context) -> Outcome:
        self.held_run(session)
        entries = self.matching(session, HANDED_OUT)
        if entries:
            for entry in entries:
                session.put(entry.closed(FAILED, failure_reason=self.reason))
            session.record(session_pb2.EVENT_KIND_MESSAGES_REJECTED, context)
        return answer(session, skipped_ids=self.skipped(entries))
