"""Following sessions: cursors, parts, resuming, and a status that keeps up."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from steerq._caller import Caller
from steerq._errors import invalid, unreachable
from steerq._transport import Stream
from steerq._values import build
from steerq._views.event import Event
from steerq._views.session import Status, status_view
from steerq.v1 import message_pb2, queue_pb2, session_pb2

_OPEN_STATES = range(message_pb2.MESSAGE_STATE_QUEUED, message_pb2.MESSAGE_STATE_PARKED + 1)
_Messages = dict[str, message_pb2.Message]


class _Ledger:
    """One session's state, as a base and the events since.

    Recording an event costs its own size, and the status at any event can be worked out later.
    """

    def __init__(
        self, session: session_pb2.Session, messages: Iterable[message_pb2.Message]
    ) -> None:
        self.revision = session.revision
        self._rebase(session, {message.id: message for message in messages})

    def _rebase(self, session: session_pb2.Session, messages: _Messages) -> None:
        self._session, self._messages = session, messages
        self._log: list[queue_pb2.Update] = []
        self._weight = 0

    def record(self, update: queue_pb2.Update) -> None:
        if update.event.revision <= self.revision:
            return
        self.revision = update.event.revision
        self._log.append(update)
        self._weight += 1 + len(update.messages)
        if self._weight > len(self._messages) + 16:
            self._rebase(*_replay(self._session, self._messages, self._log))

    def reader(self) -> Callable[[], Status]:
        session, messages, log, length = self._session, self._messages, self._log, len(self._log)

        def read() -> Status:
            now, open_messages = _replay(session, messages, log[:length])
            return status_view(now, open_messages.values())

        return read


def _replay(
    base: session_pb2.Session, messages: _Messages, log: list[queue_pb2.Update]
) -> tuple[session_pb2.Session, _Messages]:
    session, messages = session_pb2.Session(), dict(messages)
    session.CopyFrom(base)
    for update in log:
        event = update.event
        session.revision = event.revision
        session.paused = event.paused
        session.capacity = event.capacity
        if event.HasField("config"):
            session.config.CopyFrom(event.config)
        if event.run.state == session_pb2.RUN_STATE_ENDED:
            session.ClearField("run")
        elif event.HasField("run"):
            session.run.CopyFrom(event.run)
        for message in update.messages:
            if message.state in _OPEN_STATES:
                messages[message.id] = message
            else:
                messages.pop(message.id, None)
    return session, messages


class AsyncWatch:
    """Events of one or several sessions, each once and in order, across reconnections.

    Iterate over it. As a context manager it begins on entry and closes on exit.
    """

    def __init__(
        self, caller: Caller, actor: message_pb2.Actor | None, cursors: Mapping[str, int | None]
    ) -> None:
        self._caller = caller
        self._actor = actor
        self._cursors = dict(cursors)
        self._ledgers: dict[str, _Ledger] = {}
        self._events: deque[Event] = deque()
        self._stream: Stream[queue_pb2.WatchResponse] | None = None
        self._parts: list[message_pb2.Message] = []
        self._begun = False
        self._closed = False

    @property
    def status(self) -> Status:
        """The session as last heard of, in a watch of one session that has begun."""
        if len(self._ledgers) != 1:
            raise invalid("status", "Only a watch of one session has a status, once it has begun.")
        return next(iter(self._ledgers.values())).reader()()

    @property
    def statuses(self) -> dict[str, Status]:
        """Each session as last heard of, by id."""
        return {session_id: ledger.reader()() for session_id, ledger in self._ledgers.items()}

    async def close(self) -> None:
        """Ends the watch, and any iteration over it."""
        self._closed = True
        self._disconnect()

    async def __aenter__(self) -> Self:
        await self._begin()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await self._begin()
        while not self._closed:
            if self._events:
                return self._events.popleft()
            await self._caller.retry(self._receive, math.inf)
        raise StopAsyncIteration

    async def _begin(self) -> None:
        if self._begun:
            return
        if any(after is not None for after in self._cursors.values()):
            # Events alone do not add up to a status, so begin with each session as it is now.
            async with AsyncWatch(self._caller, self._actor, dict.fromkeys(self._cursors)) as now:
                self._ledgers = now._ledgers
        await self._caller.retry(self._receive_snapshots, self._caller.deadline())
        self._begun = True

    async def _receive_snapshots(self) -> None:
        await self._receive()
        while None in self._cursors.values() and not self._closed:
            await self._receive()

    async def _receive(self) -> None:
        if self._closed:
            return
        transport = self._caller.transport
        try:
            stream = self._stream = self._stream or transport.stream(
                transport.queue.Watch, self._request()
            )
            response = await stream.read()
            if self._closed:
                self._disconnect()  # Another thread may have closed it before this stream began.
                return
            if response is None:
                raise unreachable(transport.address, "the watch ended")
        except BaseException:
            self._disconnect()
            raise
        self._caller.fail_fast = False
        for update in response.updates:
            self._apply(update)

    def _request(self) -> queue_pb2.WatchRequest:
        cursors = [
            build(queue_pb2.Cursor, session_id=session_id, after_revision=after)
            for session_id, after in self._cursors.items()
        ]
        return queue_pb2.WatchRequest(actor=self._actor, cursors=cursors)

    def _disconnect(self) -> None:
        stream, self._stream = self._stream, None
        self._parts = []
        if stream:
            stream.cancel()

    def _apply(self, update: queue_pb2.Update) -> None:
        if update.more:
            self._parts.extend(update.messages)
            return
        if self._parts:
            whole = queue_pb2.Update(messages=self._parts)
            whole.MergeFrom(update)
            update, self._parts = whole, []
        session_id = update.session_id
        match update.WhichOneof("kind"):
            case "snapshot":
                session = update.snapshot.session
                ledger = self._ledgers[session_id] = _Ledger(session, update.messages)
                self._cursors[session_id] = session.revision
            case "event":
                ledger = self._ledgers.get(session_id) or _empty_ledger(session_id)
                ledger.record(update)
                self._cursors[session_id] = update.event.revision
            case "ended" if len(self._cursors) > 1:
                # The last session keeps its cursor: the stream is about to fail with its error.
                del self._cursors[session_id]
                self._ledgers.pop(session_id, None)
                ledger = _empty_ledger(session_id)
            case _:
                return
        self._events.append(Event(update, ledger.reader()))


def _empty_ledger(session_id: str) -> _Ledger:
    return _Ledger(session_pb2.Session(id=session_id), ())
