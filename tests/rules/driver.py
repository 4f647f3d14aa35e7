"""One session, driven through the rules as the engine drives it, with no database."""

from contextlib import contextmanager
from itertools import count

import pytest

from steerq.v1 import frames_pb2, queue_pb2, steering_pb2
from steerq.v1.message_pb2 import Actor, Payload
from steerq.v1.session_pb2 import Capabilities, EventKind, RunState
from steerq_server.rules import admission, limits, runs, steering, stopping
from steerq_server.rules.callers import Principal, Role
from steerq_server.rules.context import Context
from steerq_server.rules.entry import OPEN, QUEUED, state_name
from steerq_server.rules.errors import Refusal
from steerq_server.rules.expiry import Expire, LoseRun, is_due
from steerq_server.rules.lifecycle import Refresh
from steerq_server.rules.protocol import command_for
from steerq_server.rules.session import Hold, Session
from steerq_server.rules.settings import Settings

KEY = ("default", "chat")
BACKEND = Principal("token-1", "default", "backend", Role.SERVICE)
RUNTIME = Principal("token-2", "default", "worker", Role.RUNTIME)
ALICE = Actor(user="alice")
CAPABLE = Capabilities(steers=True, attachments=True, preemption=True)


@contextmanager
def refused(reason):
    with pytest.raises(Refusal) as caught:
        yield caught
    assert caught.value.reason == reason


def texts(entries):
    return [entry.payload.content for entry in entries]


def handouts(entries):
    return [frames_pb2.Handout(message_id=each.id, attempt=each.head.attempt) for each in entries]


def frame_command(kind, run_id, stream, principal=RUNTIME, **fields):
    frame = frames_pb2.RuntimeFrame(number=1, session_id=KEY[1], run_id=run_id, **{kind: fields})
    return command_for(principal, stream, frame)


class Driver:
    def __init__(self, **settings):
        self.session = Session(KEY)
        self.now = 1000 * limits.DAY
        self.settings = Settings(**{"auto_merge_enabled": False} | settings)
        self.receipts = {}
        self.finals = {}
        self.gone_streams = set()
        self.prefer_queue = set()
        self.changes = []
        self.run_id = ""
        self._run_numbers = count(1)

    def context(self):
        return Context(
            self.now,
            self.settings,
            dict(self.receipts),
            dict(self.finals),
            prefer_queue=self.prefer_queue,
            gone_streams=self.gone_streams,
        )

    def apply(self, command):
        context = self.context()
        if is_due(self.session, self.now):
            Expire(KEY).apply(self.session, context)
        try:
            return command.apply(self.session, context)
        finally:
            self.commit()

    def commit(self):
        changes = self.session.commit()
        for change in changes:
            if change.receipt:
                self.receipts[KEY, change.receipt.key] = change.receipt
            for entry in change.entries:
                self.finals.pop((KEY, entry.id), None)
                if entry.head.state not in OPEN:
                    self.finals[KEY, entry.id] = entry
        self.changes += changes
        return changes

    def wait(self, microseconds):
        self.now += microseconds
        self.apply(Refresh(KEY))

    # Senders

    def request(self, command_type, request_type, actor=ALICE, **fields):
        request = request_type(session_id=KEY[1], actor=actor, **fields)
        return self.apply(command_type(BACKEND, request))

    def enqueue(self, text, **payload):
        payload = Payload(content=text, **payload)
        return self.request(admission.Enqueue, queue_pb2.EnqueueRequest, payload=payload).entries[0]

    def steer(self, text, urgency="boundary", attachments=(), **fields):
        return self.request(
            steering.Steer,
            steering_pb2.SteerRequest,
            payload=Payload(content=text, attachments=attachments),
            urgency=f"URGENCY_{urgency.upper()}",
            **fields,
        )

    def stop(self, then="hold", **fields):
        then = f"AFTER_STOP_{then.upper()}"
        request_type = steering_pb2.StopRunRequest
        return self.request(stopping.StopRun, request_type, actor=None, then=then, **fields)

    def send_now(self, *entries, **fields):
        ids = [entry.id for entry in entries]
        return self.request(stopping.SendNow, queue_pb2.SendNowRequest, message_ids=ids, **fields)

    # The runtime

    def frame(self, kind, stream="stream", run_id=None, **fields):
        return self.apply(frame_command(kind, run_id or self.run_id, stream, **fields))

    def start(self, capabilities=CAPABLE, **fields):
        run_id = f"run-{next(self._run_numbers)}"
        outcome = self.frame(
            "start", run_id=run_id, hold_id="hold", capabilities=capabilities, **fields
        )
        self.run_id = run_id
        return outcome.entries

    def take_turn(self):
        run_id, hold = f"run-{next(self._run_numbers)}", Hold("hold", RUNTIME.subject, "stream")
        outcome = self.apply(runs.Dispatch(KEY, "default", run_id, hold, CAPABLE))
        self.run_id = outcome.reply.run.id
        return outcome.entries

    def pull(self, **fields):
        return self.frame("pull", **fields).entries

    def ack(self, entries, **fields):
        return self.frame("ack", messages=handouts(entries), **fields).reply

    def release(self, entries):
        return self.frame("release", messages=handouts(entries)).reply

    def finish(self, outcome="completed", **fields):
        return self.frame("finish", outcome=f"RUN_OUTCOME_{outcome.upper()}", **fields).reply

    def lose(self):
        self.apply(LoseRun(KEY, "stream"))

    # What a watcher sees

    @property
    def messages(self):
        return {entry.id: entry for entry in self.finals.values()} | self.session.entries

    @property
    def queue(self):
        """Each queued text, with its mark if it has one."""
        return [
            entry.payload.content + " (held)" * entry.head.held + " (now)" * entry.head.send_now
            for entry in self.session.scan(QUEUED)
        ]

    @property
    def run_state(self):
        run = self.session.run
        return run and RunState.Name(run.state).removeprefix("RUN_STATE_").lower()

    @property
    def last_event(self):
        return self.changes[-1].event

    @property
    def last_cause(self):
        return EventKind.Name(self.last_event.kind).removeprefix("EVENT_KIND_").lower()

    def head(self, text):
        (entry,) = (each for each in self.messages.values() if each.payload.content == text)
        return entry.head

    def state(self, text):
        return state_name(self.head(text).state)
