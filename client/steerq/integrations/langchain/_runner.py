"""What happens around the graph: the turn, going on after an answer, approvals and stops."""

from collections.abc import Callable, Mapping
from contextlib import aclosing, closing
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, RemoveMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.pregel import Pregel
from langgraph.types import Command, StateSnapshot

from steerq._blocking import complete
from steerq._runtime.run import AsyncRun
from steerq._sync import Run
from steerq._views.session import Capabilities
from steerq.integrations._content import Render, plain_text
from steerq.integrations._inbox import DENIED, Inbox, call_back
from steerq.integrations._setup import Handler, declare
from steerq.integrations.langchain._cutting import Cut
from steerq.integrations.langchain._messages import (
    History,
    is_answered,
    missing_results,
    new_steers,
    new_turn,
    places,
)
from steerq.integrations.langchain._middleware import Steering, SteeringMiddleware, steered_by

Agent = Pregel[Any, Any, Any, Any]
Input = Mapping[str, Any] | Command[Any] | None
OnChunk = Callable[[Any], object]


def steerable(handler: Handler) -> Handler:
    """Declares that a handler takes steers, their attachments, and preemption."""
    return declare(handler, Capabilities(attachments=True, preemption=True))


async def run_agent(
    run: AsyncRun,
    agent: Agent,
    input: Input = None,
    config: RunnableConfig | None = None,
    *,
    on_chunk: OnChunk | None = None,
    render: Render = plain_text,
    **options: Any,
) -> dict[str, Any]:
    """`agent.ainvoke` on the run's turn, taking its steers. It pauses the run at an interrupt.

    Args:
        input: State to start with, whose messages go before the turn. Or a Command to resume with.
        config: Its `thread_id` is the session's id unless given.
        on_chunk: Streams the run, and is called with each `(mode, data)`. It may be async.
        render: A message's text, if it should say more than `content`.
        options: For `agent.astream`, such as `context`, or `stream_mode`, which is "messages".
    """
    return await _Conversation(Inbox(run, render), agent, config, on_chunk, options).run(input)


def run_agent_sync(
    run: Run,
    agent: Agent,
    input: Input = None,
    config: RunnableConfig | None = None,
    *,
    on_chunk: OnChunk | None = None,
    render: Render = plain_text,
    **options: Any,
) -> dict[str, Any]:
    """`run_agent` for the blocking Client, in place of `agent.invoke`."""
    inbox = Inbox(run._twin, render)
    return complete(_BlockingConversation(inbox, agent, config, on_chunk, options).run(input))


class _Conversation:
    def __init__(
        self,
        inbox: Inbox,
        agent: Agent,
        config: RunnableConfig | None,
        on_chunk: OnChunk | None,
        options: dict[str, Any],
    ) -> None:
        _check_middleware(agent)
        self._inbox, self._agent, self._on_chunk = inbox, agent, on_chunk
        config = config or {}
        thread = {"thread_id": inbox.run.session_id, **config.get("configurable", {})}
        self._config: RunnableConfig = {**config, "configurable": thread}
        modes = options.get("stream_mode", "messages") if on_chunk else []
        self._modes = [modes] if isinstance(modes, str) else list(modes)
        self._options = {**options, "stream_mode": list({*self._modes, "values"})}
        self._durable = bool(agent.checkpointer)
        if self._durable:
            self._options.setdefault("durability", "sync")
        self._values: dict[str, Any] = {}

    @property
    def _history(self) -> History:
        history: History = self._values.get("messages", [])
        return history

    async def run(self, input: Input) -> dict[str, Any]:
        async with self._inbox:
            try:
                await self._converse(input)
            except BaseException:
                if self._durable and self._inbox.holds_run:
                    await self._load()
                    await self._mend()
                    await self._inbox.confirm(places(self._history), saved=True)
                raise
        return self._values

    async def _converse(self, input: Input) -> None:
        inbox = self._inbox
        snapshot = await self._load() if self._durable else None
        if input is None and snapshot and snapshot.next and not inbox.run.messages:
            if (input := _answer(snapshot, inbox.approved)) is None and not inbox.approved:
                return await self._pause(snapshot)
        elif not isinstance(input, Command):
            await self._mend()
            input = await self._with_turn(input or {})
        has_work = not (isinstance(input, dict) and not input["messages"])
        has_work = has_work or not is_answered(self._history)
        offered: set[str] = set()
        while True:
            said = await self._invoke(input) if has_work else None
            await inbox.confirm(places(self._history), saved=self._durable)
            if said is None and self._durable and (snapshot := await self._read_state()).next:
                return await self._pause(snapshot)
            if dropped := [each for each in inbox.claimed if each.id in offered]:
                await inbox.reject(dropped, "The agent took it out of its history.")
            if not await inbox.pull(final=True) and not inbox.claimed:
                return None
            # A jump back to the model would meet the call limit of an agent that is on its last
            # call, and make its answer an error. So steers begin an invocation, as a turn does.
            steers = await new_steers(inbox, self._history)
            offered = {each.id for each in inbox.claimed}
            carried = {} if self._durable else self._values
            input = {**carried, "messages": [*carried.get("messages", ()), *(said or ()), *steers]}
            has_work = bool(steers) or said is not None

    async def _with_turn(self, state: Mapping[str, Any]) -> dict[str, Any]:
        given: Any = state.get("messages", [])
        given = convert_to_messages(given if isinstance(given, list) else [given])
        turn = await new_turn(self._inbox, [*self._history, *given])
        return {**state, "messages": [*given, *turn]}

    async def _invoke(self, input: Input) -> list[AnyMessage] | None:
        """Runs the graph. If its model call was cut, returns what the model had said."""
        try:
            with steered_by(Steering(self._inbox, self._options.get("durability") == "sync")):
                await self._stream(input)
        except Cut as cut:
            self._inbox.raise_if_stopped()
            return [AIMessage(cut.text)] if cut.text.strip() else []
        return None

    async def _receive(self, chunk: Any) -> None:
        *namespace, mode, data = chunk
        if mode == "values" and not any(namespace) and "messages" in data:
            self._values = data
        if self._on_chunk and mode in self._modes:
            await call_back(self._on_chunk, chunk)

    async def _load(self) -> StateSnapshot:
        snapshot = await self._read_state()
        self._values = dict(snapshot.values)
        return snapshot

    async def _mend(self) -> None:
        """Closes a batch of tool calls that was cut off, keeping the results that it has."""
        if missing := missing_results(self._history):
            # Those results are pending writes, which the next input would discard.
            self._values["messages"] = history = [*self._history, *missing]
            await self._write_state({"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *history]})

    async def _pause(self, snapshot: StateSnapshot) -> None:
        self._values = {**snapshot.values, "__interrupt__": list(snapshot.interrupts)}
        await self._inbox.pause(
            [
                {"id": action.get("id"), "name": action["name"], "args": action["args"]}
                for interrupt in snapshot.interrupts
                for action in _actions(interrupt.value)
            ]
        )

    async def _stream(self, input: Input) -> None:
        chunks: Any = self._agent.astream(input, self._config, **self._options)
        async with aclosing(chunks):
            async for chunk in chunks:
                await self._receive(chunk)

    async def _read_state(self) -> StateSnapshot:
        return await self._agent.aget_state(self._config)

    async def _write_state(self, update: dict[str, Any]) -> None:
        await self._agent.aupdate_state(self._config, update, as_node=self._tools_node)

    @property
    def _tools_node(self) -> str | None:
        return "tools" if "tools" in self._agent.nodes else None


class _BlockingConversation(_Conversation):
    """Its coroutines never suspend, like those of the blocking Client."""

    async def _stream(self, input: Input) -> None:
        chunks: Any = self._agent.stream(input, self._config, **self._options)
        with closing(chunks):
            for chunk in chunks:
                await self._receive(chunk)

    async def _read_state(self) -> StateSnapshot:
        return self._agent.get_state(self._config)

    async def _write_state(self, update: dict[str, Any]) -> None:
        self._agent.update_state(self._config, update, as_node=self._tools_node)


def _check_middleware(agent: Agent) -> None:
    node = f"{SteeringMiddleware.__name__}.before_model"
    if node not in agent.nodes and not any(
        node in getattr(graph, "nodes", ()) for _, graph in agent.get_subgraphs(recurse=True)
    ):
        raise ValueError("Create the agent with middleware=[SteeringMiddleware(), ...].")


def _actions(interrupt: object) -> list[dict[str, Any]]:
    """The calls that HumanInTheLoopMiddleware asks about. Any other interrupt has none."""
    return interrupt.get("action_requests", []) if isinstance(interrupt, dict) else []


def _answer(snapshot: StateSnapshot, approved: bool | None) -> Command[Any] | None:
    decision = {"type": "approve"} if approved else {"type": "reject", "message": DENIED}
    answers = {
        interrupt.id: {"decisions": [decision] * len(actions)}
        for interrupt in snapshot.interrupts
        if (actions := _actions(interrupt.value))
    }
    return Command(resume=answers) if answers and approved is not None else None
