"""The schema as it is today. The migrations add up to it.

A session is one row of `sessions`. Each change to it raises its revision and adds a row to
`events`. A message's small, changing head is in `messages`; its payload is written once, to
`pieces`, and events and receipts refer to it by version.

Times are microseconds since 1970, from `steerq.now()`. Whatever is not queried is kept as
protobuf bytes: see records.proto.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

SCHEMA = "steerq"
metadata = MetaData(schema=SCHEMA)

# Compared by bytes: quick, and the same on every host.
_ID = Text(collation="C")
# Of a session: every user of the tenant is a member.
IS_SHARED = "users ? '*'"


def _key(*names: str) -> list[Column[Any]]:
    return [Column(name, _ID, primary_key=True) for name in ("tenant", "session_id", *names)]


def _required(**columns: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name, kind in columns.items()]


def _partial_index(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, postgresql_where=text(where))


def _upload_reference(**options: Any) -> ForeignKeyConstraint:
    names = ["tenant", "session_id", "upload_id"]
    return ForeignKeyConstraint(names, [f"uploads.{name}" for name in names], **options)


# A row is never deleted, so a revision is never reused.
sessions = Table(
    "sessions",
    metadata,
    *_key(),
    *_required(revision=BigInteger, previous_revision=BigInteger, record=LargeBinary),
    *_required(active=Boolean, deleted=Boolean),
    Column("users", JSONB),  # The owner and the members, if it has an owner.
    Column("ready_pool", _ID),
    Column("ready_since", BigInteger),
    Column("due_at", BigInteger),
    Column("stream", _ID),  # The holder of its live run.
    _partial_index("sessions_active", "tenant", "session_id", where="active"),
    _partial_index(
        "sessions_ready", "tenant", "ready_pool", "ready_since", where="ready_pool IS NOT NULL"
    ),
    _partial_index("sessions_due", "deleted", "due_at", where="due_at IS NOT NULL"),
    _partial_index("sessions_shared", "tenant", "session_id", where=IS_SHARED),
    _partial_index("sessions_stream", "stream", where="stream IS NOT NULL"),
    Index(
        "sessions_users",
        "users",
        postgresql_using="gin",
        postgresql_where=text("users IS NOT NULL"),
    ),
)

messages = Table(
    "messages",
    metadata,
    *_key("message_id"),
    *_required(revision=BigInteger, state=SmallInteger, held=Boolean, size=Integer),
    *_required(queued_at=BigInteger, run_id=_ID, folded_into=_ID, head=LargeBinary),
    Column("closed_at", BigInteger),  # Null while it is open. Retention counts from here.
    _partial_index("messages_open", "tenant", "session_id", where="closed_at IS NULL"),
    _partial_index("messages_closed", "closed_at", where="closed_at IS NOT NULL"),
)

# A version's body is the latest whole piece up to it, joined with the additions since.
pieces = Table(
    "pieces",
    metadata,
    *_key("message_id"),
    Column("version", Integer, primary_key=True),
    *_required(revision=BigInteger, whole=Boolean, body=LargeBinary),
)

events = Table(
    "events",
    metadata,
    *_key(),
    Column("revision", BigInteger, primary_key=True),
    # commit_id tells a writer whose connection broke whether this revision is its own.
    *_required(commit_id=BigInteger, size=Integer, at=BigInteger, record=LargeBinary),
    Index("events_at", "at"),
)

# Settings and preferences keep theirs under the empty session id, and runs under the empty actor.
receipts = Table(
    "receipts",
    metadata,
    *_key("request_id", "actor"),
    *_required(message_id=_ID, at=BigInteger, fingerprint=LargeBinary, outcome=LargeBinary),
    Index("receipts_at", "at"),
)

uploads = Table(
    "uploads",
    metadata,
    *_key("upload_id"),
    *_required(uploader=_ID, name=Text, mime_type=Text, size=BigInteger),
    *_required(lapses_at=BigInteger, review_at=BigInteger),
    Column("sha256", Text),  # Null until the last chunk is stored.
    Index("uploads_staged", "tenant", "uploader", "lapses_at"),
    Index("uploads_review", "review_at"),
)

chunks = Table(
    "chunks",
    metadata,
    *_key("upload_id"),
    Column("number", Integer, primary_key=True),
    *_required(data=LargeBinary),
    _upload_reference(name="chunks_upload", ondelete="CASCADE"),
)

# The foreign key is what stops retention from deleting an upload that a write is claiming.
claims = Table(
    "claims",
    metadata,
    *_key("message_id", "upload_id"),
    Column("version", Integer, primary_key=True),
    _upload_reference(name="claims_upload"),
    Index("claims_by_upload", "tenant", "session_id", "upload_id"),
)

# A row covers every stream whose id begins with its prefix: all of a replica's, or one that closed.
leases = Table(
    "leases",
    metadata,
    Column("prefix", _ID, primary_key=True),
    *_required(alive_until=BigInteger, lapses_at=BigInteger),
)

tokens = Table(
    "tokens",
    metadata,
    Column("token_id", _ID, primary_key=True),
    *_required(digest=LargeBinary, tenant=_ID, subject=_ID, role=Text),
    *_required(for_profile=Boolean, created_at=BigInteger),
    Column("revoked_at", BigInteger),
    Index("tokens_digest", "digest", unique=True),
)

settings = Table(
    "settings", metadata, Column("key", _ID, primary_key=True), *_required(value=JSONB)
)

preferences = Table(
    "preferences",
    metadata,
    Column("tenant", _ID, primary_key=True),
    Column("user_id", _ID, primary_key=True),
    *_required(during_run=SmallInteger),
)
