"""Runs conversations under faults, and checks each history soon after it closes.

Only the live and the just closed histories are in memory, so a run may be as long as one likes.
"""

import asyncio
import pickle
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from traceback import format_exception

import grpc

import steerq
from tests.faults.checkers import CHECKERS
from tests.faults.cluster import Cluster
from tests.faults.conversation import Conversation
from tests.faults.history import ADMISSIONS
from tests.faults.nemesis import Nemesis
from tests.faults.outsiders import Impostor

_FLOODS, _CHATS = 16, 8
_LINGER = 10.0  # Longer than a freeze, so that a history has what a woken worker still did.
_CALL_TIMEOUT = 120.0
_WINDING_DOWN = 180.0  # Enough for a stuck session to be given up, and then reported.
_SAVED_HISTORIES = 20


@dataclass
class Report:
    seconds: float = 0.0
    accepted: int = 0
    sessions: int = 0
    faults: Counter = field(default_factory=Counter)
    work: Counter = field(default_factory=Counter)  # How often each kind of thing happened.
    broken: dict = field(default_factory=lambda: defaultdict(list))  # By promise.
    complaints: list = field(default_factory=list)
    memory: list = field(default_factory=list)  # Seconds, messages so far, each replica's MiB.


class Harness:
    """Inflicts faults for `seconds` or until `enough(report)`, but every kind at least once.

    `folder` gets the database, the logs, and the first histories that break a promise.
    """

    def __init__(self, folder, *, seed, seconds, enough):
        self.report = Report()
        self._folder = folder
        self._seed = seed
        self._seconds = seconds
        self._enough = enough
        self._cluster = Cluster(folder, seed, self._note_step)
        self._nemesis = Nemesis(self._cluster, seed)
        self._numbers = count()
        self._unchecked = {}
        self._closed = deque()
        self._revisions = {}
        self._stop_faults = asyncio.Event()
        self._stop_talking = asyncio.Event()

    async def run(self):
        began, cluster = monotonic(), self._cluster
        async with cluster:
            await cluster.start()
            self._clients = await self._connect()
            self.report.faults = self._nemesis.counts
            async with (
                asyncio.timeout(self._seconds + _WINDING_DOWN),
                asyncio.TaskGroup() as group,
            ):
                group.create_task(self._supervise())
                for script in [Conversation.flood] * _FLOODS + [Conversation.chat] * _CHATS:
                    group.create_task(self._keep_talking(script))
                await self._nemesis.run(self._stop_faults)
                self._stop_talking.set()
            await self._talk_without_notices()
            await cluster.stop_workers()
            await self._check_closed(linger=0)
            await self._check_revisions()
            self.report.complaints += cluster.complaints()
        self.report.seconds = monotonic() - began
        return self.report

    async def _connect(self):
        cluster = self._cluster
        token = cluster.database.create_token
        self._service_token = token("backend", "service")
        tokens = {
            "service": [self._service_token] * 6,
            "guest": [token("guest", "user")] * 2,
            "stranger": [token("stranger", "user")],
            "foreigner": [token("alice", "admin", "another")],
        }
        clients = {
            role: [await self._client(cluster.address, each) for each in tokens[role]]
            for role in tokens
        }
        options = ("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)
        channel = await cluster.enter_async_context(
            grpc.aio.insecure_channel(cluster.address, options)
        )
        return clients | {"impostor": [Impostor(channel, token("worker", "runtime"))]}

    async def _client(self, address, token):
        client = steerq.AsyncClient(address, token=token, timeout=_CALL_TIMEOUT)
        return await self._cluster.enter_async_context(client)

    async def _supervise(self):
        began, report = monotonic(), self.report
        while not self._stop_talking.is_set():
            elapsed = monotonic() - began
            report.memory.append((elapsed, report.accepted, self._cluster.memory()))
            if self._enough(report) or elapsed >= self._seconds:
                self._stop_faults.set()
            await self._check_closed(_LINGER)
            await asyncio.sleep(0.5)

    async def _keep_talking(self, script):
        while not self._stop_talking.is_set():
            await self._converse(script, self._clients)

    async def _converse(self, script, clients):
        session = f"{script.__name__}-{next(self._numbers)}"
        conversation = Conversation(session, clients, self._seed, self._stop_talking)
        history = self._unchecked[session] = conversation.history
        try:
            await script(conversation)
        except Exception as error:  # Such as INTERNAL, or a call that never got through.
            self.report.complaints.append(f"{session}: {''.join(format_exception(error))}")
            self._stop_faults.set()
            del self._unchecked[session]
            await self._stop_talking.wait()
            return
        self.report.accepted += len(
            {
                each.id
                for each in history.requests
                if each.operation in ADMISSIONS and not each.refusal
            }
        )
        self.report.work.update(_work(history))
        self._closed.append((monotonic(), history))

    async def _talk_without_notices(self):
        """With no notice, no fault and no other traffic, only a poll can find these sessions."""
        cluster = self._cluster
        silence = asyncio.create_task(cluster.break_network("lose_notices", 3600))
        clients = [
            await self._client(each.address, self._service_token) for each in cluster.replicas
        ]
        await asyncio.gather(
            *(self._converse(Conversation.lone_message, {"service": [each]}) for each in clients)
        )
        silence.cancel()

    def _note_step(self, session, step):
        if history := self._unchecked.get(session):
            history.steps.append(step)

    async def _check_closed(self, linger):
        while self._closed and monotonic() - self._closed[0][0] >= linger:
            history = self._unchecked.pop(self._closed.popleft()[1].session)
            history.outages = self._nemesis.outages
            self._check(history)
            await asyncio.sleep(0)

    def _check(self, history):
        report = self.report
        # An attempt held up in a frozen replica may start a run after the history has closed.
        runs = {each.run.id for each in history.events if each.run}
        steps = (
            each for each in history.steps if each.run in runs or each.began < history.closed_at
        )
        history.steps = sorted(steps, key=lambda each: each.ended)
        found = [(each.__name__, why) for each in CHECKERS for why in each(history)]
        if found and len(list(self._folder.glob("*.pickle"))) < _SAVED_HISTORIES:
            (self._folder / f"{history.session}.pickle").write_bytes(pickle.dumps(history))
        for promise, why in found:
            report.broken[promise].append(f"{history.session}: {why}")
        report.sessions += 1
        self._revisions[history.session] = history.revision

    async def _check_revisions(self):
        """No later crash may have taken back what an earlier history ended with."""
        stored = {each.id: each.revision for each in await self._clients["service"][0].sessions()}
        for session, revision in self._revisions.items():
            if stored.get(session, 0) < revision:
                why = f"{session}: it fell from revision {revision} to {stored.get(session, 0)}"
                self.report.broken["durable"].append(why)


def _work(history):
    yield from (event.kind for event in history.events)
    yield from (f"run {each.run.outcome}" for each in history.events if each.kind == "run_ended")
    yield from ("handed out again" for _, message in history.handouts() if message.attempt > 1)
    yield from ("exhaustive pull" for step in history.steps if step.exhaustive)
    yield from (f"{probe.who} {probe.result}" for probe in history.probes)
    yield from ("guest event" for _ in history.guest_events)
    yield from ["repeated request"] * (
        len(history.requests) - len({each.id for each in history.requests})
    )
