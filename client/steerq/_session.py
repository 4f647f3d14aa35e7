"""One session, as one actor uses it."""

import io
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Unpack

from google.protobuf.field_mask_pb2 import FieldMask

from steerq._attachments import Attachable, Destination, Progress
from steerq._batching import Batcher
from steerq._caller import Caller, new_request_id
from steerq._errors import Conflict, invalid
from steerq._payloads import EditableFields, make_payload
from steerq._runtime.hold import Hold
from steerq._runtime.link import Link
from steerq._runtime.protocol import new_hold_id
from steerq._runtime.run import AsyncRun
from steerq._runtime.scope import (
    AsyncHandler,
    Policy,
    RunOptions,
    RunScope,
    check_handler,
    make_policy,
)
from steerq._sending import Sender
from steerq._values import Names, build, listed, to_struct
from steerq._views.message import (
    STATES,
    Attachment,
    Message,
    MessageState,
    Sent,
    attachment_view,
)
from steerq._views.session import (
    Change,
    SessionConfig,
    Status,
    change_view,
    config_view,
    status_view,
)
from steerq._watch import AsyncWatch
from steerq.v1 import frames_pb2, message_pb2, session_pb2, steering_pb2
from steerq.v1 import queue_pb2 as pb

AfterStop = Literal["hold", "continue", "clear"]

_AFTER_STOP: Names[AfterStop] = Names(steering_pb2.AfterStop)


class AsyncSession(Sender):
    """A session's queue and runs. Get one from `client.session`; making it calls nothing.

    Every method that changes something takes a `request_id`, and generates one unless given.
    """

    def __init__(
        self,
        caller: Caller,
        batcher: Batcher,
        link: Link,
        session_id: str,
        actor: message_pb2.Actor | None,
    ) -> None:
        super().__init__(caller, batcher, session_id, actor)
        self._link = link

    def __repr__(self) -> str:
        return f"AsyncSession({self.id!r})"

    def _scoped(self, kind: Callable[..., Any], **fields: Any) -> Any:
        return build(kind, session_id=self.id, actor=self._actor, **fields)

    async def _change(
        self, method: Any, kind: Callable[..., Any], request_id: str | None, **fields: Any
    ) -> Any:
        request = self._scoped(kind, request_id=request_id or new_request_id(), **fields)
        return await self._caller.call(method, request)

    async def _change_message(
        self,
        method: Any,
        kind: Callable[..., Any],
        message: Message | str,
        request_id: str | None,
        **fields: Any,
    ) -> Message:
        response = await self._change(method, kind, request_id, message_id=_id(message), **fields)
        return Message(response.message)

    # Reading

    async def status(self) -> Status:
        """The session and all of its open messages. One that does not exist reads as empty."""
        request = self._scoped(pb.GetSessionRequest)
        response = await self._caller.call(self._transport.queue.GetSession, request)
        if not response.next_page_token:
            return status_view(response.session, response.messages)
        # Pages of a busy session might never agree, but a snapshot is of one revision.
        async with self.watch() as watch:
            return watch.status

    async def get(
        self, message: Message | str | None = None, *, request_id: str | None = None
    ) -> Message:
        """A message as it is now, by its id or by a request that made it or folded into it."""
        if (message is None) == (request_id is None):
            raise invalid("message_id", "Name either a message or a request_id.")
        request = self._scoped(pb.GetMessageRequest, message_id=_id(message), request_id=request_id)
        return Message((await self._caller.call(self._transport.queue.GetMessage, request)).message)

    async def messages(
        self,
        *,
        state: MessageState | Iterable[MessageState] | None = None,
        run_id: str | None = None,
        newest_first: bool = False,
        limit: int | None = None,
    ) -> list[Message]:
        """The messages within retention, in the order of admission, from all pages."""
        states = [state] if isinstance(state, str) else state or ()
        request = self._scoped(
            pb.ListMessagesRequest,
            states=[STATES.number("state", each) for each in states],
            run_id=run_id,
            newest_first=newest_first,
        )
        method = self._transport.queue.ListMessages
        return list(map(Message, await self._caller.collect(method, request, "messages", limit)))

    def watch(self, after: int | None = None) -> AsyncWatch:
        """Follows the session: a snapshot and then events, or the events after a revision."""
        return AsyncWatch(self._caller, self._actor, {self.id: after})

    # Attachments

    async def upload(self, file: Attachable, *, progress: Progress | None = None) -> Attachment:
        """Stages a file for 24 hours, for this actor to attach to a message in this session."""
        return attachment_view((await self._transfers().attach([file], progress))[0])

    async def download(
        self, attachment: Attachment | str, *, progress: Progress | None = None
    ) -> bytes:
        """An upload's bytes, by its Attachment or its id. `download_to` streams them instead."""
        buffer = io.BytesIO()
        await self._transfers().download(attachment, buffer, progress)
        return buffer.getvalue()

    async def download_to(
        self, attachment: Attachment | str, to: Destination, *, progress: Progress | None = None
    ) -> None:
        """Streams an upload to an open binary file, or to a path that it replaces when whole."""
        await self._transfers().download(attachment, to, progress)

    # Changing what waits

    async def append(self, content: str, *, request_id: str | None = None) -> Sent:
        """Adds text to the last queued entry if it is the caller's; else queues it apart."""
        make_payload(content)  # Refuses what is too large to send.
        method = self._transport.queue.Append
        return Sent(await self._change(method, pb.AppendRequest, request_id, content=content))

    async def edit(
        self,
        message: Message | str,
        content: str | None = None,
        *,
        version: int | None = None,
        request_id: str | None = None,
        **fields: Unpack[EditableFields],
    ) -> Message:
        """Replaces the text, and any fields given, of the caller's own waiting message.

        Raises MESSAGE_CHANGED if it has changed since `message` was read, as when more text has
        folded in. Given an id, it needs that `version`.
        """
        payload = make_payload(content, **fields)
        given = {"content": content, **fields, "progress": None}
        if not (paths := [name for name, value in given.items() if value is not None]):
            raise invalid("content", "Give the new content, or another field to change.")
        await self._attach(payload, fields)
        return await self._change_message(
            self._transport.queue.Edit,
            pb.EditRequest,
            message,
            request_id,
            version=_version(message, version),
            payload=payload,
            update_mask=FieldMask(paths=paths),
        )

    async def cancel(
        self, message: Message | str, *, version: int | None = None, request_id: str | None = None
    ) -> Message:
        """Withdraws a waiting, parked or failed message. After a success it is never delivered.

        Given a Message or a `version`, it raises MESSAGE_CHANGED if that is out of date.
        """
        method, version = self._transport.queue.Cancel, _version(message, version)
        return await self._change_message(
            method, pb.CancelRequest, message, request_id, version=version
        )

    async def merge(
        self,
        message: Message | str,
        *,
        above: Message | str | None = None,
        request_id: str | None = None,
    ) -> Message:
        """Merges an entry into the one above it, which must be `above` if given. Returns that."""
        return await self._change_message(
            self._transport.queue.Merge, pb.MergeRequest, message, request_id, above_id=_id(above)
        )

    async def promote(
        self,
        message: Message | str,
        *,
        preempt: bool = False,
        run_id: str | None = None,
        request_id: str | None = None,
    ) -> Message:
        """Moves a queued message into the live run, or makes a steer preempt. It is strict."""
        method = self._transport.queue.Promote
        return await self._change_message(
            method, pb.PromoteRequest, message, request_id, preempt=preempt, run_id=run_id
        )

    async def demote(self, message: Message | str, *, request_id: str | None = None) -> Message:
        """Moves a waiting steer to the back of the queue."""
        method = self._transport.queue.Demote
        return await self._change_message(method, pb.DemoteRequest, message, request_id)

    async def retry(self, message: Message | str, *, request_id: str | None = None) -> Message:
        """Puts a failed message, or the caller's parked one, at the front of the queue."""
        method = self._transport.queue.Retry
        return await self._change_message(method, pb.RetryRequest, message, request_id)

    async def send_now(
        self,
        messages: Message | str | Iterable[Message | str] | None = None,
        *,
        run_id: str | None = None,
        request_id: str | None = None,
    ) -> Change:
        """Makes these queued messages, or all of them, the next turn, and stops any live run."""
        named = [messages] if isinstance(messages, Message | str) else messages
        ids = [_id(each) for each in named or ()]
        if named is not None and not ids:
            raise invalid("messages", "The list is empty. To send all now, pass no list.")
        method = self._transport.queue.SendNow
        return change_view(
            await self._change(
                method, pb.SendNowRequest, request_id, message_ids=ids, run_id=run_id
            )
        )

    async def reorder(
        self, messages: Iterable[Message | str], *, request_id: str | None = None
    ) -> Change:
        """Puts the queue in this order. Raises QUEUE_CHANGED unless it names every entry."""
        method, ids = self._transport.queue.Reorder, list(map(_id, listed("messages", messages)))
        return change_view(
            await self._change(method, pb.ReorderRequest, request_id, message_ids=ids)
        )

    async def clear(self, *, request_id: str | None = None) -> Change:
        """Withdraws all waiting messages."""
        method = self._transport.queue.Clear
        return change_view(await self._change(method, pb.ClearRequest, request_id))

    async def pause(self, *, request_id: str | None = None) -> Change:
        """Stops automatic turns. The live run and send-now messages go on."""
        method = self._transport.queue.Pause
        return change_view(await self._change(method, pb.PauseRequest, request_id))

    async def resume(self, *, request_id: str | None = None) -> Change:
        """Lets turns start again, and releases held entries."""
        method = self._transport.queue.Resume
        return change_view(await self._change(method, pb.ResumeRequest, request_id))

    async def claim_parked(self, *, request_id: str | None = None) -> list[Message]:
        """Returns the caller's own parked steers, once."""
        method = self._transport.steering.ClaimParked
        response = await self._change(method, steering_pb2.ClaimParkedRequest, request_id)
        for message in response.messages:
            await self._complete(message)
        return list(map(Message, response.messages))

    # The session itself

    async def configure(
        self,
        *,
        owner: str | None = None,
        members: Iterable[str] | None = None,
        task_id: str | None = None,
        parent_task_id: str | None = None,
        pool: str | None = None,
        request_id: str | None = None,
    ) -> SessionConfig:
        """Creates the session, or changes the fields given; an empty value clears one.

        Args:
            members: Other users who may use it. "*" is every user of the tenant.
            parent_task_id: The task of the agent that may do here all that a user may.
            pool: The workers that take its turns: "default" unless set, and none if empty.
        """
        fields = {
            "owner": owner,
            "members": None if members is None else listed("members", members),
            "task_id": task_id,
            "parent_task_id": parent_task_id,
            "pool": pool,
        }
        response = await self._change(
            self._transport.queue.ConfigureSession,
            pb.ConfigureSessionRequest,
            request_id,
            config=build(session_pb2.SessionConfig, **fields),
            update_mask=FieldMask(paths=[key for key, new in fields.items() if new is not None]),
        )
        return config_view(response.config)

    async def delete(self, *, request_id: str | None = None) -> Change:
        """Ends the session's run and watches, and erases all that it holds."""
        method = self._transport.queue.DeleteSession
        return change_view(await self._change(method, pb.DeleteSessionRequest, request_id))

    # Runs

    async def stop(
        self, run_id: str | None = None, *, then: AfterStop = "hold", request_id: str | None = None
    ) -> Change:
        """Stops the live run; with `run_id`, only that one. `then` is for the open messages."""
        response = await self._change(
            self._transport.steering.StopRun,
            steering_pb2.StopRunRequest,
            request_id,
            run_id=run_id,
            then=_AFTER_STOP.number("then", then),
        )
        return change_view(response)

    async def approve(
        self,
        run_id: str,
        payload: Mapping[str, Any] | None = None,
        *,
        request_id: str | None = None,
    ) -> Change:
        """Offers a paused run to its pool. The handler that takes it gets `run.resume_payload`."""
        response = await self._change(
            self._transport.steering.ResumeRun,
            steering_pb2.ResumeRunRequest,
            request_id,
            run_id=run_id,
            payload=to_struct("payload", payload),
        )
        return change_view(response)

    def run(
        self,
        *,
        replace: bool = False,
        take_turn: bool = False,
        run_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> AbstractAsyncContextManager[AsyncRun]:
        """A run that the app starts itself, for as long as the `with` block lasts.

        Leaving the block completes the run, and an exception fails it. A stop leaves the block
        early, and is not an error.

        Args:
            replace: End a live run, rather than raise RUN_ACTIVE.
            take_turn: Take the next turn as `run.messages`, or raise NOTHING_TO_RUN.
            run_id: An id that this session has never used. Generated unless given.
        """
        return self._start(make_policy(**options), run_id, replace=replace, take_turn=take_turn)

    def resume_run(
        self, run_id: str, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[AsyncRun]:
        """Takes up a paused run, in any process, for as long as the `with` block lasts."""
        policy, hold = make_policy(**options), self._hold(run_id)
        hold.resumed = True
        frame = frames_pb2.ResumeFrame(capabilities=policy.capabilities)
        return RunScope(self._link, hold, policy, frame)

    async def drain(self, handler: AsyncHandler, **options: Unpack[RunOptions]) -> int:
        """Runs the session's turns until it is busy or has none ready. Returns how many it ran.

        An exception from the handler ends its run as `on_error` says, and is raised.
        """
        check_handler(handler)
        policy = make_policy(handler, **options)
        turns = 0
        while True:
            scope = self._start(policy, None, replace=False, take_turn=True)
            try:
                await scope.acquire()
            except Conflict as error:
                deleted_meanwhile = turns and error.reason == "SESSION_DELETED"
                if deleted_meanwhile or error.reason in ("RUN_ACTIVE", "NOTHING_TO_RUN"):
                    return turns
                raise
            await scope.handle(handler)
            turns += 1
            if scope.cut_off:
                return turns

    def _start(
        self, policy: Policy, run_id: str | None, *, replace: bool, take_turn: bool
    ) -> RunScope:
        frame = frames_pb2.StartFrame(
            capabilities=policy.capabilities, replace=replace, take_turn=take_turn
        )
        return RunScope(self._link, self._hold(run_id or str(uuid.uuid4())), policy, frame)

    def _hold(self, run_id: str) -> Hold:
        ids = build(frames_pb2.RuntimeFrame, session_id=self.id, run_id=run_id)
        return Hold(ids.session_id, ids.run_id, new_hold_id(), self._transport.signal())


def _id(message: Message | str | None) -> str | None:
    return message.id if isinstance(message, Message) else message


def _version(message: Message | str, version: int | None) -> int | None:
    return message.version if version is None and isinstance(message, Message) else version
