"""What happens inside the graph: steers join its state before each model call."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse

from steerq._blocking import complete
from steerq.integrations._inbox import Inbox
from steerq.integrations.langchain._cutting import Cut, race, race_in_thread
from steerq.integrations.langchain._messages import new_steers, places


@dataclass(frozen=True)
class Steering:
    inbox: Inbox
    checkpoints_each_step: bool

    async def inject(self, state: Any) -> dict[str, Any] | None:
        await self.inbox.pull()
        steers = await new_steers(self.inbox, state["messages"])
        return {"messages": steers} if steers else None

    async def confirm(self, request: ModelRequest[Any]) -> None:
        # A subgraph's checkpoints are not the conversation's until it returns.
        saved = self.checkpoints_each_step and not _in_subgraph(request)
        await self.inbox.confirm(places(request.state["messages"]), saved=saved)
        self.inbox.note_turn_recorded()
        self.leave_if_stopped()

    def leave_if_stopped(self) -> None:
        if self.inbox.run.stopped:
            raise Cut


_current: ContextVar[Steering | None] = ContextVar("steerq_steering", default=None)


@contextmanager
def steered_by(steering: Steering | None) -> Iterator[None]:
    reset = _current.set(steering)
    try:
        yield
    finally:
        _current.reset(reset)


def _in_subgraph(request: ModelRequest[Any]) -> bool:
    info = request.runtime.execution_info
    return info is not None and "|" in info.checkpoint_ns


class SteeringMiddleware(AgentMiddleware[Any, Any]):
    """List it first, so that the other middleware sees steers. It acts only under `run_agent`."""

    def before_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return complete(self.abefore_model(state, runtime))

    async def abefore_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        steering = _current.get()
        return await steering.inject(state) if steering else None

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        if (steering := _current.get()) is None:
            return handler(request)
        complete(steering.confirm(request))
        if _in_subgraph(request):
            response = handler(request)
        else:
            response = race_in_thread(steering.inbox, lambda: handler(request))
        steering.leave_if_stopped()
        return response

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        if (steering := _current.get()) is None:
            return await handler(request)
        await steering.confirm(request)
        if _in_subgraph(request):
            response = await handler(request)
        else:
            response = await race(steering.inbox, lambda: handler(request))
        steering.leave_if_stopped()
        return response

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        """An agent that a tool calls is not steered, even if it has this middleware too."""
        with steered_by(None):
            return handler(request)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        with steered_by(None):
            return await handler(request)
