"""Serves a pool: offers slots, gives each turn to the handler, and winds down gracefully."""

from collections.abc import Callable
from time import monotonic
from typing import Protocol

from steerq._errors import invalid
from steerq._runtime.hold import Hold
from steerq._runtime.link import PATIENCE, Link
from steerq._runtime.protocol import Pool, logger
from steerq._runtime.scope import AsyncHandler, Policy, RunScope
from steerq._values import build
from steerq.v1 import frames_pb2 as pb

_FLAG_POLL_SECONDS = 0.1


class Flag(Protocol):
    """A threading.Event or an asyncio.Event."""

    def is_set(self) -> bool: ...


class Worker:
    def __init__(
        self, link: Link, handler: AsyncHandler, policy: Policy, pool: str, concurrency: int
    ) -> None:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise invalid("concurrency", "concurrency must be a whole number, at least 1.")
        self._link = link
        self._handler = handler
        self._policy = policy
        name = build(pb.OfferFrame, pool=pool or "default").pool
        self._pool = Pool(name, concurrency, policy.capabilities, link.transport.signal())
        self._scopes: dict[Hold, RunScope] = {}

    async def serve(self, grace: float, until: Flag | None) -> None:
        link, pool, protocol = self._link, self._pool, self._link.protocol
        with link.lock:
            if pool.name in protocol.pools:
                raise invalid("pool", f"This client already serves the pool {pool.name!r}.")
            link.connect()
            protocol.pools[pool.name] = pool
            try:
                protocol.offer(pool)
                while not (pool.failure or (until and until.is_set())):
                    await self._work(lambda: pool.failure, _FLAG_POLL_SECONDS if until else None)
            finally:
                await self._wind_down(grace)
            if pool.failure and not link.closing:
                raise pool.failure

    async def _work(self, done: Callable[[], object], timeout: float | None) -> None:
        """Starts handlers as turns come, until `done` or the timeout."""
        pool = self._pool
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            while pool.turns:
                hold = pool.turns.popleft()
                scope = self._scopes[hold] = RunScope(
                    self._link, hold, self._policy, on_finishing=self._free_slot
                )
                self._link.transport.spawn(self._handle(hold, scope))
            remaining = None if deadline is None else deadline - monotonic()
            if done() or (remaining is not None and remaining <= 0):
                return
            await pool.changed.wait(lambda: pool.turns or done(), remaining)

    async def _handle(self, hold: Hold, scope: RunScope) -> None:
        try:
            await scope.handle(self._handler)
        except Exception as error:
            if error is not hold.failure:
                logger.exception("The handler failed in session %r.", hold.session_id)
        finally:
            with self._link.lock:
                del self._scopes[hold]
                self._free_slot(hold)
                if not self._scopes:
                    self._pool.changed.notify()

    def _free_slot(self, hold: Hold) -> None:
        """Offered beside the finish, it lets the service begin the next turn in the same write."""
        if hold in self._pool.busy:
            self._pool.busy.remove(hold)
            self._link.protocol.offer(self._pool)

    def _is_idle(self) -> bool:
        return not (self._pool.busy or self._scopes)

    async def _wind_down(self, grace: float) -> None:
        link, pool, protocol = self._link, self._pool, self._link.protocol
        try:
            # Turns may come until the withdrawal is answered. They get the same grace.
            request = protocol.withdraw(pool)
            await self._work(
                lambda: link.closing or (self._is_idle() and (request is None or request.done)),
                grace,
            )
        finally:
            if protocol.pools.get(pool.name) is pool:
                del protocol.pools[pool.name]
            await self._abandon_the_rest()

    async def _abandon_the_rest(self) -> None:
        pool, protocol = self._pool, self._link.protocol
        for hold in pool.busy:
            hold.abandon("The worker is shutting down.", "RUN_ENDED")
        for scope in self._scopes.values():
            scope.cancel()
        try:
            # A moment for handlers to unwind, so that their last acks go ahead of the finish.
            await self._work(self._is_idle, PATIENCE)
        finally:
            finishes = [(hold, protocol.finish(hold)) for hold in pool.busy]
        for hold, request in finishes:
            if request:
                await self._link.answer(hold, request)
