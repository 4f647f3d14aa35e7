"""Stored parts as the message lists that providers accept."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from steerq.transcript._parts import Part, as_text, is_steer, steer_text

Json = dict[str, Any]
AttachmentBlock = Callable[[Json], Json]

_NO_RESULT = {"result": "The call was interrupted before it returned.", "is_error": True}


@dataclass
class _Step:
    """What the model said in one reply, and each of its calls with the result."""

    said: list[Part] = field(default_factory=list)
    calls: list[tuple[Part, Part]] = field(default_factory=list)


def to_openai(parts: Sequence[Part], *, attachment: AttachmentBlock | None = None) -> list[Json]:
    """Chat Completions messages. Each steer is a user message, after any pending tool results.

    Args:
        attachment: Makes a content part of a steer's attachment. Without it, the text names them.
    """
    return _replay(parts, _openai_step, attachment)


def to_anthropic(parts: Sequence[Part], *, attachment: AttachmentBlock | None = None) -> list[Json]:
    """Messages API messages. Each steer is a user message, after any pending tool results.

    Args:
        attachment: Makes a content block of a steer's attachment. Without it, the text names them.
    """
    return _replay(parts, _anthropic_step, attachment)


def _replay(
    parts: Sequence[Part], render: Callable[[_Step], list[Json]], attachment: AttachmentBlock | None
) -> list[Json]:
    """The model's replies and the steers, in order. Providers refuse a reply that says nothing."""
    messages: list[Json] = []
    for step in list(_split(parts)):  # A step is yielded before its results are in.
        if not isinstance(step, _Step):
            messages.append(_user_message(step, attachment))
        elif any(part["type"] != "reasoning" for part in step.said):
            messages += render(step)
    return messages


def _openai_step(step: _Step) -> list[Json]:
    text = "\n\n".join(part["text"] for part in step.said if part["type"] == "text")
    reply: Json = {"role": "assistant", "content": text or None}
    if step.calls:
        reply["tool_calls"] = [_openai_call(call) for call, _ in step.calls]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": as_text(result["result"])}
        for call, result in step.calls
    ]
    return [reply, *results]


def _anthropic_step(step: _Step) -> list[Json]:
    reply: Json = {"role": "assistant", "content": list(map(_anthropic_block, step.said))}
    results = [_anthropic_result(call, result) for call, result in step.calls]
    return [reply, {"role": "user", "content": results}] if results else [reply]


def _split(parts: Sequence[Part]) -> Iterator[_Step | Part]:
    step = _Step()
    # A result may be stored after a steer that came during its call, so it is filled in later.
    awaited: dict[str, Part] = {}
    for part in parts:
        if is_steer(part):
            yield from (step, part)
            step = _Step()
        elif part["type"] == "tool_result":
            if result := awaited.pop(part["id"], None):
                result.update({"is_error": False, **part})
                yield step
                step = _Step()
        elif part["type"] == "tool_call":
            awaited[part["id"]] = dict(_NO_RESULT)
            step.said.append(part)
            step.calls.append((part, awaited[part["id"]]))
        elif (part["type"] == "text" and part["text"].strip()) or (
            part["type"] == "reasoning" and part.get("signature")
        ):
            step.said.append(part)
    yield step


def _user_message(steer: Part, attachment: AttachmentBlock | None) -> Json:
    if not (attachment and steer.get("attachments")):
        return {"role": "user", "content": steer_text(steer)}
    text = [{"type": "text", "text": steer["steer"]}] if steer["steer"].strip() else []
    return {"role": "user", "content": [*text, *map(attachment, steer["attachments"])]}


def _arguments(call: Part) -> Json:
    arguments = call.get("arguments")
    if isinstance(arguments, str):
        # A stop can cut streamed arguments short, and the history must still be accepted.
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return arguments if isinstance(arguments, dict) else {}


def _openai_call(call: Part) -> Json:
    function = {"name": call["name"], "arguments": as_text(_arguments(call))}
    return {"id": call["id"], "type": "function", "function": function}


def _anthropic_block(part: Part) -> Json:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] == "reasoning":
        return {"type": "thinking", "thinking": part["text"], "signature": part["signature"]}
    return {"type": "tool_use", "id": part["id"], "name": part["name"], "input": _arguments(part)}


def _anthropic_result(call: Part, result: Part) -> Json:
    block = {"type": "tool_result", "tool_use_id": call["id"], "content": as_text(result["result"])}
    return block | {"is_error": True} if result["is_error"] else block
