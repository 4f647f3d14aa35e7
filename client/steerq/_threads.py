"""Threads that linger for more work, since starting one costs more than the rest of a turn.

They are daemons. A ThreadPoolExecutor's are not, so an unclosed client would hang its program.
"""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_LINGER_SECONDS = 1.0

Work = Callable[[], object]


class Threads:
    def __init__(self) -> None:
        self._idle = threading.Semaphore(0)
        self._handed: SimpleQueue[Work | None] = SimpleQueue()

    def run(self, work: Work) -> None:
        """At once: no work ever waits for other work."""
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="steerq", daemon=True).start()
        self._handed.put(work)

    def dismiss_idle(self) -> None:
        while self._idle.acquire(blocking=False):
            self._handed.put(None)

    def _serve(self) -> None:
        while work := self._next():
            work()
            del work
            self._idle.release()

    def _next(self) -> Work | None:
        try:
            return self._handed.get(timeout=_LINGER_SECONDS)
        except Empty:
            # If no thread counts as idle, this one has been promised work.
            return None if self._idle.acquire(blocking=False) else self._handed.get()
