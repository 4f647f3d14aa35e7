"""The faults, in a seeded order. Those that have different targets overlap."""

import asyncio
import os
import random
import signal
from collections import Counter, defaultdict
from contextlib import suppress
from time import time

import psutil

from tests.faults.cluster import LEASE, WORKERS, end

SPARED = 0
"""This replica is never killed, so its memory tells of the whole run."""

# Each kind's target, and how many of it are in each shuffled round.
KINDS = {
    "kill_replica": ("replicas", 2),
    "freeze_replica": ("replicas", 2),
    "kill_worker": ("workers", 2),
    "freeze_worker": ("workers", 2),
    "kill_postgres": ("postgres", 1),
    "cut_before_commit": ("postgres", 3),
    "cut_after_commit": ("postgres", 3),
    "delay_commit": ("postgres", 3),
    "drop_replies": ("balancer", 3),
    "lose_notices": ("notices", 2),
}
_NETWORK_SECONDS = {"drop_replies": 0.25, "lose_notices": 3.0}
_INTERVAL = 1.4


class Nemesis:
    def __init__(self, cluster, seed):
        self.counts = Counter()
        self.outages = []
        self._cluster = cluster
        self._random = random.Random(seed)
        self._targets = defaultdict(asyncio.Lock)

    async def run(self, stop):
        """Inflicts every kind once, then goes on until `stop` is set. It leaves all healed."""
        async with asyncio.TaskGroup() as faults:
            for kind in self._shuffled(KINDS):
                faults.create_task(self._inflict(kind, self._dice(), stop=None))
                await asyncio.sleep(_INTERVAL)
            while not stop.is_set():
                for kind in self._shuffled(k for k, (_, n) in KINDS.items() for _ in range(n)):
                    if not stop.is_set():
                        faults.create_task(self._inflict(kind, self._dice(), stop))
                        await asyncio.sleep(_INTERVAL)

    def _shuffled(self, kinds):
        kinds = list(kinds)
        self._random.shuffle(kinds)
        return kinds

    def _dice(self):
        """A fault's own choices, which then do not depend on timing."""
        return random.Random(self._random.random())

    async def _inflict(self, kind, dice, stop):
        async with self._targets[KINDS[kind][0]]:
            if stop and stop.is_set():
                return
            if on_process := getattr(self, f"_{kind}", None):
                await on_process(dice)
            else:
                # It counts only once it has met some traffic.
                while not await self._cluster.break_network(kind, _NETWORK_SECONDS.get(kind, 0.25)):
                    if stop and stop.is_set():
                        return
            self.counts[kind] += 1

    async def _kill_replica(self, dice):
        replica = dice.choice(self._cluster.replicas[SPARED + 1 :])
        if psutil.Process(replica.pid).status() == psutil.STATUS_ZOMBIE:
            raise RuntimeError(f"A replica exited by itself:\n{replica.log[-4000:]}")
        await asyncio.to_thread(replica.kill)
        await self._cluster.restart_replica(replica)

    async def _freeze_replica(self, dice):
        # Other replicas end its runs after a lease and a half.
        await _freeze(dice.choice(self._cluster.replicas).pid, dice.uniform(0.1, 2) * LEASE)

    async def _kill_worker(self, dice):
        index = dice.randrange(WORKERS)
        await end(self._cluster.workers[index])
        await self._cluster.start_worker(index)

    async def _freeze_worker(self, dice):
        # Two pings and then a lease go by before its runs are lost.
        await _freeze(dice.choice(self._cluster.workers).pid, dice.uniform(0.5, 3) * LEASE)

    async def _kill_postgres(self, _):
        began, postmaster = time(), psutil.Process(self._cluster.postgres.pid)
        postmaster.suspend()  # So that it starts no backend that we would miss.
        for process in [*postmaster.children(), postmaster]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        await self._cluster.wait_for_postgres()
        self.outages.append((began, time()))


async def _freeze(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)
