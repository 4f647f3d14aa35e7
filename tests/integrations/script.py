"""What an agent does in a test, in terms that every framework can play.

A history is a list of lines such as "user: Go", "call: slow", "result: slow" and "assistant: Done".
"""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass

PATIENCE = 30


class Gate:
    """Holds a tool or a model, on a loop or in a thread, until the test opens it."""

    def __init__(self):
        self._reached, self._opened = Future(), Future()

    async def reached(self):
        await _wait(self._reached)

    def open(self):
        _settle(self._opened)

    async def hold(self):
        _settle(self._reached)
        await _wait(self._opened)

    def block(self):
        _settle(self._reached)
        self._opened.result(PATIENCE)


def _settle(future):
    if not future.done():
        future.set_result(None)


async def _wait(future):
    await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(future)), PATIENCE)


class ModelDown(Exception):
    pass


@dataclass
class Reply:
    """One model response. With a gate it stops there, after its first word if it streams."""

    text: str = ""
    calls: tuple[str, ...] = ()
    gate: Gate | None = None
    fails: bool = False

    @property
    def halves(self):
        first, space, rest = self.text.partition(" ")
        return first, space + rest


def say(text, gate=None):
    return Reply(text, gate=gate)


def call(*tools, gate=None):
    """The tools are `fast`, `slow` (gated), `deploy` (needs approval) and `delegate`."""
    return Reply(calls=tools, gate=gate)


def fail(gate=None):
    return Reply(gate=gate, fails=True)


class Script:
    def __init__(self, *replies):
        self.replies = list(replies)
        self.sent = []

    def answer(self, history):
        self.sent.append(history)
        reply = self.replies.pop(0)
        return reply, [(name, f"{name}-{len(self.sent)}") for name in reply.calls]


def tool_of(call_id):
    return call_id.partition("-")[0]


def assert_valid(history):
    """As providers demand: each call has its result, and nothing comes between them."""
    unanswered = []
    for line in history:
        kind, _, text = line.partition(": ")
        if kind == "call":
            unanswered.append(text)
        elif kind == "result":
            unanswered.remove(text)
        else:
            assert not unanswered, history
    assert not unanswered, history
