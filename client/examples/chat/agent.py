"""The chat's agent: a tool loop whose response is a list of parts."""

from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import Any
from uuid import uuid4

import steerq
from steerq import transcript
from steerq.transcript import Part

from .store import Exchange, Store

Messages = list[dict[str, Any]]
Model = Callable[[Messages], Awaitable[list[Part]]]


async def scripted_model(messages: Messages) -> list[Part]:
    """Stands in for a model that takes OpenAI messages: it uses one tool, then answers."""
    since_answer = list(
        takewhile(lambda each: each["role"] != "assistant" or "tool_calls" in each, messages[::-1])
    )[::-1]
    asked = " + ".join(each["content"] for each in since_answer if each["role"] == "user")
    if results := [each["content"] for each in since_answer if each["role"] == "tool"]:
        return [{"type": "text", "text": f"{results[-1]} You asked: {asked}"}]
    tool = "deploy" if "deploy" in asked.lower() else "run_tests"
    return [
        {"type": "text", "text": "On it."},
        {"type": "tool_call", "id": f"call_{uuid4().hex[:12]}", "name": tool, "arguments": {}},
    ]


class Agent:
    steerq_capabilities = steerq.Capabilities(attachments=False)

    def __init__(self, store: Store, model: Model) -> None:
        self.store = store
        self.model = model

    async def __call__(self, run: steerq.AsyncRun) -> None:
        history = self.store.load(run.session_id)
        if not run.resumed:
            # After a crash, a message that is stored already may be handed out again.
            turn = {each.id: each.content for each in run.messages if not _has(history, each.id)}
            history.append(Exchange(run.id, turn))
        parts = history[-1].parts

        def save() -> None:
            self.store.save(run.session_id, history[-1])

        save()
        await run.saved()
        while True:
            if not _open_calls(parts):
                parts += await self.model(_messages(history))
                save()
            calls = _open_calls(parts)
            for call in calls:
                result = await _call_tool(call, run)
                if result is None:
                    # Returning frees the slot. Whichever worker gets the answer goes on from here.
                    await run.pause("approval", metadata={"call": call})
                    return
                parts.append({"type": "tool_result", "id": call["id"], "result": result})
                save()

            steers = await run.pull(final=not calls)
            if not steers and not calls:
                return
            for steer in steers:
                index = transcript.append_steer(parts, steer)
                save()
                await run.ack(steer, index=index, saved=True)


async def _call_tool(call: Part, run: steerq.AsyncRun) -> str | None:
    """The result, or None if a person has yet to decide on this very call."""
    if call["name"] == "deploy":
        answer = run.resume_payload or {}
        if answer.get("call_id") != call["id"]:
            return None
        return "Deployed." if answer["approved"] else "The deployment was declined."
    await run.wait_for_steer(timeout=20)  # A slow tool, which a steer wakes.
    return "The tests pass."


def _open_calls(parts: list[Part]) -> list[Part]:
    answered = {part["id"] for part in parts if part["type"] == "tool_result"}
    return [part for part in parts if part["type"] == "tool_call" and part["id"] not in answered]


def _has(history: list[Exchange], message_id: str) -> bool:
    return any(
        message_id in each.turn or any(part.get("id") == message_id for part in each.parts)
        for each in history
    )


def _messages(history: list[Exchange]) -> Messages:
    messages: Messages = []
    for exchange in history:
        messages += [{"role": "user", "content": text} for text in exchange.turn.values()]
        messages += transcript.to_openai(exchange.parts)
    return messages
