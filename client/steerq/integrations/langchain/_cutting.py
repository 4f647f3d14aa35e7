"""Cuts a model call short for a preempting steer or a stop, and keeps the text so far."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from steerq._blocking import complete
from steerq.integrations._inbox import Inbox

T = TypeVar("T")

_POLL_SECONDS = 0.05


class Cut(GraphBubbleUp):
    """Leaves the graph with its state as it was before the call. Nothing retries this kind."""

    def __init__(self, text: str = "") -> None:
        super().__init__("The model call was cut short.")
        self.text = text


class _Unwanted(BaseException):
    """Closes the stream of a call that was cut, past every handler of ordinary errors."""


class _Tokens(BaseCallbackHandler):
    run_inline = True

    def __init__(self) -> None:
        self._text: list[str] = []
        self._unwanted = False

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        self._text.clear()

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if self._unwanted:
            raise _Unwanted
        self._text.append(chunk.text if chunk else token)

    def cut(self) -> Cut:
        self._unwanted = True
        return Cut("".join(self._text))


_tokens: ContextVar[_Tokens | None] = ContextVar("steerq_tokens", default=None)
register_configure_hook(_tokens, inheritable=True)


async def race(inbox: Inbox, call: Callable[[], Awaitable[T]]) -> T:
    tokens = _Tokens()
    reset = _tokens.set(tokens)
    try:
        async with asyncio.timeout(None) as cutoff:
            inbox.watch(lambda: cutoff.reschedule(0))
            return await call()
    except TimeoutError:
        if cutoff.expired():
            raise tokens.cut() from None
        raise
    finally:
        inbox.stop_watching()
        _tokens.reset(reset)


def race_in_thread(inbox: Inbox, call: Callable[[], T]) -> T:
    """A blocking call cannot be cancelled, so it is left to end at its next token or its reply."""
    tokens, context = _Tokens(), copy_context()
    context.run(_tokens.set, tokens)
    reply: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        try:
            reply.set_result(context.run(call))
        except BaseException as error:
            reply.set_exception(error)

    threading.Thread(target=work, name="steerq-model", daemon=True).start()
    while not concurrent.futures.wait([reply], _POLL_SECONDS).done:
        if complete(inbox.preempted(0)) or inbox.run.stopped:
            raise tokens.cut()
    return reply.result()
