"""Turns bearer tokens into principals, and takes streams away from tokens that are revoked."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from steerq_server.engine import metrics
from steerq_server.rules.callers import Principal
from steerq_server.rules.errors import Refusal
from steerq_server.store import tokens
from steerq_server.store.database import Database

RECHECK_INTERVAL = 2.0
# A principal that could not be checked for this long is looked up again.
_TRUSTED_FOR = 5.0

_Closer = Callable[[Refusal], None]


@dataclass(slots=True)
class _Streams:
    """One token's."""

    closers: set[_Closer] = field(default_factory=set)
    count: int = 0  # Toward its limit.


class Authenticator:
    def __init__(self, database: Database, max_streams: int) -> None:
        self._database = database
        self._max_streams = max_streams
        self._known: dict[str, Principal] = {}  # By header.
        self._used: set[str] = set()
        self._trusted_until = 0.0
        self._streams: dict[str, _Streams] = {}

    async def authenticate(self, authorization: str) -> Principal:
        """Takes the value of the `authorization` header."""
        principal = self._known.get(authorization)
        if not principal or asyncio.get_running_loop().time() > self._trusted_until:
            scheme, _, token = authorization.strip().partition(" ")
            if scheme.lower() != "bearer" or not token:
                raise Refusal(
                    "UNAUTHENTICATED", 'Send a token, as the header "authorization: Bearer TOKEN".'
                )
            principal = await tokens.find_principal(self._database, tokens.digest(token.strip()))
            if not principal:
                raise _unknown_token()
            self._known[authorization] = principal
        self._used.add(authorization)
        return principal

    @contextmanager
    def stream(
        self, principal: Principal, close: _Closer, *, counted: bool = True
    ) -> Iterator[None]:
        """Counts a stream against its token, and calls `close` if that is revoked."""
        streams = self._streams.setdefault(principal.token_id, _Streams())
        if counted and streams.count >= self._max_streams:
            raise Refusal(
                "TOO_MANY_STREAMS",
                f"This token has {self._max_streams:,} streams open here. Close some; one stream "
                "can carry many runs, and one watch many sessions.",
                limit=self._max_streams,
            )
        streams.closers.add(close)
        streams.count += counted
        metrics.STREAMS.inc(counted)
        try:
            yield
        finally:
            metrics.STREAMS.dec(counted)
            streams.count -= counted
            streams.closers.remove(close)
            if not streams.closers:
                del self._streams[principal.token_id]

    def close_streams(self, refusal: Refusal) -> None:
        for token_id in self._streams:
            self._close(token_id, refusal)

    async def recheck(self) -> None:
        began = asyncio.get_running_loop().time()
        self._known = {header: each for header, each in self._known.items() if header in self._used}
        self._used = set()
        asked = {each.token_id for each in self._known.values()} | self._streams.keys()
        revoked = asked - await tokens.live_token_ids(self._database, asked) if asked else set()
        self._known = {
            header: each for header, each in self._known.items() if each.token_id not in revoked
        }
        self._trusted_until = began + _TRUSTED_FOR
        for token_id in revoked:
            self._close(token_id, _unknown_token())

    def _close(self, token_id: str, refusal: Refusal) -> None:
        for close in list(self._streams.get(token_id, _Streams()).closers):
            close(refusal)


def _unknown_token() -> Refusal:
    return Refusal(
        "UNAUTHENTICATED",
        "The token is unknown or has been revoked. Create one with `steerq token create`.",
    )
