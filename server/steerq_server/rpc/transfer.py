"""A call that lasts: it ends when its token is revoked or the server shuts down."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TypeVar

from steerq_server.rules.errors import Refusal

_T = TypeVar("_T")


class Transfer:
    def __init__(self) -> None:
        self._failure: Refusal | None = None
        self._waiting: asyncio.Timeout | None = None

    def fail(self, refusal: Refusal) -> None:
        self._failure = refusal
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    async def next(self, requests: AsyncIterator[_T], patience: float | None = None) -> _T | None:
        """None if there are no more, or none comes in time."""
        self.check()
        request = None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience) as self._waiting:
                    request = await anext(requests, None)
        finally:
            self._waiting = None
        self.check()
        return request
