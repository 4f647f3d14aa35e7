"""Every command, in any order, with the promises checked after each step.

For a long search: STEERQ_TEST_EXAMPLES=5000 pytest tests/rules/test_model.py --timeout=0
"""

import inspect
import os
import pkgutil
from dataclasses import replace
from importlib import import_module
from itertools import count
from random import Random

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import steerq_server.rules
from steerq.v1 import queue_pb2, steering_pb2
from steerq.v1.message_pb2 import Actor, Agent, Attachment, Payload
from steerq.v1.session_pb2 import Capabilities
from steerq_server.rules import (
    admission,
    editing,
    expiry,
    lifecycle,
    limits,
    queueing,
    runs,
    steering,
    stopping,
)
from steerq_server.rules.callers import Principal, Role, as_itself
from steerq_server.rules.command import Command, Precheck
from steerq_server.rules.entry import FAILED, HANDED_OUT, PARKED, QUEUED, STEERING, WAITING, changed
from steerq_server.rules.session import Hold
from tests.rules.driver import ALICE, BACKEND, CAPABLE, KEY, RUNTIME, frame_command, handouts
from tests.rules.promises import Referee

EXAMPLES = int(os.environ.get("STEERQ_TEST_EXAMPLES", "100"))

MALLORY = Principal("token-3", "default", "mallory", Role.USER)
OTHER_RUNTIME = Principal("token-4", "default", "other", Role.RUNTIME)
SENDERS = [
    *[(BACKEND, ALICE)] * 12,
    (BACKEND, None),
    (BACKEND, Actor(user="bob")),
    (BACKEND, Actor(system="SYSTEM_WORKFLOW")),
    (RUNTIME, Actor(agent=Agent(task_id="parent"))),
    (RUNTIME, Actor(agent=Agent(task_id="sibling"))),
    (MALLORY, None),
]
OPERATORS = [*[(BACKEND, None)] * 8, *SENDERS[-3:]]
STREAMS = ["one", "two", "three"]

# Moves throw their own dice, loaded toward plausible choices, so that runs get far.
SEEDS = st.integers(0, 2**32)


class Model(RuleBasedStateMachine):
    def __init__(self, accepted):
        super().__init__()
        self.referee = Referee(stranger=MALLORY, accepted=accepted)
        self.chat, self.session = self.referee.chat, self.referee.chat.session
        self.numbers = count()
        self.requests = []
        self.frames = []
        self.handed_out = []
        self.run_ids = ["unknown"]

    def _move(self, throw, weights):
        # Hypothesis favours a few integers, which alone would mean the same few moves.
        self.dice = Random(f"{throw}/{self.session.revision}")
        for move in self.dice.choices(list(weights), list(weights.values()), k=4):
            move()

    @rule(throw=SEEDS)
    def talk(self, throw):
        self._move(throw, {self.enqueue: 3, self.steer: 5, self.append: 1, self.work: 4})

    @rule(throw=SEEDS)
    def rearrange(self, throw):
        one = [self.edit, self.merge, self.cancel, self.retry, self.promote, self.demote]
        weights = dict.fromkeys([*one, self.reorder, self.claim_parked], 1)
        self._move(throw, weights | {self.enqueue: 2, self.steer: 1, self.work: 1})

    @rule(throw=SEEDS)
    def control(self, throw):
        moves = [self.stop, self.send_now, self.switch, self.approve, self.configure, self.repeat]
        self._move(throw, dict.fromkeys(moves, 1) | {self.steer: 2, self.work: 3})

    @rule(throw=SEEDS)
    def run(self, throw):
        moves = [self.start, self.dispatch, self.attach, self.resume, self.repeat_frame]
        self._move(throw, dict.fromkeys(moves, 1) | {self.steer: 3, self.work: 8})

    @rule(throw=SEEDS)
    def suffer(self, throw):
        weights = {self.wait: 3, self.lose: 2, self.report: 3, self.delete: 0.5, self.erase: 1}
        self._move(throw, weights | {self.steer: 3, self.work: 4})

    def teardown(self):
        self.referee.check_that_the_queue_drains()

    # Choices

    def chance(self, probability):
        return self.dice.random() < probability

    def text(self):
        return f"<{next(self.numbers)}>"

    def payload(self):
        return Payload(
            content=self.text(),
            model="large" if self.chance(0.2) else "",
            attachments=[Attachment(uri="s3://photo")] * self.chance(0.1),
            kind="MESSAGE_KIND_LIFECYCLE" if self.chance(0.03) else None,
        )

    def message_id(self, *states):
        known = list(self.chat.messages.values())
        fitting = [each for each in known if each.head.state in states]
        choices = fitting if fitting and self.chance(0.9) else known
        return self.dice.choice(choices).id if choices else "unknown"

    def run_id(self):
        live = self.session.run and self.chance(0.93)
        return self.session.run.id if live else self.dice.choice(self.run_ids[-2:])

    def guard(self):
        return self.run_id() if self.chance(0.3) else ""

    def capabilities(self):
        return CAPABLE if self.chance(0.8) else Capabilities(steers=self.chance(0.5))

    # Requests

    def request(self, command_type, request_type, senders=SENDERS, **fields):
        principal, actor = self.dice.choice(senders)
        request_id = f"request-{next(self.numbers)}"
        request = request_type(session_id=KEY[1], actor=actor, request_id=request_id, **fields)
        if not principal.is_backend and isinstance(fields.get("payload"), Payload):
            request.payload.ClearField("kind")

        def build():
            return command_type(principal, changed(request))

        revision = self.session.revision
        if (outcome := self.referee.step(build())) and outcome.revision > revision:
            self.requests.append((build, outcome))

    def repeat(self):
        if self.requests:
            build, first = self.dice.choice(self.requests)
            command = build()
            self.referee.check_repeat(Precheck(command) if self.chance(0.5) else command, first)

    def enqueue(self):
        key = "status" if self.chance(0.15) else ""
        request_type = queue_pb2.EnqueueRequest
        self.request(admission.Enqueue, request_type, payload=self.payload(), coalesce_key=key)

    def append(self):
        self.request(admission.Append, queue_pb2.AppendRequest, content=self.text())

    def steer(self):
        self.request(
            steering.Steer,
            steering_pb2.SteerRequest,
            payload=self.payload(),
            urgency=self.dice.choices(steering_pb2.Urgency.values(), [1, 8, 2, 1, 2])[0],
            strict=self.chance(0.2),
            park=self.chance(0.3),
            run_id=self.guard(),
        )

    def edit(self):
        message_id = self.message_id(*WAITING)
        entry = self.chat.messages.get(message_id)
        self.request(
            editing.Edit,
            queue_pb2.EditRequest,
            message_id=message_id,
            version=entry.head.version if entry and self.chance(0.8) else 1,
            payload=self.payload(),
        )

    def merge(self):
        self.request(editing.Merge, queue_pb2.MergeRequest, message_id=self.message_id(QUEUED))

    def cancel(self):
        message_id = self.message_id(*WAITING, PARKED, FAILED)
        self.request(editing.Cancel, queue_pb2.CancelRequest, message_id=message_id)

    def retry(self):
        message_id = self.message_id(FAILED, PARKED)
        self.request(editing.Retry, queue_pb2.RetryRequest, message_id=message_id)

    def promote(self):
        self.request(
            steering.Promote,
            queue_pb2.PromoteRequest,
            message_id=self.message_id(*WAITING),
            preempt=self.chance(0.5),
            run_id=self.guard(),
        )

    def demote(self):
        self.request(steering.Demote, queue_pb2.DemoteRequest, message_id=self.message_id(STEERING))

    def reorder(self):
        ids = [entry.id for entry in self.session.scan(QUEUED)][self.chance(0.1) :]
        self.dice.shuffle(ids)
        self.request(queueing.Reorder, queue_pb2.ReorderRequest, message_ids=ids)

    def claim_parked(self):
        self.request(steering.ClaimParked, steering_pb2.ClaimParkedRequest)

    def stop(self):
        then = self.dice.choice(steering_pb2.AfterStop.values())
        self.request(stopping.StopRun, steering_pb2.StopRunRequest, then=then, run_id=self.guard())

    def send_now(self):
        ids = [self.message_id(QUEUED) for _ in range(self.dice.randrange(3))]
        request_type = queue_pb2.SendNowRequest
        self.request(stopping.SendNow, request_type, message_ids=ids, run_id=self.guard())

    def switch(self):
        name = self.dice.choice(["Clear", "Pause", "Resume", "Resume"])
        self.request(getattr(queueing, name), getattr(queue_pb2, f"{name}Request"))

    def approve(self):
        self.request(runs.ResumeRun, steering_pb2.ResumeRunRequest, OPERATORS, run_id=self.run_id())

    def configure(self):
        config = {"owner": "alice", "members": ["bob"], "parent_task_id": "parent"}
        request_type = queue_pb2.ConfigureSessionRequest
        self.request(lifecycle.Configure, request_type, OPERATORS, config=config)
        self.chat.prefer_queue = {(KEY[0], "alice")} if self.chance(0.3) else set()
        self.chat.settings = replace(
            self.chat.settings,
            auto_merge_enabled=self.chance(0.5),
            max_per_session=self.dice.choice([0, 2, 10]),
        )

    def delete(self):
        self.request(lifecycle.Delete, queue_pb2.DeleteSessionRequest, OPERATORS)
        if self.session.deleted_at:
            self.requests.clear()
            self.erase()

    # Runtimes

    def frame(self, kind, run_id=None, stream=None, **fields):
        holder = self.referee.holder
        stream = stream or (holder if holder and self.chance(0.93) else self.dice.choice(STREAMS))
        principal = OTHER_RUNTIME if self.chance(0.03) else RUNTIME
        self.frames.append(
            frame_command(kind, run_id or self.run_id(), stream, principal, **fields)
        )
        self.take(self.frames[-1])

    def take(self, command):
        if outcome := self.referee.step(command):
            self.handed_out += outcome.entries

    def repeat_frame(self):
        if self.frames:
            self.take(self.dice.choice(self.frames[-6:]))

    def new_run_id(self):
        self.run_ids.append(f"model-run-{next(self.numbers)}")
        return self.run_ids[-1]

    def work(self):
        """Whatever a runtime might do next."""
        if not self.session.run:
            weights = {self.dispatch: 3 * self.session.is_ready, self.start: 1}
        elif self.chat.run_state == "paused":
            weights = {self.resume: 1, self.approve: 2, self.dispatch: 2}
        else:
            weights = {self.pull: 5, self.report: 5, self.finish: 2.5, self.pause: 1}
        self.dice.choices(list(weights), list(weights.values()))[0]()

    def start(self):
        self.frame(
            "start",
            self.new_run_id(),
            hold_id=self.text(),
            capabilities=self.capabilities(),
            replace=self.chance(0.3),
            take_turn=self.chance(0.3),
        )

    def dispatch(self):
        hold = Hold(self.text(), RUNTIME.subject, self.dice.choice(STREAMS))
        pool = "default" if self.chance(0.95) else "other"
        self.take(runs.Dispatch(KEY, pool, self.new_run_id(), hold, self.capabilities()))

    def pull(self):
        self.frame(
            "pull",
            limit=self.dice.choice([0, 0, 1, 2]),
            include_queued=self.chance(0.25),
            final=self.chance(0.25),
        )

    def report(self):
        current = self.session.listed(*HANDED_OUT)
        entries = current if current and self.chance(0.8) else self.handed_out[-4:]
        messages = handouts(each for each in entries if self.chance(0.7))
        kind = self.dice.choices(["ack", "release", "reject"], [4, 1, 1])[0]
        self.frame(kind, messages=messages, **{"saved": self.chance(0.4)} if kind == "ack" else {})

    def pause(self):
        self.frame("pause", hold_id=self.session.hold.id)

    def resume(self):
        self.frame("resume", hold_id=self.text())

    def attach(self):
        hold_id = self.session.hold.id if self.chance(0.8) else ""
        stream, generation = self.dice.choice(STREAMS), self.dice.randrange(3)
        self.frame("attach", stream=stream, hold_id=hold_id or "wrong", generation=generation)

    def finish(self):
        outcome = self.dice.choice(["COMPLETED", "ABORTED", "FAILED", "ABANDONED", "ABANDONED"])
        self.frame("finish", outcome=f"RUN_OUTCOME_{outcome}", continue_queue=self.chance(0.5))

    # The service

    def wait(self):
        self.chat.now += self.dice.choice([limits.SECOND, limits.STOP_GRACE, limits.DAY])
        self.chat.gone_streams = set(self.dice.sample(STREAMS, 1))
        if expiry.is_due(self.session, self.chat.now):
            self.referee.step(expiry.Expire(KEY))
        self.referee.step(lifecycle.Refresh(KEY))
        self.referee.step(lifecycle.Read(KEY, as_itself(self.dice.choice([BACKEND, MALLORY]))))

    def lose(self):
        self.referee.step(expiry.LoseRun(KEY, self.dice.choice(STREAMS)))

    def erase(self):
        if self.session.deleted_at:
            self.chat.now += limits.SECOND
            retention = limits.SECOND if self.chance(0.8) else 3 * limits.SECOND
            self.referee.step(lifecycle.NoteErased(KEY, self.session.deleted_at, retention))


def all_commands():
    """Every class in the rules that can be submitted."""
    package = steerq_server.rules
    return {
        each
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for _, each in inspect.getmembers(import_module(module.name), inspect.isclass)
        if issubclass(each, Command) and not inspect.isabstract(each)
    }


def test_every_command_keeps_the_promises():
    accepted = set()
    search = settings(
        max_examples=EXAMPLES,
        stateful_step_count=30,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(1)(lambda: Model(accepted)), settings=search)
    assert all_commands() - accepted == set(), "The model must get each command accepted."
