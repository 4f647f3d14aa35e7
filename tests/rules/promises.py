"""Applies commands to a session, and checks each promise that the rules alone can keep."""

import re
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from steerq.v1 import queue_pb2, session_pb2
from steerq.v1.session_pb2 import RUN_STATE_ENDED, RUN_STATE_PAUSED, RUN_STATE_STOPPING
from steerq_server.rules import admission, delivery, editing, lifecycle, queueing, runs, steering
from steerq_server.rules.callers import as_itself
from steerq_server.rules.command import Command
from steerq_server.rules.context import Outcome
from steerq_server.rules.entry import (
    CANCELLED,
    CLAIMED,
    DELIVERED,
    FAILED,
    FOLDED,
    HANDED_OUT,
    OPEN,
    PARKED,
    QUEUED,
    STEERING,
    WAITING,
    Body,
)
from steerq_server.rules.errors import Refusal
from steerq_server.rules.expiry import LoseRun
from steerq_server.rules.frames import Frame
from steerq_server.rules.session import DEFAULT_CONFIG
from tests.rules.driver import BACKEND, KEY, Driver

TAKES_HOLD = (runs.Start, runs.Dispatch, runs.ResumeHere, runs.Attach)
REPORTS = (delivery.Ack, delivery.Release, delivery.Reject)


class Step(NamedTuple):
    command: Command
    outcome: Outcome | None  # None if it was refused.
    changes: list
    before: dict  # Every message, by id.
    after: dict
    run: session_pb2.Run | None  # As it was before.


def listed(messages, state):
    entries = (entry for entry in messages.values() if entry.head.state == state)
    return sorted(entries, key=lambda entry: entry.head.position)


def ids(entries):
    return [entry.id for entry in entries]


def words(text):
    """Each text that is sent is one unique word, in angle brackets."""
    return re.findall(r"<\d+>", text)


def fingerprint(session):
    """All that it holds, in a form that no later change can reach."""
    state = dict(vars(session), _order=None, entries=None)
    for name in ("config", "run"):
        state[name] = state[name] and state[name].SerializeToString(deterministic=True)
    for name in ("changes", "_journal", "_touched", "_pieces"):
        state[name] = len(state[name])
    entries = [
        (each.head.SerializeToString(), each.body) for of in OPEN for each in session.scan(of)
    ]
    return state, entries, sorted(session.entries)


class Referee:
    def __init__(self, stranger, accepted):
        self.chat = Driver(auto_merge_enabled=True)
        self.session = self.chat.session
        self.holder = ""
        self._hold = None
        self._stranger = stranger
        self._accepted = accepted
        self._said = set()
        self._run_ids = set()
        self._steer_order = {}
        self._handed_out = {}
        self._stored = {}
        self._watched = session_pb2.Session(id=KEY[1], config=DEFAULT_CONFIG)
        self._watched_messages = {}

    def step(self, command):
        before, run = self.chat.messages, self.session.run
        outcome = self._decide_twice(command)
        step = Step(command, outcome, self.chat.commit(), before, self.chat.messages, run)
        if outcome:
            self._accepted.add(type(command))
        self.accounted(step)
        self.durable(step)
        self.once(step)
        self.ordered(step)
        self.prompt(step)
        self.fenced(step)
        self.unstuck()
        self.gapless(step)
        self.private(step)
        return outcome

    def _decide_twice(self, command):
        """As when a write loses a race: it is taken back, and decided again."""
        untouched, mark = fingerprint(self.session), self.session.mark()
        try:
            command.apply(self.session, self.chat.context())
        except Refusal:
            assert fingerprint(self.session) == untouched, "A refusal changed the session."
            return None
        decided = fingerprint(self.session)
        assert decided == untouched or self.session.changes, "A change made no revision."
        self.session.rollback(mark)
        assert fingerprint(self.session) == untouched, "Rollback did not restore the session."
        outcome = command.apply(self.session, self.chat.context())
        assert fingerprint(self.session) == decided, "The second decision differed."
        return outcome

    def accounted(self, step):
        command, outcome = step.command, step.outcome
        if outcome and step.changes and isinstance(command, admission.PayloadRequest):
            if outcome.coalesced or isinstance(command, editing.Edit):
                self._said -= set(words(step.before[outcome.entries[0].id].payload.content))
            self._said |= set(words(command.payload.content))
        kept = " ".join(e.payload.content for e in step.after.values() if e.head.state != FOLDED)
        assert Counter(words(kept)) == Counter(self._said)

        assert not self.session.entries.keys() & {key[1] for key in self.chat.finals}
        for old in step.before.values():
            new = step.after[old.id]
            if old.head.state not in OPEN and new is not old:
                assert old.head.state == FAILED
                assert isinstance(command, editing.Retry | editing.Cancel)
            if new.head.state in (DELIVERED, FAILED):
                assert new.head.attempt > 0
        for entry in self.session.listed(STEERING, *HANDED_OUT):
            assert entry.head.run_id == self.session.run.id

    def durable(self, step):
        """What the store is given adds up to what the session holds."""
        for change in step.changes:
            for entry, addition in change.pieces:
                earlier = self._stored[entry.id] if addition else []
                self._stored[entry.id] = [*earlier, addition or entry.body.encoded]
            for entry in change.entries:
                assert Body.from_pieces(self._stored[entry.id]).decode() == entry.body.decode()

    def once(self, step):
        for new in step.after.values():
            old = step.before.get(new.id)
            if old and new.head.attempt != old.head.attempt:
                assert new.head.attempt == old.head.attempt + 1 <= new.head.max_attempts
                assert old.head.state in WAITING or step.changes[0].event.HasField("ending")
                assert new.head.state == CLAIMED
                assert new in step.outcome.entries
                self._handed_out.setdefault(new.id, new.body)
            elif new.head.state == CLAIMED:
                assert old.head.state == CLAIMED
            assert new.body == self._handed_out.get(new.id, new.body)
        if isinstance(step.command, REPORTS) and step.changes:
            for entry in step.changes[0].entries:
                assert entry.head.attempt == step.command.handouts[entry.id].attempt

    def check_repeat(self, command, first):
        revision = self.session.revision
        again = self.step(command)
        assert self.session.revision == revision
        assert again == replace(first, replayed=True)

    def ordered(self, step):
        command, outcome = step.command, step.outcome
        was, now = ids(listed(step.before, QUEUED)), ids(listed(step.after, QUEUED))
        stayed = [each for each in was if each in now]
        came = [each for each in now if each not in was]
        endings = [each.event.ending for each in step.changes if each.event.HasField("ending")]
        if outcome and step.changes and isinstance(command, queueing.Reorder):
            assert now == list(command.request.message_ids)
        elif endings:
            returned = [*endings[0].sent_back_ids, *endings[0].left_over_ids]
            admitted = [each for each in came if each not in step.before]
            assert now == [each for each in returned if each in now] + stayed + admitted
            left_over = list(endings[0].left_over_ids)
            assert left_over == sorted(left_over, key=self._steer_order.get)
        elif isinstance(command, editing.Retry | delivery.Release):
            assert now == came + stayed
        else:
            assert now == stayed + came

        # A steer takes its place as it joins the run, and keeps it however often it is released.
        for entry in self.session.listed(STEERING, *HANDED_OUT):
            old = step.before.get(entry.id)
            if not old or old.head.state == QUEUED:
                self._steer_order[entry.id] = max(self._steer_order.values(), default=0) + 1
        waiting = ids(self.session.scan(STEERING))
        assert waiting == sorted(waiting, key=self._steer_order.get)

        began = outcome and not step.run and isinstance(command, runs.Start | runs.Dispatch)
        if began and outcome.entries:
            queue = listed(step.before, QUEUED)
            urgent = sorted(entry.id for entry in queue if entry.head.send_now)
            first = [entry.id for entry in queue if not (entry.head.held or self.session.paused)]
            assert ids(outcome.entries) == (urgent or first[:1])

    def prompt(self, step):
        if step.outcome and isinstance(step.command, delivery.Pull):
            pull, pulled = step.command.frame.pull, ids(step.outcome.entries)
            waiting = ids(listed(step.before, STEERING))[: pull.limit or None]
            if step.run.state == RUN_STATE_STOPPING:
                assert pulled == []
            elif pull.include_queued:
                assert pulled[: len(waiting)] == waiting
                assert not any(step.before[each].head.held for each in pulled)
            else:
                assert pulled == waiting

    def fenced(self, step):
        command, run = step.command, self.session.run
        if isinstance(command, LoseRun):
            assert bool(step.changes) == (command.stream == self.holder)
        elif step.outcome and isinstance(command, TAKES_HOLD):
            if self.holder and step.run.id == run.id:  # It moved, without a pause.
                assert (command.hold.id, command.hold.subject) == (
                    self._hold.id,
                    self._hold.subject,
                )
                assert command.hold.generation >= self._hold.generation
            self.holder, self._hold = command.hold.stream, command.hold
        elif isinstance(command, Frame) and step.changes:
            holds = step.run and (step.run.id, self.holder) == (command.run_id, command.stream)
            if not holds:  # The one exception: a late saved ack of messages that are waiting.
                assert command.frame.ack.saved
                assert run is step.run
                for entry in step.changes[0].entries:
                    assert step.before[entry.id].head.state in WAITING
                    assert entry.head.state == DELIVERED
        if not run or run.state == RUN_STATE_PAUSED:
            self.holder = ""
        assert self.session.hold.stream == self.holder

        if run and not (step.run and step.run.id == run.id):
            assert run.id not in self._run_ids
            self._run_ids.add(run.id)
            assert not step.run or step.changes[0].event.run.state == RUN_STATE_ENDED

    def unstuck(self):
        """Workers and the clock find a session by what it stores, so that must be right."""
        session, run = self.session, self.session.run
        queue = [entry.head for entry in session.scan(QUEUED)]
        has_turn = any(each.send_now or not (each.held or session.paused) for each in queue)
        assert bool(session.ready_since) == (run.resume_offered if run else has_turn)
        assert not any(each.send_now and each.held for each in queue)
        assert session.runnable_count == sum(not each.held for each in queue)
        assert session.open_bytes == sum(each.body.size for each in session.entries.values())

        deadlines = [entry.head.expires_at for entry in session.scan(PARKED)]
        if run and run.state in (RUN_STATE_PAUSED, RUN_STATE_STOPPING):
            deadlines.append(run.deadline)
        if not session.deleted_at:
            times = [each.ToMicroseconds() for each in deadlines]
            assert all(times)
            assert session.due_at == min(times, default=0)

    def check_that_the_queue_drains(self):
        if self.session.deleted_at:
            return
        self.chat.start(replace=True)
        self.chat.finish()
        self.chat.request(queueing.Resume, queue_pb2.ResumeRequest, actor=None)
        for _ in range(self.session.count(QUEUED)):
            if self.session.ready_since:
                self.chat.take_turn()
                self.chat.finish()
        assert self.session.listed(*WAITING, *HANDED_OUT) == []

    def gapless(self, step):
        """A watcher that applies each event as the protos say has what a read returns."""
        watched, messages = self._watched, self._watched_messages
        for change in step.changes:
            event = change.event
            assert event.revision == watched.revision + 1
            watched.revision, watched.paused = event.revision, event.paused
            if event.HasField("config"):
                watched.config.CopyFrom(event.config)
            if event.HasField("run"):
                watched.run.CopyFrom(event.run)
            if watched.run.state == RUN_STATE_ENDED:
                watched.ClearField("run")
            if event.kind == session_pb2.EVENT_KIND_SESSION_DELETED:
                watched.config.CopyFrom(DEFAULT_CONFIG)  # The watch ends, and another begins.
                assert all(entry.head.state == CANCELLED for entry in change.entries)
            messages |= {
                each.id: each._replace(head=deepcopy(each.head)) for each in change.entries
            }
        if not self.session.deleted_at:
            read = self._read(BACKEND)
            watched.capacity = self.chat.settings.max_per_session
            assert read.session == watched
            assert read.entries == [each for state in OPEN for each in listed(messages, state)]

    def private(self, step):
        caller = getattr(step.command, "caller", None)
        if caller and caller.principal is self._stranger:
            assert not step.changes
            assert not step.outcome or isinstance(step.command, lifecycle.Read)
        if step.outcome and isinstance(step.command, steering.ClaimParked):
            assert all(each.head.queued_by == caller.name for each in step.outcome.entries)
        with suppress(Refusal):
            read = self._read(self._stranger)
            assert (read.entries, read.revision, read.session.HasField("run")) == ([], 0, False)

    def _read(self, principal):
        return lifecycle.Read(KEY, as_itself(principal)).apply(self.session, self.chat.context())
