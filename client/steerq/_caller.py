"""Calls that are repeated until they get an answer or their deadline passes."""

import itertools
import math
import os
import random
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar, cast

import grpc

from steerq._errors import SteerqError, Unavailable, for_request
from steerq._transport import Transport

T = TypeVar("T")
Request = TypeVar("Request")
Response = TypeVar("Response")

_PAGE_SIZE = 1000
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


class _Ids:
    """Unique ids at the cost of a counter: a random prefix for each process, then a number."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._reseed()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reseed)

    def _reseed(self) -> None:
        self._prefix = os.urandom(10).hex()

    def new(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"


new_request_id = _Ids().new


def pause_after(error: BaseException | None, failures: int) -> float:
    """Seconds until the next attempt: a jittered backoff, on top of what the server asked for."""
    asked = error.metadata.get("retry_after_ms", "") if isinstance(error, SteerqError) else ""
    backoff = min(_FIRST_PAUSE * 2.0 ** min(failures - 1, 10), _LONGEST_PAUSE)
    return (int(asked) / 1000 if asked.isdecimal() else 0) + random.uniform(backoff / 2, backoff)


class Caller:
    def __init__(self, transport: Transport, timeout: float, fail_fast: bool) -> None:
        self.transport = transport
        self.timeout = timeout
        self.fail_fast = fail_fast
        """Cleared by the first answer: from then on there is a server worth waiting for."""

    def deadline(self) -> float:
        return monotonic() + self.timeout

    def may_retry(self, error: BaseException) -> bool:
        if not isinstance(error, Unavailable):
            return False
        return not (self.fail_fast and "address" in error.metadata)

    async def once(self, method: Any, request: object, deadline: float) -> Any:
        timeout = None if deadline == math.inf else max(deadline - monotonic(), 0.001)
        response = await self.transport.call(method, request, timeout)
        self.fail_fast = False
        return response

    async def call(
        self, method: "grpc.UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        deadline = self.deadline()
        try:
            response = await self.retry(lambda: self.once(method, request, deadline), deadline)
        except Unavailable as error:
            raise for_request(error, getattr(request, "request_id", "")) from None
        return cast(Response, response)

    async def collect(self, method: Any, request: Any, field: str, limit: int | None) -> list[Any]:
        """The items of a listing, from as many pages as it takes."""
        items: list[Any] = []
        while limit is None or len(items) < limit:
            request.page_size = _PAGE_SIZE if limit is None else min(limit - len(items), _PAGE_SIZE)
            page = await self.call(method, request)
            items.extend(getattr(page, field))
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        return items

    async def retry(self, attempt: Callable[[], Awaitable[T]], deadline: float | None = None) -> T:
        """Repeats `attempt` until `deadline`; with none, for the timeout after it first fails."""
        try:
            return await attempt()
        except Unavailable as error:
            unseen = [error]

        # Only a call that has failed pays for tenacity, in import time or in objects.
        import tenacity

        async def next_attempt() -> T:
            if unseen:
                raise unseen.pop()
            return await attempt()

        end = self.deadline() if deadline is None else deadline
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(self.may_retry),
            wait=lambda state: pause_after(
                state.outcome.exception() if state.outcome else None, state.attempt_number
            ),
            stop=lambda state: monotonic() + state.upcoming_sleep >= end,
            sleep=self.transport.sleep,
            reraise=True,
        )
        return await retrying(next_attempt)
