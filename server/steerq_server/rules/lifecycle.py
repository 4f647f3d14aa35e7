"""A session as a whole: reading, configuring and deleting it."""

from google.protobuf.field_mask_pb2 import FieldMask

from steerq.v1 import queue_pb2, session_pb2
from steerq_server.rules import limits
from steerq_server.rules.access import Action, authorize, visible
from steerq_server.rules.callers import Caller
from steerq_server.rules.command import Command, Request
from steerq_server.rules.context import Context, Key, Outcome
from steerq_server.rules.endings import end_run
from steerq_server.rules.entry import CANCELLED, OPEN, copied
from steerq_server.rules.errors import invalid
from steerq_server.rules.session import DEFAULT_CONFIG, Session
from steerq_server.rules.validation import check_count, check_optional_id, check_user_id

_CONFIG_FIELDS = list(session_pb2.SessionConfig.DESCRIPTOR.fields_by_name)


class Read(Command):
    """The session and its open messages, by state and then position."""

    only_reads = True

    def __init__(self, key: Key, caller: Caller) -> None:
        self.key = key
        self.caller = caller

    def run(self, session: Session, context: Context) -> Outcome:
        if not visible(self.caller, Action.READ, session):
            session = Session(self.key)
        entries = [entry for state in OPEN for entry in session.scan(state)]
        described = session.describe(context.settings.max_per_session)
        return Outcome(session.revision, entries, session=described)


class Refresh(Command):
    """Changes nothing. Deciding it brings a replica up to date with the session."""

    only_reads = True

    def __init__(self, key: Key) -> None:
        self.key = key

    def run(self, session: Session, context: Context) -> Outcome:
        return Outcome(session.revision)


class Configure(Request[queue_pb2.ConfigureSessionRequest]):
    action = Action.MANAGE

    def validate(self) -> None:
        config = self.request.config
        paths = self.request.update_mask.paths or [field.name for field, _ in config.ListFields()]
        if not set(paths) <= set(_CONFIG_FIELDS):
            raise invalid("update_mask", f"may name only {', '.join(_CONFIG_FIELDS)}")
        self.mask = FieldMask(paths=paths)
        if config.owner:
            check_user_id("owner", config.owner)
        check_count("members", config.members, limits.MEMBERS)
        for member in config.members:
            if member != "*":
                check_user_id("members", member)
        for field in ("task_id", "parent_task_id", "pool"):
            check_optional_id(field, getattr(config, field))

    def decide(self, session: Session, context: Context) -> Outcome:
        config = copied(session.config)
        self.mask.MergeMessage(self.request.config, config, replace_repeated_field=True)
        session.config = config
        session.record(session_pb2.EVENT_KIND_SESSION_CONFIGURED, context, config=config)
        return Outcome(session.revision, config=config)


class Delete(Request[queue_pb2.DeleteSessionRequest]):
    action = Action.MANAGE

    def validate(self) -> None:
        self.receipt_key = None  # The tombstone answers a repeat.

    def authorize(self, session: Session) -> None:
        authorize(self.caller, self.action, session)

    def decide(self, session: Session, context: Context) -> Outcome:
        if not session.deleted_at:
            if session.run:
                end_run(session, context, session_pb2.RUN_OUTCOME_ABORTED)
            for entry in session.listed(*OPEN):
                session.put(entry.closed(CANCELLED))
            session.config, session.paused = DEFAULT_CONFIG, False
            session.sequence, session.id_prefix = 0, ""
            session.deleted_at = context.now
            session.record(session_pb2.EVENT_KIND_SESSION_DELETED, context)
        return Outcome(session.revision)


class NoteErased(Command):
    """Follows the erasure of a deleted session's rows, and frees its id after retention.

    The revision goes on counting, so no cache or cursor takes a new session for the old one.
    """

    def __init__(self, key: Key, deleted_at: int, retention: int) -> None:
        self.key = key
        self.deleted_at = deleted_at
        self.retention = retention

    def run(self, session: Session, context: Context) -> Outcome:
        if session.deleted_at == self.deleted_at:
            session.erased_until = self.deleted_at + self.retention
            if session.erased_until <= context.now:
                session.deleted_at = session.erased_until = 0
            session.record(session_pb2.EVENT_KIND_SESSION_DELETED, context)
        return Outcome(session.revision)
