"""Recently used sessions. Every read checks their revisions, so staleness costs only time."""

from collections import OrderedDict

from steerq_server.rules.context import Key
from steerq_server.rules.session import Session

# Roughly what the Python and protobuf objects take, beyond the payloads.
_SESSION_BYTES = 3000
_ENTRY_BYTES = 1300


class CachedSession(Session):
    # The last read found it as it was cached, or new: no other replica seems to be writing to it.
    is_ours = False


class SessionCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._sessions: OrderedDict[Key, tuple[CachedSession, int]] = OrderedDict()

    def take(self, key: Key) -> CachedSession:
        """Removes the session while it is worked on, so one that is left half-done is forgotten."""
        cached = self._sessions.pop(key, None)
        if not cached:
            return CachedSession(key)
        self._bytes -= cached[1]
        return cached[0]

    def keep(self, session: CachedSession) -> None:
        if not session.revision:
            return
        size = _SESSION_BYTES + session.open_bytes + _ENTRY_BYTES * len(session.entries)
        size += session.config.ByteSize() * 2 if session.config.owner else 0
        self._sessions[session.key] = session, size
        self._bytes += size
        while self._bytes > self._max_bytes:
            self._bytes -= self._sessions.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._sessions.clear()
        self._bytes = 0
