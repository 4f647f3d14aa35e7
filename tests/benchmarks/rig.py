"""What every trial measures with."""

import asyncio
import statistics
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from steerq_server.testing import Database, Server

CALLERS = 64
SESSIONS = 1000
TEXT = "x" * 200


@dataclass(frozen=True)
class Rig:
    """One trial's empty database, in the Postgres that all trials share."""

    database: Database
    folder: Path
    seconds: float
    scale: float  # 1, but for a smoke run.

    def scaled(self, count):
        return max(round(count * self.scale), 2)

    @contextmanager
    def server(self, *, folding=False, **options):
        """With its default options, and no capacity, so that nothing is refused."""
        with Server(self.database, self.folder, poll_interval="1s", **options) as server:
            with server.client() as client:
                client.settings.update(max_per_session=0, auto_merge_enabled=folding)
            yield server

    async def rate(self, step, callers=CALLERS):
        """Steps a second, after a warm-up. Each caller awaits `step(caller, n)` in a loop."""
        done, running = 0, True

        async def call(caller):
            nonlocal done
            n = caller
            while running:
                await step(caller, n)
                n += callers
                done += 1

        async with asyncio.TaskGroup() as group:
            for caller in range(callers):
                group.create_task(call(caller))
            await asyncio.sleep(self.seconds / 4)
            before, began = done, perf_counter()
            await asyncio.sleep(self.seconds)
            rate = (done - before) / (perf_counter() - began)
            running = False
        return rate

    async def samples(self, step, pause=0.003):
        """What `step()` returns, one at a time, with the system left idle in between."""
        results = []
        end = perf_counter() + self.seconds * 1.25
        while perf_counter() < end or len(results) < 5:
            results.append(await step())
            await asyncio.sleep(pause)
        return results[len(results) // 5 :]


async def timed(awaitable):
    began = perf_counter()
    await awaitable
    return perf_counter() - began


def percentiles(seconds, prefix=""):
    """In milliseconds."""
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return {f"{prefix}p50": cuts[49] * 1000, f"{prefix}p99": cuts[98] * 1000}
