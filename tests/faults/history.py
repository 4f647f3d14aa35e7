"""What everyone saw of one session. Times are this machine's, which is also the database's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from zlib import crc32

OPEN = {"queued", "steering", "claimed", "injected", "parked"}
ADMISSIONS = {"enqueue", "steer", "send", "interrupt", "append"}
SENDERS = ("alice", "bob")


def digest(content):
    return crc32(content.encode())


class Seen(NamedTuple):
    """A message at one moment, with its content reduced to a digest."""

    id: str
    state: str
    version: int = 1
    attempt: int = 0
    digest: int = 0
    run: str | None = None
    position: int = 0
    held: bool = False
    send_now: bool = False

    @classmethod
    def of(cls, message):
        return cls(
            message.id,
            message.state,
            message.version,
            message.attempt,
            digest(message.content),
            message.run_id,
            message.position,
            message.held,
            message.send_now,
        )


class Request(NamedTuple):
    """A request and its answer. A message's text is the id of the request that sent it."""

    id: str
    sender: str
    operation: str
    answered_at: float
    refusal: str | None = None
    revision: int | None = None  # Not every reply names one.
    message: Seen | None = None
    order: tuple[str, ...] = ()  # What a reorder asked for.


class RunState(NamedTuple):
    id: str
    state: str
    outcome: str | None = None
    resume_offered: bool = False


class Event(NamedTuple):
    """What a watcher was told. The kind of a snapshot is "snapshot" or "reset"."""

    revision: int
    kind: str
    messages: tuple[Seen, ...] = ()
    run: RunState | None = None
    sent_back: tuple[str, ...] = ()
    time: float = 0.0

    @classmethod
    def of(cls, event):
        kind, run, time = event.kind, event.run, event.time
        return cls(
            event.revision,
            "reset" if kind == "snapshot" and event.reset else kind,
            tuple(map(Seen.of, event.messages)),
            run and RunState(run.id, run.state, run.outcome, run.resume_offered),
            tuple(event.ending.sent_back_ids) if kind == "run_ended" else (),
            time.timestamp() if time else 0.0,
        )


class Reading(NamedTuple):
    """A call of `status`."""

    began: float
    revision: int
    messages: tuple[Seen, ...]


class Stored(NamedTuple):
    """A message as it was listed at the end."""

    message: Seen
    sender: str
    request_ids: list[str]
    words: list[str]


class Step(NamedTuple):
    """Something that a worker's handler did."""

    run: str
    kind: str  # "turn", "resumed", "pull", "saved" or "finished".
    began: float
    ended: float
    messages: tuple[Seen, ...] = ()
    exhaustive: bool = False  # A pull that the service answered, and no limit or stop cut short.
    outcome: str | None = None
    came_back: tuple[str, ...] = ()  # What the reply to a finish left undelivered.


class Probe(NamedTuple):
    """A call by someone with no right to it. `result` is the refusal, "nothing" or "success"."""

    who: str
    operation: str
    result: str


@dataclass
class History:
    session: str
    requests: list[Request] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # A watcher's, from before the first write.
    guest_events: list[Event] = field(default_factory=list)  # A member's who comes and goes.
    readings: list[Reading] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    outages: list[tuple[float, float]] = field(default_factory=list)  # Postgres was down.
    stored: list[Stored] = field(default_factory=list)
    revision: int = 0  # That of `stored`.
    closed_at: float = 0.0

    def replay(self) -> Iterator[tuple[Event, dict[str, Seen]]]:
        """Each event, with every message as it was just before."""
        latest = {}
        for event in self.events:
            yield event, latest
            for message in event.messages:
                latest[message.id] = message

    def states_at(self, revisions) -> Iterator[tuple[int, dict[str, Seen]]]:
        """Every message as of each of these revisions that the watcher saw."""
        latest = {}
        for event in self.events:
            for message in event.messages:
                latest[message.id] = message
            if event.revision in revisions:
                yield event.revision, latest

    def claims(self) -> Iterator[tuple[Event, Seen]]:
        """Each hand-out that the service recorded."""
        for event, before in self.replay():
            for message in event.messages:
                if message.state == "claimed":
                    old = before.get(message.id)
                    if not old or old.state != "claimed":
                        yield event, message

    def handouts(self) -> Iterator[tuple[Step, Seen]]:
        """Each message that a handler was given, in order."""
        for step in self.steps:
            if step.kind in ("turn", "pull"):
                for message in step.messages:
                    yield step, message
