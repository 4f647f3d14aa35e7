"""One session's state: the aggregate that every command reads and changes.

Commands change it in place, so that the cost does not grow with the queue. Each change is
journalled, and `rollback` takes it back when a command is refused or a write does not commit.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from steerq.v1 import session_pb2
from steerq.v1.message_pb2 import MessageState
from steerq.v1.session_pb2 import Event, EventKind, Run, RunEnding, SessionConfig
from steerq_server.rules.clock import microseconds
from steerq_server.rules.context import Context, Key, Receipt
from steerq_server.rules.entry import OPEN, PARKED, QUEUED, Entry, copied

DEFAULT_CONFIG = SessionConfig(pool="default")


class Hold(NamedTuple):
    """Who may act for the live run. A paused run keeps its last hold, with no stream."""

    id: str = ""
    subject: str = ""
    stream: str = ""
    generation: int = 0


class Piece(NamedTuple):
    """A new version of a body: all of it, or only what a fold added to the version before."""

    entry: Entry
    addition: bytes | None


@dataclass(slots=True)
class Change:
    """One revision."""

    event: Event
    entries: list[Entry]
    pieces: list[Piece]
    receipt: Receipt | None = None


_FIELDS = (
    "revision",
    "sequence",
    "id_prefix",
    "config",
    "paused",
    "run",
    "hold",
    "clear_leftovers",
    "last_run_id",
    "last_outcome",
    "ready_since",
    "updated_at",
    "deleted_at",
    "erased_until",
    "due_at",
)
_field_values = attrgetter(*_FIELDS)
Mark = tuple[tuple[object, ...], int, int]


class Session:
    def __init__(self, key: Key) -> None:
        self.key = key
        self.revision = 0
        self.sequence = 0  # Numbers messages, and places at the back of a list.
        self.id_prefix = ""
        self.config = DEFAULT_CONFIG
        self.paused = False
        self.run: Run | None = None
        self.hold = Hold()
        self.clear_leftovers = False  # The run is stopping, and the stop said to clear.
        self.last_run_id = ""
        self.last_outcome = session_pb2.RUN_OUTCOME_UNSPECIFIED
        self.ready_since = 0
        self.updated_at = 0
        self.deleted_at = 0
        self.erased_until = 0  # A deleted session's rows are gone; it is a tombstone until then.
        self.due_at = 0  # When time alone will next change it.

        self.entries: dict[str, Entry] = {}  # The open messages.
        self.open_bytes = 0
        self.held_count = 0
        self.send_now_count = 0
        # For each open state, (position, id) in order.
        self._order: dict[int, list[tuple[int, str]]] = {state: [] for state in OPEN}

        self.changes: list[Change] = []  # Not yet committed.
        self._journal: list[tuple[str, Entry | None]] = []
        self._touched: dict[str, Entry] = {}
        self._pieces: list[Piece] = []

    # Reading

    @property
    def is_unclaimed(self) -> bool:
        """It has no owner, and never had a message."""
        return not self.sequence and not self.config.owner

    @property
    def has_turn(self) -> bool:
        return self.send_now_count > 0 or (not self.paused and self.runnable_count > 0)

    @property
    def is_ready(self) -> bool:
        return self.run.resume_offered if self.run else self.has_turn

    @property
    def runnable_count(self) -> int:
        """What capacity counts: the queued messages that are not held."""
        return len(self._order[QUEUED]) - self.held_count

    @property
    def tail(self) -> Entry | None:
        queue = self._order[QUEUED]
        return self.entries[queue[-1][1]] if queue else None

    def count(self, state: MessageState.ValueType) -> int:
        return len(self._order[state])

    def scan(self, state: MessageState.ValueType) -> Iterator[Entry]:
        """In order, for a reader that changes nothing until it is done."""
        return (self.entries[entry_id] for _, entry_id in self._order[state])

    def listed(self, *states: MessageState.ValueType) -> list[Entry]:
        """The entries in any of these states, by position."""
        places = []
        for state in states:
            places += self._order[state]
        places.sort()
        return [self.entries[entry_id] for _, entry_id in places]

    def above(self, entry: Entry) -> Entry | None:
        queue = self._order[QUEUED]
        index = bisect_left(queue, (entry.head.position, entry.id))
        return self.entries[queue[index - 1][1]] if index else None

    def find(self, message_id: str, context: Context) -> Entry | None:
        """An open message, or a final one that the command named."""
        if entry := self.entries.get(message_id):
            return entry
        for change in reversed(self.changes):
            for entry in change.entries:
                if entry.id == message_id:
                    return entry
        return context.finals.get((self.key, message_id))

    def describe(self, capacity: int) -> session_pb2.Session:
        return session_pb2.Session(
            id=self.key[1],
            revision=self.revision,
            config=self.config,
            run=self.run,
            paused=self.paused,
            capacity=capacity,
        )

    def next_due(self) -> int:
        if self.deleted_at:
            return self.erased_until or self.deleted_at
        run = self.run
        due = microseconds(run.deadline) if run and run.HasField("deadline") else 0
        if self._order[PARKED]:
            expiry = min(microseconds(entry.head.expires_at) for entry in self.scan(PARKED))
            due = min(due or expiry, expiry)
        return due

    # Changing

    def back(self) -> int:
        """A position behind every other."""
        self.sequence += 1
        return self.sequence

    def front(self, count: int) -> range:
        """Positions ahead of the whole queue."""
        queue = self._order[QUEUED]
        first = min(queue[0][0], 0) if queue else 0
        return range(first - count, first)

    def put(self, entry: Entry) -> Entry:
        """Adds or replaces a message; one in a final state leaves the session."""
        self._journal.append((entry.id, self._swap(entry.id, entry)))
        self._touched[entry.id] = entry
        return entry

    def put_version(self, entry: Entry, addition: bytes | None = None) -> Entry:
        """Like `put`, for an entry with a new version, whose body must be stored."""
        self._pieces.append(Piece(entry, addition))
        return self.put(entry)

    def record(
        self,
        kind: EventKind.ValueType,
        context: Context,
        *,
        config: SessionConfig | None = None,
        run: Run | None = None,
        ending: RunEnding | None = None,
    ) -> None:
        """Makes all that was changed since the last call one revision and one event."""
        self.revision += 1
        self.updated_at = context.now
        self.ready_since = (self.ready_since or context.now) if self.is_ready else 0
        self.due_at = self.next_due()
        event = copied(context.event)
        event.revision, event.kind, event.paused = self.revision, kind, self.paused
        if config is not None:
            event.config.CopyFrom(config)
        if run is not None:
            event.run.CopyFrom(run)
        if ending is not None:
            event.ending.CopyFrom(ending)
        self.changes.append(Change(event, list(self._touched.values()), self._pieces))
        self._touched, self._pieces = {}, []

    # Loading, committing and undoing

    def load(self, open_ids: set[str], fresh: Iterable[Entry]) -> None:
        """Catches up with the store, given the open ids and the entries that have changed."""
        for entry_id in self.entries.keys() - open_ids:
            self._swap(entry_id, None)
        for entry in fresh:
            self._swap(entry.id, entry)
        self.due_at = self.next_due()

    def mark(self) -> Mark:
        return _field_values(self), len(self._journal), len(self.changes)

    def rollback(self, mark: Mark) -> None:
        values, journal_length, change_count = mark
        while len(self._journal) > journal_length:
            self._swap(*self._journal.pop())
        for name, value in zip(_FIELDS, values, strict=True):
            setattr(self, name, value)
        del self.changes[change_count:]
        self._touched, self._pieces = {}, []

    def commit(self) -> list[Change]:
        changes, self.changes, self._journal = self.changes, [], []
        return changes

    def _swap(self, entry_id: str, entry: Entry | None) -> Entry | None:
        old = self.entries.pop(entry_id, None)
        if old:
            order = self._order[old.head.state]
            del order[bisect_left(order, (old.head.position, entry_id))]
            self._tally(old, -1)
        if entry and entry.head.state in OPEN:
            self.entries[entry_id] = entry
            insort(self._order[entry.head.state], (entry.head.position, entry_id))
            self._tally(entry, 1)
        return old

    def _tally(self, entry: Entry, sign: int) -> None:
        self.open_bytes += sign * entry.body.size
        head = entry.head
        if head.state == QUEUED:
            self.held_count += sign * head.held
            self.send_now_count += sign * head.send_now
