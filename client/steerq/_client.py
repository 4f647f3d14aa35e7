"""AsyncClient, and the work that Client hands to one."""

import os
from collections.abc import Iterable, Mapping
from typing import Self, Unpack

import grpc

from steerq._async_transport import AsyncTransport
from steerq._batching import Batcher
from steerq._caller import Caller
from steerq._endpoint import resolve
from steerq._errors import SteerqError, invalid
from steerq._payloads import Draft, System, make_actor
from steerq._runtime.link import Link
from steerq._runtime.scope import AsyncHandler, RunOptions, check_handler, make_policy
from steerq._runtime.worker import Flag, Worker
from steerq._sending import enqueue_all
from steerq._session import AsyncSession
from steerq._settings import AsyncPreferencesClient, AsyncSettingsClient, Identity
from steerq._transport import Transport
from steerq._values import build, listed
from steerq._views.message import Agent, Sent
from steerq._views.session import SessionSummary, summary_view
from steerq._watch import AsyncWatch
from steerq.v1 import queue_pb2, settings_pb2


class AsyncClient:
    """A connection to steerq for asyncio. Share one among the tasks of one event loop.

    Args:
        address: HOST:PORT or a URL. Else STEERQ_ADDRESS, else the profile's.
        token: Else STEERQ_TOKEN, else the profile's if the address is the profile's.
        timeout: Seconds for which each call is tried, and tried again.
        ca: A PEM file to trust, which turns TLS on. Else STEERQ_CA.
        plaintext: Do without TLS off loopback. Else STEERQ_PLAINTEXT.
        fail_fast: Until a server has answered once, raise at once if none is there.
        channel: A gRPC channel of your own to use, and to close yourself.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        timeout: float = 30.0,
        ca: str | os.PathLike[str] | None = None,
        plaintext: bool | None = None,
        fail_fast: bool = False,
        channel: grpc.aio.Channel | None = None,
    ) -> None:
        endpoint = resolve(address, token, ca, plaintext)
        self._set_up(AsyncTransport(endpoint, channel), timeout, fail_fast)

    def _set_up(self, transport: Transport, timeout: float, fail_fast: bool) -> None:
        if not timeout > 0:
            raise invalid("timeout", "timeout must be more than 0 seconds.")
        self._transport = transport
        self._caller = Caller(transport, timeout, fail_fast)
        self._batcher = Batcher(self._caller)
        self._link = Link(self._caller)
        self.address = transport.address
        self.settings = AsyncSettingsClient(self._caller)

    def __repr__(self) -> str:
        return f"AsyncClient({self.address!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Abandons any runs that are left, and closes the connection."""
        try:
            with self._transport.lock:
                await self._link.close()
        finally:
            await self._transport.close()
            self._batcher.close()

    def session(
        self,
        session_id: str,
        *,
        user: str | None = None,
        agent: Agent | None = None,
        system: System | None = None,
    ) -> AsyncSession:
        """A session, used as a user, an agent, "workflow" or "server", or as the token itself."""
        if not isinstance(session_id, str):
            raise invalid("session_id", f"session_id is a {type(session_id).__name__}, not a str.")
        actor = make_actor(user, agent, system)
        return AsyncSession(self._caller, self._batcher, self._link, session_id, actor)

    def preferences(self, user: str | None = None) -> AsyncPreferencesClient:
        """A user's preferences; by default those of the token's own subject."""
        return AsyncPreferencesClient(self._caller, make_actor(user))

    async def whoami(self) -> Identity:
        """The token's tenant, subject and role."""
        method = self._transport.settings.GetCaller
        me = await self._caller.call(method, settings_pb2.GetCallerRequest())
        return Identity(me.tenant, me.subject, me.role, me.may_update_settings)

    async def sessions(
        self,
        *,
        user: str | None = None,
        active_only: bool = False,
        prefix: str | None = None,
        limit: int | None = None,
    ) -> list[SessionSummary]:
        """The tenant's sessions by id, from all pages; for a user, that user's.

        Args:
            active_only: Only those with a live run or an open message.
            prefix: Only those whose id begins with this.
        """
        request = build(
            queue_pb2.ListSessionsRequest,
            actor=make_actor(user),
            active_only=active_only,
            id_prefix=prefix,
        )
        method = self._transport.queue.ListSessions
        summaries = await self._caller.collect(method, request, "sessions", limit)
        return [summary_view(each) for each in summaries]

    def watch(
        self,
        session_ids: Iterable[str],
        *,
        after: Mapping[str, int | None] | None = None,
        user: str | None = None,
        agent: Agent | None = None,
    ) -> AsyncWatch:
        """Follows up to 500 sessions on one stream. `after` gives revisions to go on from."""
        if not isinstance(after, Mapping | None):
            raise invalid("after", "after must be a dict of a revision for each session's id.")
        cursors = {each: (after or {}).get(each) for each in listed("session_ids", session_ids)}
        return AsyncWatch(self._caller, make_actor(user, agent), cursors)

    async def enqueue_many(
        self,
        drafts: Iterable[tuple[str, str | Draft]],
        *,
        user: str | None = None,
        agent: Agent | None = None,
        system: System | None = None,
    ) -> list[Sent | SteerqError]:
        """As a session's `enqueue_many`, for pairs of a session's id and a draft."""
        return await enqueue_all(
            (self.session(session_id, user=user, agent=agent, system=system), draft)
            for session_id, draft in drafts
        )

    async def serve(
        self,
        handler: AsyncHandler,
        *,
        pool: str = "default",
        concurrency: int = 32,
        grace: float = 30.0,
        until: Flag | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        """Works as one of a pool's workers: calls `handler` with each run that it is given.

        It goes on until it is cancelled or interrupted, or the event `until` is set. Then it
        takes no more turns, waits `grace` seconds for its runs, and abandons what is left.
        Exceptions from the handler are logged.
        """
        check_handler(handler)
        policy = make_policy(handler, **options)
        await Worker(self._link, handler, policy, pool, concurrency).serve(grace, until)
