"""One replica: its parts, wired together, and their start and orderly end."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Any

from steerq_server.config import Config
from steerq_server.engine import metrics
from steerq_server.engine.attachments import Attachments
from steerq_server.engine.authentication import RECHECK_INTERVAL, Authenticator
from steerq_server.engine.backlog import Job, Result
from steerq_server.engine.committer import Committer, shutting_down
from steerq_server.engine.dispatch import Dispatcher
from steerq_server.engine.facts import Facts
from steerq_server.engine.followers import Followers
from steerq_server.engine.leases import Leases
from steerq_server.engine.moderation import Moderator
from steerq_server.engine.peers import Peers
from steerq_server.engine.queries import Queries
from steerq_server.engine.runtimes import RuntimeStream
from steerq_server.engine.settings import SettingsKeeper
from steerq_server.engine.upkeep import Upkeep, repeat
from steerq_server.engine.watching import EventReader, Watcher
from steerq_server.failures import StartupError
from steerq_server.rules import limits
from steerq_server.rules.access import Action, authorize_outside_sessions
from steerq_server.rules.callers import Caller, Principal, as_itself
from steerq_server.rules.command import Request
from steerq_server.rules.context import Key
from steerq_server.rules.entry import STEERING
from steerq_server.rules.expiry import LoseRun
from steerq_server.rules.lifecycle import Refresh
from steerq_server.rules.session import Change, Session
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.database import Database
from steerq_server.store.listing import longest_wait
from steerq_server.store.notices import Notice

_DEAF_POLL_INTERVAL = 0.1
_POLLS_BETWEEN_SWEEPS = 5
_SHUTDOWN_PATIENCE = 10.0


class Engine:
    def __init__(
        self, config: Config, address: DatabaseAddress, listen_address: DatabaseAddress
    ) -> None:
        self._poll_interval = config.poll_interval.total_seconds()
        self._closing = False
        self.database = Database(address)
        self.leases = Leases(address, config.lease, self._lose_run)
        self.committer = Committer(
            address,
            Facts(config.max_per_session, self.leases.gone_streams),
            self._observe,
            self._follow_up,
            max_backlog=config.max_backlog,
            cache_bytes=config.cache_mib * limits.MIB,
        )
        self.authenticator = Authenticator(self.database, config.max_streams_per_token)
        self.settings = SettingsKeeper(self.database, config.max_per_session)
        self.queries = Queries(self.database, self.settings)
        self.attachments = Attachments(self.database)
        self._followers = Followers()
        self._dispatcher = Dispatcher(self.database, self.committer)
        self._runtimes: dict[str, RuntimeStream] = {}
        self._events = EventReader(self.database)
        self._peers = Peers(address, listen_address, self._hear, self._make_up_for_silence)
        self._upkeep = Upkeep(self.database, self.committer, self._followers, config.retention)
        self._moderator = None
        if config.moderation_url:
            key = config.moderation_key.get_secret_value() if config.moderation_key else None
            self._moderator = Moderator(str(config.moderation_url), key, config.moderation_model)

    @property
    def is_ready(self) -> bool:
        return self.leases.healthy and not self._closing

    async def request(self, requests: Sequence[Request[Any]]) -> list[Result]:
        """Carries out unary mutations, in order."""
        if self._moderator:
            await self._moderator.review(requests, self.committer)
        return await self.committer.execute_all(requests)

    @contextmanager
    def runtime_stream(self, principal: Principal) -> Iterator[RuntimeStream]:
        authorize_outside_sessions(as_itself(principal), Action.HOLD_RUNS)
        self._check_open()
        stream = RuntimeStream(
            principal, self.committer, self._dispatcher, self._followers, self.leases
        )
        self._runtimes[stream.id] = stream
        try:
            with closing(stream), self.authenticator.stream(principal, stream.fail):
                yield stream
        finally:
            del self._runtimes[stream.id]

    @contextmanager
    def watcher(self, caller: Caller, cursors: Mapping[Key, int | None]) -> Iterator[Watcher]:
        self._check_open()
        self.committer.backlog.check_room()
        watcher = Watcher(caller, cursors, self.committer, self._followers, self._events)
        with closing(watcher), self.authenticator.stream(caller.principal, watcher.fail):
            yield watcher

    async def refresh_gauges(self) -> None:
        """For a scrape: these are measured only when someone asks."""
        metrics.BACKLOG.set(len(self.committer.backlog))
        metrics.OLDEST_WAITING.set(await longest_wait(self.database) / limits.SECOND)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.leases.renew()
        try:
            async with asyncio.TaskGroup() as group:
                loops = [
                    self.committer.run(),
                    self.leases.run(),
                    self._events.run(),
                    self._peers.listen(),
                    self._peers.send_notices(),
                    repeat(self._poll, self._next_poll),
                    repeat(self._upkeep.meet_deadlines, lambda: self._poll_interval),
                    repeat(self._upkeep.sweep, lambda: self._poll_interval * _POLLS_BETWEEN_SWEEPS),
                    repeat(self.authenticator.recheck, lambda: RECHECK_INTERVAL),
                ]
                tasks = [group.create_task(each) for each in loops]
                yield
                for task in tasks:
                    task.cancel()
        except* StartupError as failures:  # From the caller's block, and meant for a person.
            raise failures.exceptions[0] from None
        finally:
            await self._peers.close()
            await self.leases.resign()
            await self.database.close()
            if self._moderator:
                await self._moderator.close()

    async def drain(self) -> None:
        """Reports not ready, finishes the commands that it has, and ends its streams."""
        self._closing = True
        self.leases.on_health(False)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_PATIENCE):
                await self.committer.finish()
        self.authenticator.close_streams(shutting_down())

    def _check_open(self) -> None:
        if self._closing:
            raise shutting_down()

    def _follow_up(self, session: Session) -> Job | None:
        if session.ready_since:
            return self._dispatcher.turn_for(session.key, session.config.pool)
        # What is in the backlog may be a frame that came before the pull.
        if session.count(STEERING) and session.key not in self.committer.backlog:
            runtime = self._runtimes.get(session.hold.stream)
            return runtime.pull_for(session) if runtime else None
        return None

    def _observe(self, session: Session, changes: Sequence[Change]) -> None:
        self._followers.tell(session, changes)
        if changes:
            metrics.count_changes(changes)
            ready_pool = session.config.pool if session.ready_since else ""
            if self.leases.has_peers:
                self._peers.announce(session.key, ready_pool)
            if ready_pool:
                self._dispatcher.is_ready(session.key, ready_pool)

    def _hear(self, notice: Notice) -> None:
        self.leases.has_peers = True
        for key, ready_pool in notice.changed.items():
            if key in self._followers:
                self.committer.submit(Refresh(key))
            if ready_pool:
                self._dispatcher.is_ready(key, ready_pool)

    def _lose_run(self, key: Key, stream: str) -> None:
        self.committer.submit(LoseRun(key, stream))

    async def _poll(self) -> None:
        self._dispatcher.poll()
        await self._upkeep.check_followed()

    def _next_poll(self) -> float:
        is_deaf = self.leases.has_peers and not self._peers.can_hear
        return min(self._poll_interval, _DEAF_POLL_INTERVAL) if is_deaf else self._poll_interval

    async def _make_up_for_silence(self) -> None:
        self._dispatcher.poll()
        await self._upkeep.check_followed(len(self._followers))
