"""Claiming uploads: all of a message's, or none."""

from steerq.v1.message_pb2 import Attachment, Payload
from steerq_server.rules.callers import Caller
from steerq_server.rules.context import Context, Key
from steerq_server.rules.entry import changed
from steerq_server.rules.errors import Refusal
from steerq_server.rules.validation import past_limit


def claim_uploads(payload: Payload, key: Key, caller: Caller, context: Context) -> Payload:
    """A copy in which each upload has its true size and digest."""
    claimed = changed(payload)
    for attachment in claimed.attachments:
        if attachment.upload_id and not describe_upload(attachment, key, caller, context):
            raise attachment_unavailable(attachment.upload_id)
    if refusal := past_limit(claimed):
        raise refusal
    return claimed


def describe_upload(attachment: Attachment, key: Key, caller: Caller, context: Context) -> bool:
    """Fills the attachment in from its upload. False if the caller cannot use that."""
    upload = context.uploads.get((key, attachment.upload_id))
    if not upload or upload.uploader != caller.identity:
        return False
    attachment.name = attachment.name or upload.attachment.name
    attachment.mime_type = attachment.mime_type or upload.attachment.mime_type
    attachment.size_bytes = upload.attachment.size_bytes
    attachment.sha256 = upload.attachment.sha256
    return True


def attachment_unavailable(upload_id: str) -> Refusal:
    return Refusal(
        "ATTACHMENT_UNAVAILABLE",
        "An upload is unknown, has lapsed, or was staged by someone else or for another session.",
        upload_id=upload_id,
    )
