"""Client and its companions: each is its async twin, on a transport that blocks."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, Unpack

import grpc

from steerq._blocking import BlockingTransport, blocking, complete
from steerq._client import AsyncClient
from steerq._endpoint import resolve
from steerq._payloads import System
from steerq._runtime.run import AsyncRun, RunFacts
from steerq._runtime.scope import AsyncHandler, RunOptions, check_handler
from steerq._runtime.worker import Flag
from steerq._session import AsyncSession
from steerq._settings import AsyncPreferencesClient, AsyncSettingsClient
from steerq._views.event import Event
from steerq._views.message import Agent
from steerq._views.session import Status
from steerq._watch import AsyncWatch


class Run(RunFacts):
    """A live run, as its handler sees it. After a stop, its next call raises RunStopped."""

    def __init__(self, twin: AsyncRun) -> None:
        super().__init__(twin._hold, twin.messages)
        self._twin = twin

    pull = blocking(AsyncRun.pull)
    ack = blocking(AsyncRun.ack)
    saved = blocking(AsyncRun.saved)
    release = blocking(AsyncRun.release)
    reject = blocking(AsyncRun.reject)
    download = blocking(AsyncRun.download)
    wait_for_steer = blocking(AsyncRun.wait_for_steer)
    wait_for_preempt = blocking(AsyncRun.wait_for_preempt)
    wait_for_stop = blocking(AsyncRun.wait_for_stop)
    pause = blocking(AsyncRun.pause)
    resume = blocking(AsyncRun.resume)


Handler = Callable[[Run], object]


def _as_async(handler: Handler) -> AsyncHandler:
    check_handler(handler)
    misuse = "Client takes a plain function as its handler. For an async one, use AsyncClient."
    if inspect.iscoroutinefunction(handler):
        raise TypeError(misuse)

    async def handle(run: AsyncRun) -> None:
        if inspect.iscoroutine(result := handler(Run(run))):
            result.close()
            raise TypeError(misuse)

    vars(handle)["steerq_capabilities"] = getattr(handler, "steerq_capabilities", None)
    return handle


class _RunScope(contextlib.AbstractContextManager[Run]):
    def __init__(self, twin: contextlib.AbstractAsyncContextManager[AsyncRun]) -> None:
        self._twin = twin

    def __enter__(self) -> Run:
        return Run(complete(self._twin.__aenter__()))

    def __exit__(self, *failure: Any) -> bool | None:
        return complete(self._twin.__aexit__(*failure))


class Watch:
    """Events of one or several sessions, each once and in order, across reconnections.

    Iterate over it. As a context manager it begins on entry and closes on exit. Any thread may
    close it.
    """

    def __init__(self, twin: AsyncWatch) -> None:
        self._twin = twin

    @property
    def status(self) -> Status:
        """The session as last heard of, in a watch of one session that has begun."""
        return self._twin.status

    @property
    def statuses(self) -> dict[str, Status]:
        """Each session as last heard of, by id."""
        return self._twin.statuses

    close = blocking(AsyncWatch.close)

    def __enter__(self) -> Self:
        complete(self._twin.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return complete(anext(self._twin))
        except StopAsyncIteration:
            raise StopIteration from None


class Session:
    """A session's queue and runs. Get one from `client.session`; making it calls nothing.

    Every method that changes something takes a `request_id`, and generates one unless given.
    """

    def __init__(self, twin: AsyncSession) -> None:
        self._twin = twin
        self.id = twin.id

    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    enqueue = blocking(AsyncSession.enqueue)
    enqueue_many = blocking(AsyncSession.enqueue_many)
    steer = blocking(AsyncSession.steer)
    send = blocking(AsyncSession.send)
    interrupt = blocking(AsyncSession.interrupt)
    status = blocking(AsyncSession.status)
    get = blocking(AsyncSession.get)
    messages = blocking(AsyncSession.messages)
    upload = blocking(AsyncSession.upload)
    download = blocking(AsyncSession.download)
    download_to = blocking(AsyncSession.download_to)
    append = blocking(AsyncSession.append)
    edit = blocking(AsyncSession.edit)
    cancel = blocking(AsyncSession.cancel)
    merge = blocking(AsyncSession.merge)
    promote = blocking(AsyncSession.promote)
    demote = blocking(AsyncSession.demote)
    retry = blocking(AsyncSession.retry)
    send_now = blocking(AsyncSession.send_now)
    reorder = blocking(AsyncSession.reorder)
    clear = blocking(AsyncSession.clear)
    pause = blocking(AsyncSession.pause)
    resume = blocking(AsyncSession.resume)
    claim_parked = blocking(AsyncSession.claim_parked)
    configure = blocking(AsyncSession.configure)
    delete = blocking(AsyncSession.delete)
    stop = blocking(AsyncSession.stop)
    approve = blocking(AsyncSession.approve)

    def watch(self, after: int | None = None) -> Watch:
        """Follows the session: a snapshot and then events, or the events after a revision."""
        return Watch(self._twin.watch(after))

    def run(
        self,
        *,
        replace: bool = False,
        take_turn: bool = False,
        run_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> contextlib.AbstractContextManager[Run]:
        """A run that lasts as long as the `with` block. See AsyncSession.run."""
        return _RunScope(
            self._twin.run(replace=replace, take_turn=take_turn, run_id=run_id, **options)
        )

    def resume_run(
        self, run_id: str, **options: Unpack[RunOptions]
    ) -> contextlib.AbstractContextManager[Run]:
        """Takes up a paused run, in any process, for as long as the `with` block lasts."""
        return _RunScope(self._twin.resume_run(run_id, **options))

    def drain(self, handler: Handler, **options: Unpack[RunOptions]) -> int:
        """Runs the session's turns, in this thread. See AsyncSession.drain."""
        return complete(self._twin.drain(_as_async(handler), **options))


class SettingsClient:
    """The install's settings: `client.settings`."""

    def __init__(self, twin: AsyncSettingsClient) -> None:
        self._twin = twin

    get = blocking(AsyncSettingsClient.get)
    update = blocking(AsyncSettingsClient.update)


class PreferencesClient:
    """One user's preferences: `client.preferences(user)`."""

    def __init__(self, twin: AsyncPreferencesClient) -> None:
        self._twin = twin

    get = blocking(AsyncPreferencesClient.get)
    update = blocking(AsyncPreferencesClient.update)


class Client:
    """A blocking connection to steerq. Share one among threads. The arguments are AsyncClient's."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        timeout: float = 30.0,
        ca: str | os.PathLike[str] | None = None,
        plaintext: bool | None = None,
        fail_fast: bool = False,
        channel: grpc.Channel | None = None,
    ) -> None:
        transport = BlockingTransport(resolve(address, token, ca, plaintext), channel)
        self._twin = AsyncClient.__new__(AsyncClient)
        self._twin._set_up(transport, timeout, fail_fast)
        self.address = transport.address
        self.settings = SettingsClient(self._twin.settings)

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = blocking(AsyncClient.close)
    whoami = blocking(AsyncClient.whoami)
    sessions = blocking(AsyncClient.sessions)
    enqueue_many = blocking(AsyncClient.enqueue_many)

    def session(
        self,
        session_id: str,
        *,
        user: str | None = None,
        agent: Agent | None = None,
        system: System | None = None,
    ) -> Session:
        """A session, used as a user, an agent, "workflow" or "server", or as the token itself."""
        return Session(self._twin.session(session_id, user=user, agent=agent, system=system))

    def preferences(self, user: str | None = None) -> PreferencesClient:
        """A user's preferences; by default those of the token's own subject."""
        return PreferencesClient(self._twin.preferences(user))

    def watch(
        self,
        session_ids: Iterable[str],
        *,
        after: Mapping[str, int | None] | None = None,
        user: str | None = None,
        agent: Agent | None = None,
    ) -> Watch:
        """Follows up to 500 sessions on one stream. `after` gives revisions to go on from."""
        return Watch(self._twin.watch(session_ids, after=after, user=user, agent=agent))

    def serve(
        self,
        handler: Handler,
        *,
        pool: str = "default",
        concurrency: int = 32,
        grace: float = 30.0,
        until: Flag | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        """Works as one of a pool's workers, with a thread for each run. See AsyncClient.serve."""
        complete(
            self._twin.serve(
                _as_async(handler),
                pool=pool,
                concurrency=concurrency,
                grace=grace,
                until=until,
                **options,
            )
        )
