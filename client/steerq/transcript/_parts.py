"""The steer part, and its place among the others."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from steerq._views.message import Message

Part = dict[str, Any]


def steer_part(message: Message, index: int | None = None) -> Part:
    """A message as a part. Its index is the one that was acknowledged, unless given."""
    return {
        "type": "steer",
        "steer": message.content,
        "id": message.id,
        "index": message.index if index is None else index,
        "attachments": [each.to_dict() for each in message.attachments],
    }


def append_steer(parts: list[Part], message: Message) -> int:
    """Adds a pulled steer to `parts`, unless it is there. Returns the index to acknowledge."""
    for index, part in enumerate(parts):
        if is_steer(part) and part.get("id") == message.id:
            return index
    parts.append(steer_part(message, len(parts)))
    return len(parts) - 1


def splice(parts: Sequence[Part], steers: Iterable[Message | Part]) -> list[Part]:
    """A copy of one run's parts with each steer once, at its recorded index.

    The result is the same in whatever order, and however often, the steers are given. One whose
    index is past the end stands last, and moves to its place when the longer list is spliced.
    Messages that are the run's turn, or have not been acknowledged, are left out.
    """
    placed = [(at, part) for at, part in enumerate(parts) if is_steer(part)]
    known = {part.get("id") for _, part in placed}
    for steer in steers:
        if isinstance(steer, Message) and not _was_injected_as_steer(steer):
            continue
        part = as_part(steer)
        if part["id"] not in known:
            known.add(part["id"])
            placed.append((len(parts) + len(placed), part))

    result = [part for part in parts if not is_steer(part)]
    recorded = [(at if part.get("index") is None else part["index"], part) for at, part in placed]
    previous = -1
    # Ids sort in the order of admission, which settles steers that share an index.
    for index, part in sorted(recorded, key=lambda each: (each[0], each[1].get("id", ""))):
        previous = max(index, previous + 1)
        result.insert(previous, part)
    return result


def _was_injected_as_steer(message: Message) -> bool:
    failed_in_history = message.state == "failed" and message.index is not None
    return message.boundary > 0 and (
        message.state in ("injected", "delivered") or failed_in_history
    )


class IndexOffset:
    """Turns a framework's part indices, which know nothing of steers, into stored ones.

    Args:
        base: Where the framework's part 0 goes: `len(parts)` for a resumed run that counts anew.
    """

    def __init__(self, base: int = 0) -> None:
        self._base = base
        self._steers: list[int] = []

    def add_steer(self, index: int) -> None:
        """Notes a steer at this stored index. A repeat, or one that `base` covers, is ignored."""
        if index >= self._base:
            self._steers = sorted({*self._steers, index})

    def __call__(self, framework_index: int) -> int:
        """The part's stored index. Parts before a steer keep theirs, so late deltas find them."""
        index = self._base + framework_index
        for steer in self._steers:
            if steer <= index:
                index += 1
        return index


def is_steer(part: Part) -> bool:
    return bool(part["type"] == "steer")


def as_part(steer: Message | Part) -> Part:
    return steer_part(steer) if isinstance(steer, Message) else steer


def describe_attachment(attachment: Part) -> str:
    facts = (attachment.get(field) for field in ("name", "mime_type", "uri"))
    return f"[Attached: {', '.join(filter(None, facts))}]"


def steer_text(part: Part) -> str:
    """What the steer says, and a line for each attachment."""
    lines = [part["steer"], *map(describe_attachment, part.get("attachments", ()))]
    return "\n".join(line for line in lines if line.strip())


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
