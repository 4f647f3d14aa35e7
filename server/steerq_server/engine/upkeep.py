"""The background work that no request asks for: polls, deadlines and retention."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta

import structlog

from steerq_server.engine.committer import Committer
from steerq_server.engine.followers import Followers
from steerq_server.rules.errors import Refusal
from steerq_server.rules.lifecycle import NoteErased, Refresh
from steerq_server.store import history, leases, listing, retention
from steerq_server.store.database import Conflict, Database, DatabaseLost

log = structlog.get_logger()

SESSIONS_AT_ONCE = 500


async def repeat(job: Callable[[], Awaitable[None]], interval: Callable[[], float]) -> None:
    while True:
        try:
            await job()
        except (DatabaseLost, Conflict, Refusal):
            pass  # The lease renewal reports an outage, once.
        except Exception:
            log.exception("background work failed", job=job.__name__)
        await asyncio.sleep(interval())


class Upkeep:
    def __init__(
        self, database: Database, committer: Committer, followers: Followers, keep_for: timedelta
    ) -> None:
        self._database = database
        self._committer = committer
        self._followers = followers
        self._retention = keep_for // timedelta(microseconds=1)

    async def check_followed(self, count: int = SESSIONS_AT_ONCE) -> None:
        """Covers lost notices. A fixed number at a time, so more runs cost no more."""
        if revisions := self._followers.next_revisions(count):
            for key in await listing.moved_sessions(self._database, revisions):
                self._committer.submit(Refresh(key))

    async def meet_deadlines(self) -> None:
        """Deciding any command on a session first carries out what is due."""
        while due := await listing.due_sessions(self._database, SESSIONS_AT_ONCE):
            results = await self._committer.execute_all([Refresh(key) for key in due])
            if len(due) < SESSIONS_AT_ONCE or any(isinstance(each, Refusal) for each in results):
                return

    async def sweep(self) -> None:
        more = True
        while more:
            began = asyncio.get_running_loop().time()
            more = await self._erase_deleted() | await retention.sweep(
                self._database, self._retention
            )
            if more:  # Leave the database at least half of its time.
                await asyncio.sleep(asyncio.get_running_loop().time() - began)
        await leases.forget_old(self._database)

    async def _erase_deleted(self) -> bool:
        keys = await listing.due_sessions(self._database, 50, deleted=True)
        for session in await history.read_headers(self._database, keys) if keys else ():
            if session.deleted_at:
                await retention.erase_session(self._database, session.key)
                await self._committer.execute(
                    NoteErased(session.key, session.deleted_at, self._retention)
                )
        return bool(keys)
