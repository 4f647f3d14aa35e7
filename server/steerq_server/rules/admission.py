"""How a message gets into the queue: Enqueue, coalescing and Append."""

from hashlib import blake2b
from typing import Any, TypeVar

from steerq.v1 import session_pb2
from steerq.v1.message_pb2 import MESSAGE_KIND_PROMPT, Message, MessageState, Payload
from steerq.v1.queue_pb2 import AppendRequest, EditRequest, EnqueueRequest
from steerq.v1.steering_pb2 import SteerRequest
from steerq_server.rules import folding, limits
from steerq_server.rules.access import Action, denied
from steerq_server.rules.attachments import claim_uploads, describe_upload
from steerq_server.rules.callers import Kind
from steerq_server.rules.command import Request
from steerq_server.rules.context import Context, Outcome
from steerq_server.rules.entry import QUEUED, Body, Entry, changed, copied, upload_ids
from steerq_server.rules.errors import Refusal
from steerq_server.rules.metadata import canonical
from steerq_server.rules.session import Session
from steerq_server.rules.validation import check_optional_id, normalize_payload

_R = TypeVar("_R", EnqueueRequest, AppendRequest, SteerRequest, EditRequest)


class PayloadRequest(Request[_R]):
    """A request that brings a user's text, and perhaps uploads."""

    payload: Payload

    def carry(self, payload: Payload) -> None:
        self.payload = payload
        content = payload.content
        self.size = payload.ByteSize()
        self.upload_ids = upload_ids(payload)
        if self.caller.is_person:
            self.moderated_text = content

    def claimed_payload(self, context: Context) -> Payload:
        if not self.upload_ids:
            return self.payload
        return claim_uploads(self.payload, self.key, self.caller, context)

    def comparable(self, context: Context) -> bytes:
        if not self.upload_ids and not self.payload.HasField("metadata"):
            return super().comparable(context)
        request: Any = copied(self.request)
        for attachment in request.payload.attachments:
            if describe_upload(attachment, self.key, self.caller, context):
                attachment.ClearField("upload_id")  # The same bytes may be uploaded twice.
        request.payload.ClearField("metadata")
        metadata = canonical(self.payload.metadata) if self.payload.metadata.fields else ""
        return bytes(request.SerializeToString()) + metadata.encode()


class Admission(PayloadRequest[_R]):
    """A request that makes a new message."""

    may_fold = True

    def accept(self, payload: Payload) -> None:
        normalize_payload(payload)
        if payload.kind != MESSAGE_KIND_PROMPT and not self.caller.principal.is_backend:
            raise denied(Action.SET_KIND)
        self.carry(payload)

    def give_up_folding(self) -> bool:
        folded, self.may_fold = self.may_fold, False
        return folded

    @property
    def request_ids(self) -> list[str]:
        return [self.request_id] if self.request_id else []

    def enqueue(self, session: Session, context: Context) -> Outcome:
        check_capacity(session, context)
        payload = self.claimed_payload(context)
        if context.settings.auto_merge_enabled and self.may_fold and (tail := session.tail):
            fold = folding.fold(tail, self.caller, payload, self.request_ids)
            if fold:
                entry = put_within_limits(session, *fold)
                session.record(session_pb2.EVENT_KIND_MESSAGE_FOLDED, context)
                return Outcome(session.revision, (entry,), folded=True)
        return self.enqueue_separately(session, context, payload)

    def enqueue_separately(
        self, session: Session, context: Context, payload: Payload, **marks: Any
    ) -> Outcome:
        config = self.adopt(session)
        entry = self.admit(session, context, payload, QUEUED, **marks)
        session.record(session_pb2.EVENT_KIND_MESSAGE_QUEUED, context, config=config)
        return Outcome(session.revision, (entry,))

    def adopt(self, session: Session) -> session_pb2.SessionConfig | None:
        """The user for whom a session's first message is sent becomes its owner."""
        if self.caller.kind is not Kind.USER or not session.is_unclaimed:
            return None
        session.config = changed(session.config, owner=self.caller.name)
        return session.config

    def admit(
        self,
        session: Session,
        context: Context,
        payload: Payload,
        state: MessageState.ValueType,
        **marks: Any,
    ) -> Entry:
        if not session.id_prefix:
            salt = blake2b(repr((session.key, context.now)).encode(), digest_size=7)
            session.id_prefix = f"msg_{salt.hexdigest()}"
        position = session.back()
        message_id = f"{session.id_prefix}{position:010x}"
        head = Message(**marks)
        head.id, head.state, head.position = message_id, state, position
        head.version, head.parts, head.max_attempts = 1, 1, limits.ATTEMPTS
        head.queued_by = self.caller.name
        head.queued_at.CopyFrom(context.timestamp)
        if self.caller.kind is Kind.AGENT:
            head.sender_task_id = self.caller.task_id
            head.sender_session_id = self.caller.session_id
        entry = Entry(message_id, head, Body.of(payload, self.request_ids))
        return put_within_limits(session, entry)


class Enqueue(Admission[EnqueueRequest]):
    action = Action.ENQUEUE

    def validate(self) -> None:
        self.coalesce_key = check_optional_id("coalesce_key", self.request.coalesce_key)
        self.accept(self.request.payload)

    def decide(self, session: Session, context: Context) -> Outcome:
        if not self.coalesce_key:
            return self.enqueue(session, context)
        old = next(filter(self._replaces, session.scan(QUEUED)), None)
        if not old:
            check_capacity(session, context)
            payload = self.claimed_payload(context)
            return self.enqueue_separately(
                session, context, payload, coalesce_key=self.coalesce_key
            )
        head = changed(old.head, version=old.head.version + 1, parts=1, held=False)
        body = Body.of(self.claimed_payload(context), self.request_ids)
        entry = put_within_limits(session, Entry(old.id, head, body))
        session.record(session_pb2.EVENT_KIND_MESSAGE_COALESCED, context)
        return Outcome(session.revision, (entry,), coalesced=True)

    def _replaces(self, entry: Entry) -> bool:
        same_key = entry.head.coalesce_key == self.coalesce_key
        return same_key and entry.is_editable and self.caller.sent(entry.head)


class Append(Admission[AppendRequest]):
    action = Action.APPEND

    def validate(self) -> None:
        self.accept(Payload(content=self.request.content))

    def decide(self, session: Session, context: Context) -> Outcome:
        tail = session.tail
        if tail and self.may_fold and self.caller.sent(tail.head) and folding.takes_more(tail):
            fold = folding.join(tail, self.payload, self.request_ids, folding.RULED_LINE)
            if fold:
                entry = put_within_limits(session, *fold)
                session.record(session_pb2.EVENT_KIND_MESSAGE_APPENDED, context)
                return Outcome(session.revision, (entry,), folded=True)
        check_capacity(session, context)
        return self.enqueue_separately(session, context, self.payload)


def check_capacity(session: Session, context: Context) -> None:
    capacity = context.settings.max_per_session
    if capacity and session.runnable_count >= capacity:
        raise Refusal(
            "QUEUE_FULL",
            f"The queue is full, at {capacity:,} messages. Wait for a turn, or remove one.",
            limit=capacity,
            actual=session.runnable_count,
        )


def put_within_limits(session: Session, entry: Entry, addition: bytes | None = None) -> Entry:
    """Stores a new version, unless the session would hold too much, whatever its capacity."""
    session.put_version(entry, addition)
    if len(session.entries) > limits.OPEN_MESSAGES:
        raise _session_full(limits.OPEN_MESSAGES, "open messages")
    if session.open_bytes > limits.OPEN_BYTES:
        raise _session_full(limits.OPEN_BYTES, "bytes of open messages")
    return entry


def _session_full(limit: int, unit: str) -> Refusal:
    message = f"A session holds at most {limit:,} {unit}. Let some be delivered, or remove some."
    return Refusal("SESSION_FULL", message, limit=limit)
