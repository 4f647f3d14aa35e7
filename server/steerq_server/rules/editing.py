"""Changing one message: Edit, Merge, Cancel and Retry."""

from typing import TypeVar

from google.protobuf.field_mask_pb2 import FieldMask

from steerq.v1 import queue_pb2, session_pb2
from steerq.v1.message_pb2 import Payload
from steerq_server.rules import folding, limits
from steerq_server.rules.access import Action, rights
from steerq_server.rules.admission import PayloadRequest, put_within_limits
from steerq_server.rules.attachments import claim_uploads
from steerq_server.rules.callers import Caller
from steerq_server.rules.command import Request, named_message, wrong_state
from steerq_server.rules.context import Context, Outcome
from steerq_server.rules.entry import (
    CANCELLED,
    FAILED,
    FOLDED,
    PARKED,
    QUEUED,
    STEERING,
    WAITING,
    Body,
    Entry,
    changed,
)
from steerq_server.rules.errors import Refusal, invalid
from steerq_server.rules.metadata import check_metadata
from steerq_server.rules.session import Session
from steerq_server.rules.steerability import check_steer_length, unsupported
from steerq_server.rules.validation import (
    check_id,
    check_optional_id,
    normalize_payload,
    past_limit,
)

_EDITABLE_FIELDS = [field.name for field in Payload.DESCRIPTOR.fields if field.name != "kind"]

_R = TypeVar(
    "_R",
    queue_pb2.MergeRequest,
    queue_pb2.CancelRequest,
    queue_pb2.RetryRequest,
    queue_pb2.PromoteRequest,
    queue_pb2.DemoteRequest,
)


class MessageRequest(Request[_R]):
    """A request about one message."""

    def validate(self) -> None:
        self.message_ids = (check_id("message_id", self.request.message_id),)

    def target(self, session: Session, context: Context) -> Entry:
        return named_message(session, context, self.request.message_id)


class Edit(PayloadRequest[queue_pb2.EditRequest]):
    action = Action.CHANGE_OWN

    def validate(self) -> None:
        request = self.request
        self.message_ids = (check_id("message_id", request.message_id),)
        if not request.version:
            raise invalid("version", "is required: give the version that you saw")
        self.mask = FieldMask(paths=request.update_mask.paths or ["content"])
        if not set(self.mask.paths) <= set(_EDITABLE_FIELDS):
            raise invalid("update_mask", f"may name only {', '.join(_EDITABLE_FIELDS)}")
        # Only the new values can be checked yet, and the content may well be blank.
        named = Payload()
        self.mask.MergeMessage(request.payload, named)
        named.content = named.content.replace("\0", "")
        request.payload.CopyFrom(named)
        normalize_payload(changed(named, content=named.content.strip() or "."))
        self.carry(request.payload)

    def decide(self, session: Session, context: Context) -> Outcome:
        entry = named_message(session, context, self.request.message_id)
        _check_sender(self.caller, entry)
        if entry.head.state not in WAITING:
            raise wrong_state(entry, "waiting")
        if not entry.is_editable:
            raise Refusal(
                "MESSAGE_NOT_EDITABLE",
                "The message has been handed out once, so its content is fixed. Cancel it instead.",
            )
        _check_version(entry, self.request.version)

        old = entry.body.decode()
        payload = old.payload
        new = claim_uploads(self.payload, self.key, self.caller, context)
        self.mask.MergeMessage(
            new, payload, replace_message_field=True, replace_repeated_field=True
        )
        normalize_payload(payload)
        if entry.head.state == STEERING and session.run:
            check_steer_length(payload)
            if refusal := unsupported(session.run, payload):
                raise refusal
        head = changed(entry.head, version=entry.head.version + 1)
        entry = put_within_limits(session, Entry(entry.id, head, Body.of(payload, old.request_ids)))
        session.record(session_pb2.EVENT_KIND_MESSAGE_EDITED, context)
        return Outcome(session.revision, (entry,))


class Merge(MessageRequest[queue_pb2.MergeRequest]):
    action = Action.REWORK

    def validate(self) -> None:
        super().validate()
        check_optional_id("above_id", self.request.above_id)

    def decide(self, session: Session, context: Context) -> Outcome:
        if not context.settings.merge_enabled:
            raise Refusal("MERGE_DISABLED", "Merging by hand is switched off in the settings.")
        lower = self.target(session, context)
        if lower.head.state != QUEUED:
            raise wrong_state(lower, "queued")
        upper = session.above(lower)
        if self.request.above_id and (not upper or upper.id != self.request.above_id):
            raise queue_changed()
        if not upper:
            raise _not_mergeable("first", "it is first in the queue")
        self._check_mergeable(upper, lower)

        entry = _merged(upper, lower)
        session.put(lower.closed(FOLDED, folded_into=upper.id))
        put_within_limits(session, entry)
        session.record(session_pb2.EVENT_KIND_MESSAGES_MERGED, context)
        return Outcome(session.revision, (entry,))

    def _check_mergeable(self, upper: Entry, lower: Entry) -> None:
        both = upper, lower
        task = upper.head.sender_task_id
        one_task = task and task == lower.head.sender_task_id
        if not (one_task or all(self.caller.sent(entry.head) for entry in both)):
            raise _not_mergeable("sender", "they are neither both yours nor from one agent task")
        if not all(entry.is_editable for entry in both):
            raise _not_mergeable("handed_out", "one has been handed out")
        if not all(folding.is_ordinary_prompt(entry.head, entry.payload) for entry in both):
            raise _not_mergeable("kind", "one is not an ordinary prompt")


class Cancel(MessageRequest[queue_pb2.CancelRequest]):
    action = Action.CHANGE_OWN

    def decide(self, session: Session, context: Context) -> Outcome:
        entry = self.target(session, context)
        if Action.CONTROL not in rights(self.caller, session):
            _check_sender(self.caller, entry)
        if entry.head.state not in (*WAITING, PARKED, FAILED):
            raise wrong_state(entry, "waiting")
        if self.request.version:
            _check_version(entry, self.request.version)
        entry = session.put(entry.closed(CANCELLED))
        session.record(session_pb2.EVENT_KIND_MESSAGE_CANCELLED, context)
        return Outcome(session.revision, (entry,))


class Retry(MessageRequest[queue_pb2.RetryRequest]):
    action = Action.CONTROL

    def decide(self, session: Session, context: Context) -> Outcome:
        entry = self.target(session, context)
        if entry.head.state == PARKED:
            _check_sender(self.caller, entry)
        elif entry.head.state != FAILED:
            raise wrong_state(entry, "failed or parked", "MESSAGE_NOT_RETRYABLE")
        # A new version stores the body again, in case retention is erasing the old one.
        entry = entry.requeued(
            session.front(1)[0],
            version=entry.head.version + 1,
            max_attempts=entry.head.attempt + limits.ATTEMPTS,
            failure_reason="",
        )
        put_within_limits(session, entry)
        session.record(session_pb2.EVENT_KIND_MESSAGE_RETRIED, context)
        return Outcome(session.revision, (entry,))


def queue_changed() -> Refusal:
    return Refusal("QUEUE_CHANGED", "The queue has changed since you read it. Read it again.")


def _merged(upper: Entry, lower: Entry) -> Entry:
    added = lower.body.decode()
    fold = folding.join(
        upper, added.payload, added.request_ids, folding.BLANK_LINE, lower.head.parts
    )
    too_large = _not_mergeable("limit", "together they would be past a limit")
    if not fold:
        raise too_large
    whole = fold.entry.body.decode()
    metadata = whole.payload.metadata
    for key, value in added.payload.metadata.fields.items():
        if key not in metadata.fields:
            metadata.fields[key].CopyFrom(value)
    try:
        check_metadata("metadata", metadata)
    except Refusal:
        raise too_large from None
    if past_limit(whole.payload):
        raise too_large
    send_now = upper.head.send_now or lower.head.send_now
    head = changed(fold.entry.head, send_now=send_now, held=upper.head.held and not send_now)
    return Entry(upper.id, head, Body.encode(whole))


def _check_sender(caller: Caller, entry: Entry) -> None:
    if not caller.sent(entry.head):
        raise Refusal("PERMISSION_DENIED", "Only its sender may do that to a message.")


def _check_version(entry: Entry, seen: int) -> None:
    if entry.head.version != seen:
        raise Refusal(
            "MESSAGE_CHANGED",
            "The message has changed since you read it, perhaps by folding. Read it again.",
            version=entry.head.version,
        )


def _not_mergeable(cause: str, why: str) -> Refusal:
    return Refusal(
        "NOT_MERGEABLE", f"It cannot be merged with the entry above: {why}.", cause=cause
    )
