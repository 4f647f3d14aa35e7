"""Commands that wait for the database, in each session's order."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from steerq_server.rules import limits
from steerq_server.rules.command import Command
from steerq_server.rules.context import Key, Outcome
from steerq_server.rules.errors import Refusal

Result = Outcome | Refusal

_BATCH_COMMANDS = 500
_BATCH_SESSIONS = 128  # More save no time, and keep the database waiting while they are decided.
_BATCH_BYTES = 4 * limits.MIB
_BACKLOG_BYTES = 128 * limits.MIB
_LOSSES_BEFORE_LOCKING = 3
_RETRY_AFTER_MS = 100


@dataclass(slots=True)
class Job:
    command: Command
    done: Callable[[Result], None]
    losses: int = 0  # Races lost to other replicas.
    failures: int = 0  # Batches with it that failed. After one it goes alone.


Batch = dict[Key, list[Job]]


class Backlog:
    def __init__(self, max_commands: int) -> None:
        self._max_commands = max_commands
        self._waiting: dict[Key, deque[Job]] = {}
        self._in_flight: set[Key] = set()
        self._count = 0
        self._bytes = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: Key) -> bool:
        return key in self._waiting

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._in_flight

    @property
    def is_full(self) -> bool:
        return self._count >= self._max_commands or self._bytes >= _BACKLOG_BYTES

    def check_room(self) -> None:
        if self.is_full:
            raise Refusal(
                "OVERLOADED",
                "The server's backlog is full. Send the request again shortly.",
                retry_after_ms=_RETRY_AFTER_MS,
            )

    def add(self, job: Job) -> None:
        key = job.command.key
        if (jobs := self._waiting.get(key)) is None:
            jobs = self._waiting[key] = deque()
        jobs.append(job)
        self._count += 1
        self._bytes += job.command.size

    def gather(self, *, contested: bool) -> Batch:
        """The next batch. A contested one is a single session that keeps losing races."""
        batch: Batch = {}
        count = size = 0
        for key, jobs in self._waiting.items():
            first = jobs[0]
            if key in self._in_flight or contested != (first.losses >= _LOSSES_BEFORE_LOCKING):
                continue
            if first.failures and batch:
                continue
            taken = batch[key] = []
            while jobs and count < _BATCH_COMMANDS and size < _BATCH_BYTES:
                taken.append(jobs.popleft())
                count += 1
                size += taken[-1].command.size
                if first.failures:
                    break
            is_full = count >= _BATCH_COMMANDS or size >= _BATCH_BYTES
            if contested or first.failures or is_full or len(batch) == _BATCH_SESSIONS:
                break
        for key in batch:
            # What a busy session has left goes to the back, so that it starves no other.
            if rest := self._waiting.pop(key):
                self._waiting[key] = rest
        self._in_flight.update(batch)
        self._count -= count
        self._bytes -= size
        return batch

    def finish(self, key: Key) -> None:
        self._in_flight.remove(key)

    def put_back(self, key: Key, jobs: list[Job]) -> None:
        self._in_flight.remove(key)
        self._waiting.setdefault(key, deque()).extendleft(reversed(jobs))
        self._count += len(jobs)
        self._bytes += sum(job.command.size for job in jobs)

    def drain(self, keys: Iterable[Key] | None) -> list[Job]:
        """Removes what waits in these sessions, or in all."""
        keys = list(self._waiting if keys is None else keys)
        jobs = [job for key in keys for job in self._waiting.pop(key, ())]
        self._count -= len(jobs)
        self._bytes -= sum(job.command.size for job in jobs)
        return jobs
