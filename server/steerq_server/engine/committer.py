"""The one path of every change: gather, read, decide, write, and only then answer.

There is no timer. A lone command goes at once, and those that arrive during a commit make up the
next. A session is in at most one batch at a time, which is what keeps its commands in order.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar, TypeVarTuple

import structlog
from tenacity import (
    AsyncRetrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_random_exponential,
)

from steerq_server.engine import metrics
from steerq_server.engine.backlog import Backlog, Batch, Job, Result
from steerq_server.engine.cache import CachedSession, SessionCache
from steerq_server.engine.facts import Facts
from steerq_server.rules.command import Command
from steerq_server.rules.context import Context, Key, Outcome
from steerq_server.rules.errors import Refusal, internal, unavailable
from steerq_server.rules.expiry import Expire, is_due
from steerq_server.rules.session import Change, Mark, Session
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.database import Conflict, DatabaseLost, Link, StatementFailed
from steerq_server.store.reading import Rewound
from steerq_server.store.writing import Assumed, Write, lock_session

log = structlog.get_logger()

# Told of each session that a batch read, after its commands have been answered.
Observer = Callable[[Session, Sequence[Change]], None]

# With two, one batch is read and decided while the other waits for the disk.
_LANES = 2
# A batch has a fixed cost of several commands, so fewer than this wait for the lane that is busy.
_WORTH_A_LANE = 24
# gRPC hands over new calls one for each turn of the event loop, and each takes a few to get here.
_TURNS_TO_ARRIVE = 8
_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")


class _Lane(NamedTuple):
    reader: Link
    writer: Link
    contested: bool  # It takes one session at a time, and locks it first.


class _Decided(NamedTuple):
    session: CachedSession
    before: Mark
    results: list[Result]


class Committer:
    def __init__(
        self,
        address: DatabaseAddress,
        facts: Facts,
        observer: Observer,
        *,
        max_backlog: int,
        cache_bytes: int,
    ) -> None:
        self.backlog = Backlog(max_backlog)
        # Given a session that a batch has made ready and its pool, so that one write does both.
        self.turn_for: Callable[[Key, str], Job | None] = lambda _key, _pool: None
        self._facts = facts
        self._observer = observer
        self._cache = SessionCache(cache_bytes)
        self._lanes = [
            _Lane(
                # After a failover, the same revision may stand for other content.
                Link(address, hot=True, on_connect=self._cache.clear),
                Link(address, hot=True, on_connect=self._cache.clear, isolation="serializable"),
                contested,
            )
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
        results: dict[int, Result] = {}
        finished = asyncio.get_running_loop().create_future()

        def collector(index: int) -> Callable[[Result], None]:
            def collect(result: Result) -> None:
                results[index] = result
                if len(results) == len(commands) and not finished.done():
                    finished.set_result(None)

            return collect

        for index, command in enumerate(commands):
            self.submit(command, collector(index))
        if commands:
            await finished
        return [results[index] for index in range(len(commands))]

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as lanes:
                for lane in self._lanes:
                    lanes.create_task(self._work(lane))
        finally:
            for lane in self._lanes:
                await lane.reader.close()
                await lane.writer.close()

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

    async def _work(self, lane: _Lane) -> None:
        while True:
            if batch := self.backlog.gather(contested=lane.contested):
                if self.backlog and not self._waking:
                    self._wake_if_worthwhile()
                await self._process(lane, batch)
                if lane.contested:
                    self._wake(contested=False)
                elif self.backlog:
                    await self._let_calls_in()
                continue
            self._idle.set()
            sleeper = asyncio.get_running_loop().create_future()
            self._sleeping[lane.contested].append(sleeper)
            await sleeper
            self._waking = self._waking and lane.contested

    async def _let_calls_in(self) -> None:
        """Under load, takes in the calls that gRPC already has, so that they share a batch."""
        seen = quiet_turns = 0
        while 0 < len(self.backlog) < _WORTH_A_LANE and quiet_turns < _TURNS_TO_ARRIVE:
            quiet_turns = quiet_turns + 1 if len(self.backlog) == seen else 0
            seen = len(self.backlog)
            await asyncio.sleep(0)

    async def _process(self, lane: _Lane, batch: Batch) -> None:
        """Each session leaves `batch` when it is answered. What remains goes back to wait."""
        attempt = self._attempt_locked if lane.contested else self._attempt
        try:
            await _retried(lambda: attempt(lane, batch))
        except (DatabaseLost, Conflict, _Unsettled) as error:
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

    async def _attempt_locked(self, lane: _Lane, batch: Batch) -> None:
        # The reader holds the lock, so that the writer's snapshot is taken after it was granted.
        if batch:
            async with lane.reader.transaction():
                await lock_session(lane.reader, next(iter(batch)))
                await self._attempt(lane, batch)

    async def _attempt(self, lane: _Lane, batch: Batch) -> None:
        metrics.BATCH_SIZE.observe(sum(map(len, batch.values())))
        # Connecting empties the cache, so it comes before anything is taken from there.
        await lane.reader.connect()
        await lane.writer.connect()
        sessions = [self._cache.take(key) for key in batch]
        if not lane.contested and (assumption := self._facts.assume(batch, sessions)):
            await self._attempt_unread(lane, batch, sessions, *assumption)
            if not batch:
                return
            sessions = [self._cache.take(key) for key in batch]
        context, behind = await self._facts.read(lane.reader, batch, sessions)

        changed = []
        for session in sessions:
            if session.key in behind:
                self._cache.keep(session)
                continue
            decided = self._decide(session, batch[session.key], context)
            if session.changes:
                changed.append(decided)
            else:
                self._answer(decided, batch)
        await self._commit(lane, batch, changed, context.now)

    async def _attempt_unread(
        self,
        lane: _Lane,
        batch: Batch,
        sessions: list[CachedSession],
        context: Context,
        assumed: Assumed,
    ) -> None:
        """Saves the read, by letting the write check what it would have found.

        Only a write proves anything, so a session with nothing to write is left for the read, as
        is one with a request id that left no receipt, which might have been a replay.
        """
        changed = []
        for session in sessions:
            jobs = batch[session.key]
            decided = self._decide(session, jobs, context)
            keys = (job.command.receipt_key for job in jobs)
            if session.changes and all(
                (session.key, key) in context.receipts for key in keys if key
            ):
                changed.append(decided)
            else:
                self._undo(decided)
        try:
            await self._commit(lane, batch, changed, context.now, assumed)
        except StatementFailed:  # Most likely a replay.
            for decided in changed:
                self._undo(decided)

    def _decide(self, session: CachedSession, jobs: list[Job], context: Context) -> _Decided:
        before = session.mark()
        if is_due(session, context.now):
            Expire(session.key).apply(session, context)
        results = [_apply(job, session, context) for job in jobs]
        may_dispatch = session.ready_since and session.changes and not jobs[0].failures
        if may_dispatch and (turn := self.turn_for(session.key, session.config.pool)):
            jobs.append(turn)
            results.append(_apply(turn, session, context))
        return _Decided(session, before, results)

    async def _commit(
        self,
        lane: _Lane,
        batch: Batch,
        changed: list[_Decided],
        now: int,
        assumed: Assumed | None = None,
    ) -> None:
        if changed:
            won = await self._write(lane, Write([each.session for each in changed], now, assumed))
            for decided in changed:
                if decided.session.key in won:
                    self._answer(decided, batch)
                else:
                    self._undo(decided)

    def _undo(self, decided: _Decided) -> None:
        decided.session.rollback(decided.before)
        self._cache.keep(decided.session)

    async def _write(self, lane: _Lane, write: Write) -> set[Key]:
        metrics.TRANSACTIONS.inc()
        try:
            return await write.send(lane.writer, try_locks=not lane.contested)
        except Conflict:
            metrics.RETRIES.labels("aborted").inc()
            if lane.contested:
                raise
            return set()
        except DatabaseLost:
            metrics.RETRIES.labels("unsettled").inc()
        try:
            return await _retried(lambda: write.settle(lane.writer))
        except Exception as error:
            raise _Unsettled(str(error)) from None

    def _answer(self, decided: _Decided, batch: Batch) -> None:
        session = decided.session
        changes = session.commit()
        self._cache.keep(session)
        jobs = batch.pop(session.key)
        self.backlog.finish(session.key)
        for job, result in zip(jobs, decided.results, strict=True):
            _tell(job.done, result)
        _tell(self._observer, session, changes)


class _Unsettled(Exception):
    """A write may or may not have committed, so its commands must not be decided again."""


def _tell(callback: Callable[[*_Ts], None], *arguments: *_Ts) -> None:
    """Its failure must not pass for the batch's, or what has committed would be decided again."""
    try:
        callback(*arguments)
    except Exception:
        log.exception("a command's result could not be passed on")


def _apply(job: Job, session: Session, context: Context) -> Result:
    try:
        return job.command.apply(session, context)
    except Refusal as refusal:
        return refusal.with_traceback(None)


async def _retried(action: Callable[[], Awaitable[_T]]) -> _T:
    """Long enough to ride out a broken connection, and short enough to fail fast in an outage."""
    try:
        return await action()
    except (DatabaseLost, Conflict):
        metrics.RETRIES.labels("repeated").inc()
    retrying = AsyncRetrying(
        retry=retry_if_exception_type((DatabaseLost, Conflict)),
        wait=wait_random_exponential(multiplier=0.02, max=0.2),
        stop=stop_after_attempt(5) | stop_after_delay(4),
        reraise=True,
    )

    async def again() -> _T:
        return await action()

    return await retrying(again)


def database_unavailable() -> Refusal:
    return unavailable("The server cannot reach its database.")


def shutting_down() -> Refusal:
    return unavailable("The server is shutting down.")
