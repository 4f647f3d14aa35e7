"""steerq's messages as LangChain's, and what a history says of them."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage

from steerq._views.message import Message
from steerq.integrations._content import Media
from steerq.integrations._inbox import Inbox

History = Sequence[AnyMessage]

_INTERRUPTED = "The run ended before this call returned a result."


def places(history: History) -> dict[str, int]:
    return {message.id: index for index, message in enumerate(history) if message.id}


def is_answered(history: History) -> bool:
    return bool(history) and isinstance(last := history[-1], AIMessage) and not last.tool_calls


async def new_turn(inbox: Inbox, history: History) -> list[AnyMessage]:
    known = [
        (mark.get("steerq_id", each.id or ""), mark.get("steerq_version"))
        for each in history
        if isinstance(each, HumanMessage)
        for mark in [each.response_metadata]
    ]
    turn: list[AnyMessage] = []
    for message in inbox.new_turn(known):
        turn.append(await _human_message(inbox, message))
        if message.id in dict(known):
            turn[-1].id = None  # Under its old id it would replace the first asking, in place.
    return turn


async def new_steers(inbox: Inbox, history: History) -> list[AnyMessage]:
    known = places(history) if inbox.claimed else {}
    return [await _human_message(inbox, each) for each in inbox.claimed if each.id not in known]


def missing_results(history: History) -> list[AnyMessage]:
    """Results for the last batch's unfinished calls, without which a provider refuses the rest."""
    done: set[str | None] = set()
    for message in reversed(history):
        if isinstance(message, ToolMessage):
            done.add(message.tool_call_id)
            continue
        calls = message.tool_calls if isinstance(message, AIMessage) else []
        return [
            ToolMessage(_INTERRUPTED, tool_call_id=call["id"], name=call["name"], status="error")
            for call in calls
            if call["id"] not in done
        ]
    return []


async def _human_message(inbox: Inbox, message: Message) -> HumanMessage:
    content = await inbox.content(message)
    blocks: list[str | dict[str, Any]] = [{"type": "text", "text": content.text}]
    blocks += map(_media_block, content.media)
    return HumanMessage(
        blocks if content.media else content.text,
        id=message.id,
        response_metadata={"steerq_id": message.id, "steerq_version": message.version},
    )


def _media_block(media: Media) -> dict[str, Any]:
    source = {"url": media.url} if media.url else {"base64": media.base64}
    if media.is_image:
        return {"type": "image", "mime_type": media.mime_type, **source}
    return {"type": "file", "mime_type": media.mime_type, "filename": media.name, **source}
