"""Sessions, events and outcomes to and from their stored bytes."""

from steerq.v1.message_pb2 import Message
from steerq.v1.session_pb2 import Event
from steerq_server.rules.context import Key, Outcome
from steerq_server.rules.entry import Body, Entry
from steerq_server.rules.session import DEFAULT_CONFIG, Hold, Session
from steerq_server.store.records_pb2 import EventRecord, OutcomeRecord, SessionRecord

_PLAIN_FIELDS = [each.name for each in SessionRecord.DESCRIPTOR.fields if not each.message_type]

# These run for every change. Setting a field is quicker than passing it to a constructor.


def encode_session(session: Session) -> bytes:
    record = SessionRecord()
    record.config.CopyFrom(session.config)
    record.sequence = session.sequence
    record.id_prefix = session.id_prefix
    record.paused = session.paused
    record.last_run_id = session.last_run_id
    record.last_outcome = session.last_outcome
    record.ready_since = session.ready_since
    record.updated_at = session.updated_at
    if session.deleted_at:
        record.deleted_at, record.erased_until = session.deleted_at, session.erased_until
    if session.run:
        record.run.CopyFrom(session.run)
        record.clear_leftovers = session.clear_leftovers
        hold = record.hold
        hold.id, hold.subject, hold.stream, hold.generation = session.hold
    return record.SerializeToString()


def decode_session(session: Session, revision: int, encoded: bytes) -> Session:
    """Sets all of a session but its messages."""
    record = SessionRecord.FromString(encoded)
    session.revision = revision
    for name in _PLAIN_FIELDS:
        setattr(session, name, getattr(record, name))
    session.config = DEFAULT_CONFIG if record.config == DEFAULT_CONFIG else record.config
    session.run = record.run if record.HasField("run") else None
    hold = record.hold
    session.hold = Hold(hold.id, hold.subject, hold.stream, hold.generation)
    return session


def session_header(key: Key, revision: int | None, encoded: bytes | None) -> Session:
    """A session without its messages: enough to decide access."""
    session = Session(key)
    return decode_session(session, revision, encoded) if revision and encoded else session


def encode_event(event: Event, heads: list[bytes]) -> bytes:
    record = EventRecord()
    record.event = event.SerializeToString()
    record.heads.extend(heads)
    return record.SerializeToString()


def decode_event(encoded: bytes) -> tuple[Event, list[Message]]:
    record = EventRecord.FromString(encoded)
    return Event.FromString(record.event), heads_of(record)


def heads_of(record: EventRecord | OutcomeRecord) -> list[Message]:
    return [Message.FromString(each) for each in record.heads]


def encode_outcome(outcome: Outcome) -> bytes:
    record = OutcomeRecord()
    record.revision = outcome.revision
    record.folded = outcome.folded
    record.coalesced = outcome.coalesced
    record.degraded = outcome.degraded
    record.stopped_run_id = outcome.stopped_run_id
    for each in outcome.entries:
        record.heads.append(each.head.SerializeToString())
    if outcome.message_ids:
        record.message_ids.extend(outcome.message_ids)
    if outcome.config:
        record.config.CopyFrom(outcome.config)
    return record.SerializeToString()


def decode_outcome(record: OutcomeRecord, bodies: list[Body | None]) -> Outcome:
    """A message that retention has erased since is returned without its payload."""
    return Outcome(
        revision=record.revision,
        entries=[
            entry(head, body or _ERASED)
            for head, body in zip(heads_of(record), bodies, strict=True)
        ],
        folded=record.folded,
        coalesced=record.coalesced,
        degraded=record.degraded,  # type: ignore[arg-type]
        message_ids=record.message_ids,
        stopped_run_id=record.stopped_run_id,
        config=record.config if record.HasField("config") else None,
    )


def entry(head: Message, body: Body) -> Entry:
    return Entry(head.id, head, body)


_ERASED = Body(b"", 0, ())
