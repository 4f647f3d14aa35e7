"""Steers for runtimes that build one user message for each request."""

from collections.abc import Iterable
from typing import Any

from steerq._views.message import Message
from steerq.transcript._parts import Part, as_part, steer_text

_TAG = "USER_MID_TASK_MESSAGE"


def mid_task_block(steers: Iterable[Message | Part]) -> str:
    """The steers in order, each between [USER_MID_TASK_MESSAGE] markers. Empty if none."""
    # A marker within the text is defused, so that a steer cannot end its own block.
    texts = (steer_text(as_part(steer)).replace(f"{_TAG}]", f"{_TAG}\\]") for steer in steers)
    return "\n".join(f"[{_TAG}]\n{text}\n[/{_TAG}]" for text in texts)


def with_mid_task_block(
    tool_results: Iterable[dict[str, Any]], steers: Iterable[Message | Part]
) -> list[dict[str, Any]]:
    """A user message's content: the tool results, then one text block if there are steers."""
    block = mid_task_block(steers)
    return [*tool_results, *([{"type": "text", "text": block}] if block else [])]
