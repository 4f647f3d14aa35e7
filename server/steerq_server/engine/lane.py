"""One batch at a time: read, decide, write, and only then answer."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from tenacity import (
    AsyncRetrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_random_exponential,
)

from steerq_server.engine import metrics
from steerq_server.engine.backlog import Batch, Job, Result
from steerq_server.engine.cache import CachedSession, SessionCache
from steerq_server.engine.facts import Facts
from steerq_server.rules.context import Context, Key
from steerq_server.rules.errors import Refusal
from steerq_server.rules.expiry import Expire, is_due
from steerq_server.rules.session import Change, Mark, Session
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.database import Conflict, DatabaseLost, Link, StatementFailed
from steerq_server.store.writing import Assumed, Write, lock_session

_T = TypeVar("_T")


class Unsettled(Exception):
    """A write may or may not have committed, so its commands must not be decided again."""


class _Decided(NamedTuple):
    session: CachedSession
    before: Mark
    results: list[Result]


class Lane:
    """A contested lane is given one session at a time, and locks it first."""

    def __init__(
        self,
        address: DatabaseAddress,
        cache: SessionCache,
        facts: Facts,
        follow_up: Callable[[Session], Job | None],
        answered: Callable[[Session, Sequence[Change], Iterable[tuple[Job, Result]]], None],
        *,
        contested: bool,
    ) -> None:
        self.contested = contested
        self._cache = cache
        self._facts = facts
        self._follow_up = follow_up
        self._answered = answered
        # After a failover, the same revision may stand for other content.
        self._reader = Link(address, hot=True, on_connect=cache.clear)
        self._writer = Link(address, hot=True, on_connect=cache.clear, isolation="serializable")

    async def carry_out(self, batch: Batch) -> None:
        """Each session leaves `batch` when it is answered. Those that remain lost a race."""
        attempt = self._attempt_locked if self.contested else self._attempt
        await _retried(lambda: attempt(batch))

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()

    async def _attempt_locked(self, batch: Batch) -> None:
        # The reader holds the lock, so that the writer's snapshot is taken after it was granted.
        if batch:
            async with self._reader.transaction():
                await lock_session(self._reader, next(iter(batch)))
                await self._attempt(batch)

    async def _attempt(self, batch: Batch) -> None:
        metrics.BATCH_SIZE.observe(sum(map(len, batch.values())))
        # Connecting empties the cache, so it comes before anything is taken from there.
        await self._reader.connect()
        await self._writer.connect()
        sessions = [self._cache.take(key) for key in batch]
        if not self.contested and (assumption := self._facts.assume(batch, sessions)):
            await self._attempt_unread(batch, sessions, *assumption)
            if not batch:
                return
            sessions = [self._cache.take(key) for key in batch]
        context, behind = await self._facts.read(self._reader, batch, sessions)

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
        await self._commit(batch, changed, context.now)

    async def _attempt_unread(
        self,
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
            if session.changes and _all_have_receipts(jobs, context):
                changed.append(decided)
            else:
                self._undo(decided)
        try:
            await self._commit(batch, changed, context.now, assumed)
        except StatementFailed:  # Most likely a replay.
            for decided in changed:
                self._undo(decided)

    def _decide(self, session: CachedSession, jobs: list[Job], context: Context) -> _Decided:
        before = session.mark()
        if is_due(session, context.now):
            Expire(session.key).apply(session, context)
        results = [_apply(job, session, context) for job in jobs]
        if session.changes and not jobs[0].failures and (job := self._follow_up(session)):
            jobs.append(job)
            results.append(_apply(job, session, context))
        return _Decided(session, before, results)

    async def _commit(
        self,
        batch: Batch,
        changed: list[_Decided],
        now: int,
        assumed: Assumed | None = None,
    ) -> None:
        if changed:
            won = await self._write(Write([each.session for each in changed], now, assumed))
            for decided in changed:
                if decided.session.key in won:
                    self._answer(decided, batch)
                else:
                    self._undo(decided)

    def _undo(self, decided: _Decided) -> None:
        decided.session.rollback(decided.before)
        self._cache.keep(decided.session)

    async def _write(self, write: Write) -> set[Key]:
        metrics.TRANSACTIONS.inc()
        try:
            return await write.send(self._writer, try_locks=not self.contested)
        except Conflict:
            metrics.RETRIES.labels("aborted").inc()
            if self.contested:
                raise
            return set()
        except DatabaseLost:
            metrics.RETRIES.labels("unsettled").inc()
        try:
            return await _retried(lambda: write.settle(self._writer))
        except Exception as error:
            raise Unsettled(str(error)) from None

    def _answer(self, decided: _Decided, batch: Batch) -> None:
        session = decided.session
        changes = session.commit()
        self._cache.keep(session)
        self._answered(session, changes, zip(batch.pop(session.key), decided.results, strict=True))


def _apply(job: Job, session: Session, context: Context) -> Result:
    try:
        return job.command.apply(session, context)
    except Refusal as refusal:
        return refusal.with_traceback(None)


def _all_have_receipts(jobs: list[Job], context: Context) -> bool:
    for job in jobs:
        command = job.command
        if command.receipt_key and (command.key, command.receipt_key) not in context.receipts:
            return False
    return True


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
