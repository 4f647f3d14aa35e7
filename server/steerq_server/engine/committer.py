"""The one path of every change: gathers commands into batches, for the lanes to carry out.

There is no timer. A lone command goes at once, and those that arrive during a commit make up the
next. A session is in at most one batch at a time, which is what keeps its commands in order.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVarTuple

import structlog

from steerq_server.engine import metrics
from steerq_server.engine.backlog import Backlog, Batch, Job, Result
from steerq_server.engine.cache import SessionCache
from steerq_server.engine.facts import Facts
from steerq_server.engine.lane import Lane, Unsettled
from steerq_server.rules.command import Command
from steerq_server.rules.context import Outcome
from steerq_server.rules.errors import Refusal, internal, unavailable
from steerq_server.rules.session import Change, Session
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.database import Conflict, DatabaseLost
from steerq_server.store.reading import Rewound

log = structlog.get_logger()

# Told of each session that a batch read, after its commands have been answered.
Observer = Callable[[Session, Sequence[Change]], None]
# Shown each session that a batch has changed, and may give a command for the same write.
FollowUp = Callable[[Session], Job | None]

# With two, one batch is read and decided while the other waits for the disk.
_LANES = 2
# A batch has a fixed cost of several commands, so fewer than this wait for the lane that is busy.
_WORTH_A_LANE = 24
# gRPC hands over new calls one at a time, each some turns of the event loop after the last. The
# fuller the last batch, the likelier another call: a lane waits this many for each session it had.
_TURNS_TO_ARRIVE = 6
_Ts = TypeVarTuple("_Ts")


class Committer:
    def __init__(
        self,
        address: DatabaseAddress,
        facts: Facts,
        observer: Observer,
        follow_up: FollowUp,
        *,
        max_backlog: int,
        cache_bytes: int,
    ) -> None:
        self.backlog = Backlog(max_backlog)
        self._follow_up = follow_up
        self._observer = observer
        self._cache = SessionCache(cache_bytes)
        self._lanes = [
            Lane(address, self._cache, facts, self._next_job, self._answer, contested=contested)
            for contested in [False] * _LANES + [True]
        ]
        self._sleeping: dict[bool, list[asyncio.Future[None]]] = {False: [], True: []}
        self._waking = False
        self._closing = False
        self._idle = asyncio.Event()

    @property
    def is_closing(self) -> bool:
        return self._closing

    def submit(self, command: Command, done: Callable[[Result], None] = lambda _: None) -> None:
        """`done` is called exactly once, in the session's order, and must not block."""
        if self._closing:
            done(shutting_down())
            return
        self.backlog.add(Job(command, done))
        if not self._waking:
            self._wake_if_worthwhile()

    async def execute(self, command: Command) -> Outcome:
        (result,) = await self.execute_all([command])
        if isinstance(result, Refusal):
            raise result
        return result

    async def execute_all(self, commands: Sequence[Command]) -> list[Result]:
        """Submits them in order. Cancelling the wait does not withdraw them."""
        self.backlog.check_room()
        results: list[Any] = [None] * len(commands)
        remaining = len(commands)
        finished = asyncio.Event()

        def collect(index: int, result: Result) -> None:
            nonlocal remaining
            results[index] = result
            remaining -= 1
            if not remaining:
                # A turn later, so that the runtime hears of a steer before its sender does.
                asyncio.get_running_loop().call_soon(finished.set)

        for index, command in enumerate(commands):
            self.submit(command, partial(collect, index))
        if commands:
            await finished.wait()
        return results

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as lanes:
                for lane in self._lanes:
                    lanes.create_task(self._work(lane))
        finally:
            for lane in self._lanes:
                await lane.close()

    async def finish(self) -> None:
        """Takes no more commands, and answers those that it has."""
        self._closing = True
        while not self.backlog.is_idle:
            self._idle.clear()
            await self._idle.wait()

    def _wake_if_worthwhile(self) -> None:
        if len(self._sleeping[False]) == _LANES or len(self.backlog) >= _WORTH_A_LANE:
            self._waking = self._wake(contested=False)

    def _wake(self, *, contested: bool) -> bool:
        if sleeping := self._sleeping[contested]:
            sleeper = sleeping.pop()
            if not sleeper.done():
                sleeper.set_result(None)
                return True
        return False

    async def _work(self, lane: Lane) -> None:
        while True:
            if batch := self.backlog.gather(contested=lane.contested):
                if self.backlog and not self._waking:
                    self._wake_if_worthwhile()
                load = min(len(batch), _WORTH_A_LANE)
                await self._process(lane, batch)
                if lane.contested:
                    self._wake(contested=False)
                elif self.backlog:
                    await self._let_calls_in(load * _TURNS_TO_ARRIVE)
                continue
            self._idle.set()
            sleeper = asyncio.get_running_loop().create_future()
            self._sleeping[lane.contested].append(sleeper)
            await sleeper
            self._waking = self._waking and lane.contested

    async def _let_calls_in(self, patience: int) -> None:
        """Under load, takes in the calls that gRPC already has, so that they share a batch."""
        seen = quiet_turns = 0
        while 0 < len(self.backlog) < _WORTH_A_LANE and quiet_turns < patience:
            quiet_turns = quiet_turns + 1 if len(self.backlog) == seen else 0
            seen = len(self.backlog)
            await asyncio.sleep(0)

    async def _process(self, lane: Lane, batch: Batch) -> None:
        """Sessions that the lane leaves unanswered go back to wait, or are refused."""
        try:
            await lane.carry_out(batch)
        except (DatabaseLost, Conflict, Unsettled) as error:
            log.warning("commands failed for want of the database", cause=str(error))
            error.__traceback__ = None  # It is in a cycle with the retries, and holds the commands.
            # Those behind them fail too, or a sender's retry would land after its next message.
            # Other sessions do so only in an outage, where waiting their turn would be in vain.
            behind = self.backlog.drain(None if isinstance(error, DatabaseLost) else batch)
            jobs = [job for each in batch.values() for job in each] + behind
            for key in batch:
                self.backlog.finish(key)
            for job in jobs:
                _tell(job.done, database_unavailable())
            return
        except Rewound:
            log.warning("the database has gone back in time; dropping the cache")
            self._cache.clear()
        except Exception as error:
            self._split(batch, error)
        else:
            for jobs in batch.values():
                jobs[0].losses += 1
        for key, jobs in batch.items():
            self.backlog.put_back(key, jobs)
        if batch:
            metrics.RETRIES.labels("redecided").inc(len(batch))
            self._wake(contested=True)

    def _split(self, batch: Batch, error: Exception) -> None:
        """Its commands go again one by one, and one that fails alone twice is refused."""
        jobs = [job for each in batch.values() for job in each]
        alone = len(jobs) == 1
        for job in jobs:
            job.failures = max(job.failures, 1) + alone
        if not alone:
            return
        (job,) = jobs
        tenant, session_id = job.command.key
        about = log.bind(tenant=tenant, session=session_id, command=type(job.command).__name__)
        if job.failures > 2:
            about.error("a command failed", exc_info=error)
            self.backlog.finish(batch.popitem()[0])
            _tell(job.done, internal())
        elif job.command.give_up_folding():
            about.warning("a write failed; trying again without folding", cause=str(error))

    def _next_job(self, session: Session) -> Job | None:
        return None if self._closing else self._follow_up(session)

    def _answer(
        self, session: Session, changes: Sequence[Change], answers: Iterable[tuple[Job, Result]]
    ) -> None:
        self.backlog.finish(session.key)
        for job, result in answers:
            _tell(job.done, result)
        _tell(self._observer, session, changes)


def _tell(callback: Callable[[*_Ts], None], *arguments: *_Ts) -> None:
    """Its failure must not pass for the batch's, or what has committed would be decided again."""
    try:
        callback(*arguments)
    except Exception:
        log.exception("a command's result could not be passed on")


def database_unavailable() -> Refusal:
    return unavailable("The server cannot reach its database.")


def shutting_down() -> Refusal:
    return unavailable("The server is shutting down.")
