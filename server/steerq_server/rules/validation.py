"""The shape of requests, checked before any session is read."""

import re
from collections.abc import Sized

from google.protobuf.descriptor import EnumDescriptor

from steerq.v1.message_pb2 import MESSAGE_KIND_PROMPT, Attachment, MessageKind, Payload
from steerq_server.rules import limits
from steerq_server.rules.errors import Refusal, invalid, over_limit
from steerq_server.rules.metadata import check_metadata

RESERVED_NAMES = frozenset({"agent", "workflow", "server", "*"})

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_WEB_URL = re.compile(r"https?://[^/?#\s][^\x00-\x1f\x7f]*", re.IGNORECASE)
_URI = re.compile(r"[a-z][a-z0-9+.-]*:[^\x00-\x1f\x7f]+", re.IGNORECASE)
_KIND_BYTES = 2
_MAX_CHARACTER_BYTES = 4
_SURELY_FITS = limits.PAYLOAD_BYTES // 5  # Code points, at up to four bytes each.


def check_id(field: str, value: str, limit: int = limits.ID_BYTES) -> str:
    if 0 < len(value) * _MAX_CHARACTER_BYTES <= limit and value.isprintable():
        return value
    if not value:
        raise invalid(field, "is required")
    if (size := len(value.encode())) > limit:
        raise over_limit(field, size, limit, "bytes")
    if _CONTROL.search(value):
        raise invalid(field, "must not contain control characters, such as a line break")
    return value


def check_optional_id(field: str, value: str, limit: int = limits.ID_BYTES) -> str:
    return value and check_id(field, value, limit)


def check_user_id(field: str, value: str) -> str:
    if value in RESERVED_NAMES:
        raise invalid(field, f'cannot be "{value}", which is reserved')
    return check_id(field, value)


def check_reason(value: str) -> str:
    if (size := len(value.encode())) > limits.REASON_BYTES:
        raise over_limit("reason", size, limits.REASON_BYTES, "bytes")
    return value


def check_count(field: str, items: Sized, limit: int) -> None:
    if len(items) > limit:
        raise over_limit(field, len(items), limit, "items")


def check_enum(field: str, value: int, enum: EnumDescriptor) -> None:
    if value not in enum.values_by_number:
        raise invalid(field, f"has the unknown value {value}")


def payload_size(payload: Payload) -> int:
    """Its encoded size, less the kind, which the service fills in."""
    return payload.ByteSize() - _KIND_BYTES


def normalize_payload(payload: Payload) -> None:
    """Removes NULs from the content, fills in the kind, and refuses what is malformed."""
    content = payload.content
    if "\0" in content:
        content = payload.content = content.replace("\0", "")
    if (not content or content.isspace()) and not payload.attachments:
        raise invalid("content", "is blank, and there is no attachment")
    if content and len(content) <= _SURELY_FITS and len(payload.ListFields()) == 1:
        payload.kind = MESSAGE_KIND_PROMPT
        return  # Most messages are only text.
    if payload.kind:
        check_enum("kind", payload.kind, MessageKind.DESCRIPTOR)
    else:
        payload.kind = MESSAGE_KIND_PROMPT
    check_optional_id("task_id", payload.task_id)
    check_optional_id("model", payload.model)
    if payload.HasField("metadata"):
        check_metadata("metadata", payload.metadata)
    if refusal := past_limit(payload):
        raise refusal
    for attachment in payload.attachments:
        _check_attachment(attachment)
    for reference in payload.entity_references:
        if not (reference.provider.strip() and reference.kind.strip() and reference.id.strip()):
            raise invalid("entity_references", "each need a provider, a kind and an id")
        if reference.url and not _WEB_URL.fullmatch(reference.url):
            raise invalid("entity_references.url", "must be an http or https URL")
    for file in payload.context_files:
        if not file.path:
            raise invalid("context_files.path", "is required")


def past_limit(payload: Payload) -> Refusal | None:
    """The first limit that a payload exceeds, of those that joining two can."""
    if attachments := payload.attachments:
        if len(attachments) > limits.ATTACHMENTS:
            return over_limit("attachments", len(attachments), limits.ATTACHMENTS, "items")
        if (size := sum(each.size_bytes for each in attachments)) > limits.ATTACHMENT_BYTES:
            return over_limit("attachments", size, limits.ATTACHMENT_BYTES, "bytes")
    if (count := len(payload.entity_references)) > limits.ENTITY_REFERENCES:
        return over_limit("entity_references", count, limits.ENTITY_REFERENCES, "items")
    if (count := len(payload.context_files)) > limits.CONTEXT_FILES:
        return over_limit("context_files", count, limits.CONTEXT_FILES, "items")
    if (size := payload_size(payload)) > limits.PAYLOAD_BYTES:
        return over_limit("message", size, limits.PAYLOAD_BYTES, "bytes")
    return None


def _check_attachment(attachment: Attachment) -> None:
    check_optional_id("attachments.name", attachment.name, limits.NAME_BYTES)
    check_optional_id("attachments.mime_type", attachment.mime_type)
    if attachment.HasField("upload_id"):
        check_id("attachments.upload_id", attachment.upload_id)
    elif not _URI.fullmatch(attachment.uri):
        raise invalid("attachments", "each need an upload_id, or a uri with a scheme")
