"""When two messages become one entry, and what that entry holds."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from steerq.v1.message_pb2 import (
    MESSAGE_KIND_PROMPT,
    ContextFile,
    EntityReference,
    Message,
    Payload,
)
from steerq_server.rules import limits
from steerq_server.rules.callers import Caller, Kind
from steerq_server.rules.entry import Body, Entry, changed
from steerq_server.rules.metadata import canonical
from steerq_server.rules.validation import past_limit

BLANK_LINE = "\n\n"
RULED_LINE = "\n\n---\n\n"

_T = TypeVar("_T")


class Fold(NamedTuple):
    entry: Entry
    addition: bytes  # All that the store must add, however long the entry has grown.


def fold(tail: Entry, sender: Caller, incoming: Payload, request_ids: list[str]) -> Fold | None:
    """The tail with a new message folded in, if all five rules allow it."""
    # 1. The same user, or agents of one named task and one session.
    if not sender.sent(tail.head) or (sender.kind is Kind.AGENT and not sender.task_id):
        return None

    # 2. Both are ordinary prompts. A message with a coalesce key is never offered here.
    whole = tail.body.decode()
    kept = whole.payload
    if not is_ordinary_prompt(tail.head, kept) or incoming.kind != MESSAGE_KIND_PROMPT:
        return None

    # 3. The tail is still just waiting.
    if not takes_more(tail):
        return None

    # 4. They would run the same way.
    if not (
        kept.task_id == incoming.task_id
        and kept.model == incoming.model
        and kept.plan_mode == incoming.plan_mode
        and _same_metadata(kept, incoming)
    ):
        return None

    # 5. The result is within every limit.
    return _join(tail, whole, incoming, request_ids, BLANK_LINE, parts=1)


def _same_metadata(first: Payload, second: Payload) -> bool:
    has_any = first.HasField("metadata") or second.HasField("metadata")
    return not has_any or canonical(first.metadata) == canonical(second.metadata)


def is_ordinary_prompt(head: Message, payload: Payload) -> bool:
    return (
        payload.kind == MESSAGE_KIND_PROMPT
        and head.queued_by not in ("workflow", "server")
        and not head.coalesce_key
    )


def takes_more(entry: Entry) -> bool:
    head = entry.head
    return entry.is_editable and not (head.held or head.send_now or head.steered)


def join(
    upper: Entry, lower: Payload, request_ids: Iterable[str], separator: str, parts: int = 1
) -> Fold | None:
    """The upper entry with the lower's text and lists added. None if that is past a limit."""
    return _join(upper, upper.body.decode(), lower, request_ids, separator, parts)


def _join(
    upper: Entry,
    whole: Message,
    lower: Payload,
    request_ids: Iterable[str],
    separator: str,
    parts: int,
) -> Fold | None:
    """`whole` is the upper entry's decoded body, and becomes the result's."""
    parts += upper.head.parts
    if parts > limits.PARTS:
        return None
    kept = whole.payload
    kept_text, added_text = kept.content, lower.content
    if kept_text and added_text:
        added_text = separator + added_text
    addition = Message(request_ids=request_ids)
    added = addition.payload
    added.content = added_text
    has_lists = lower.attachments or lower.entity_references or lower.context_files
    if has_lists:
        added.attachments.extend(lower.attachments)
        added.entity_references.extend(
            _new(kept.entity_references, lower.entity_references, _reference_identity)
        )
        added.context_files.extend(_new(kept.context_files, lower.context_files, _file_identity))

    encoded = addition.SerializeToString()
    whole.MergeFromString(encoded)
    kept.content = kept_text + added_text
    body = Body.of_joined(whole, (*upper.body.pieces, encoded))
    if body.size > limits.PAYLOAD_BYTES or (has_lists and past_limit(kept)):
        return None
    head = changed(upper.head, version=upper.head.version + 1, parts=parts)
    return Fold(Entry(upper.id, head, body), encoded)


def _new(kept: Iterable[_T], added: Iterable[_T], identity: Callable[[_T], Hashable]) -> list[_T]:
    seen = {identity(item) for item in kept}
    new = []
    for item in added:
        if identity(item) not in seen:
            seen.add(identity(item))
            new.append(item)
    return new


def _reference_identity(reference: EntityReference) -> Hashable:
    fields = reference.provider, reference.kind, reference.scope, reference.id
    return tuple(field.strip() for field in fields)


def _file_identity(file: ContextFile) -> Hashable:
    return file.path, file.name, file.is_directory if file.HasField("is_directory") else None
