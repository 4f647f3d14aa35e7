"""The ways to send a message to a session."""

from collections.abc import Iterable
from typing import Any, Unpack

from steerq._attachments import Attachable, Transfers
from steerq._batching import Batcher, Call
from steerq._caller import Caller, new_request_id
from steerq._errors import SteerqError, for_request
from steerq._payloads import (
    MAX_PAYLOAD_BYTES,
    Draft,
    EditableFields,
    MessageFields,
    check_size,
    make_payload,
)
from steerq._values import build, listed
from steerq._views.message import Sent
from steerq.v1 import message_pb2, queue_pb2, steering_pb2


class Sender:
    """The sending half of AsyncSession."""

    def __init__(
        self, caller: Caller, batcher: Batcher, session_id: str, actor: message_pb2.Actor | None
    ) -> None:
        self.id = session_id
        self._caller = caller
        self._transport = caller.transport
        self._batcher = batcher
        self._actor = actor

    async def enqueue(
        self,
        content: str = "",
        *,
        coalesce_key: str | None = None,
        request_id: str | None = None,
        **fields: Unpack[MessageFields],
    ) -> Sent:
        """Queues a message for a later turn. It may fold into the last queued entry.

        Args:
            coalesce_key: Replace this sender's queued entry with the same key, if there is one.
            request_id: Makes the call safe to repeat, from any process. Generated unless given.
            fields: `attachments`, `metadata`, `model` and the rest of MessageFields.
        """
        request = self._request(queue_pb2.EnqueueRequest, content, request_id, fields)
        if coalesce_key is not None:
            request.MergeFrom(build(queue_pb2.EnqueueRequest, coalesce_key=coalesce_key))
        return await self._send(request, fields)

    async def enqueue_many(self, drafts: Iterable[str | Draft]) -> list[Sent | SteerqError]:
        """Queues messages in order, in as few calls as fit. Each succeeds or fails by itself.

        A draft is a text, or a dict of the arguments of `enqueue`. The result has a Sent or an
        error for each, in order.
        """
        return await enqueue_all((self, draft) for draft in listed("drafts", drafts))

    async def steer(
        self,
        content: str = "",
        *,
        preempt: bool = False,
        strict: bool = False,
        park: bool = False,
        run_id: str | None = None,
        request_id: str | None = None,
        **fields: Unpack[MessageFields],
    ) -> Sent:
        """Sends a message into the live run, at its next tool boundary.

        If no run can take it, it is queued instead and `degraded` says why.

        Args:
            preempt: Also ask the run to cut its model stream now.
            strict: Raise rather than queue.
            park: If the run ends before taking it, keep it for `claim_parked`; do not queue it.
            run_id: The run that the sender is looking at. No other is steered.
        """
        urgency = steering_pb2.URGENCY_PREEMPT if preempt else steering_pb2.URGENCY_BOUNDARY
        request = self._steer_request(content, request_id, fields, urgency, run_id, strict, park)
        return await self._send(request, fields)

    async def send(
        self,
        content: str = "",
        *,
        strict: bool = False,
        park: bool = False,
        run_id: str | None = None,
        request_id: str | None = None,
        **fields: Unpack[MessageFields],
    ) -> Sent:
        """What Enter does in a chat box: steers a live run, or else queues.

        It also queues if the user prefers that, or the text is too long to steer.
        """
        urgency = steering_pb2.URGENCY_PREFERRED
        request = self._steer_request(content, request_id, fields, urgency, run_id, strict, park)
        return await self._send(request, fields)

    async def interrupt(
        self,
        content: str = "",
        *,
        run_id: str | None = None,
        request_id: str | None = None,
        **fields: Unpack[MessageFields],
    ) -> Sent:
        """Stops any live run and makes this message the next turn.

        With `run_id` it raises RUN_REPLACED if another run is live.
        """
        urgency = steering_pb2.URGENCY_INTERRUPT
        request = self._steer_request(content, request_id, fields, urgency, run_id)
        return await self._send(request, fields)

    def _request(
        self, kind: Any, content: str, request_id: str | None, fields: MessageFields
    ) -> Any:
        request_id = request_id or new_request_id()
        if not fields:
            # Plain text is the hot path. What goes wrong here goes wrong below, with a name.
            try:
                request = kind(session_id=self.id, actor=self._actor, request_id=request_id)
                request.payload.content = content
            except (TypeError, ValueError):
                pass
            else:
                return request
        request = build(kind, session_id=self.id, actor=self._actor, request_id=request_id)
        request.payload.CopyFrom(make_payload(content, **fields))
        return request

    def _steer_request(
        self,
        content: str,
        request_id: str | None,
        fields: MessageFields,
        urgency: int,
        run_id: str | None,
        strict: bool = False,
        park: bool = False,
    ) -> Any:
        request = self._request(steering_pb2.SteerRequest, content, request_id, fields)
        request.urgency = urgency
        if run_id or strict or park:
            options = build(steering_pb2.SteerRequest, run_id=run_id, strict=strict, park=park)
            request.MergeFrom(options)
        return request

    async def _send(self, request: Any, fields: MessageFields) -> Sent:
        if fields and fields.get("attachments"):
            call = await self._submit_with_uploads(request, fields)
        elif self._transport.blocking:
            call = await self._batcher.send_alone(self.id, request, _checked_size(request))
        else:
            call = self._batcher.submit(self.id, request, _checked_size(request))
        response = await call.future
        if isinstance(response, Exception) or response.message.payload_omitted:
            return await self._resolve(call, response)
        return Sent(response)

    async def _submit_with_uploads(self, request: Any, fields: MessageFields) -> Call:
        call = self._batcher.reserve(self.id, request)
        try:
            await self._attach(request.payload, fields)
        except BaseException:
            call.future.cancel()
            raise
        finally:
            self._batcher.fill(call)
        return call

    async def _attach(self, payload: message_pb2.Payload, fields: EditableFields) -> None:
        items: Iterable[Attachable] = fields.get("attachments") or ()
        payload.attachments.extend(await self._transfers().attach(items, fields.get("progress")))
        check_size(payload)

    def _transfers(self) -> Transfers:
        return Transfers(self._caller, self.id, self._actor)

    async def _resolve(self, call: Call, response: Any) -> Sent:
        """Raises a call's error, or fetches the message for which its batch had no room."""
        if isinstance(response, Exception):
            failure = response
        else:
            try:
                await self._complete(response.message)
            except SteerqError as error:
                failure = error
            else:
                return Sent(response)
        if isinstance(failure, SteerqError):
            raise for_request(failure, call.request.request_id)
        raise failure

    async def _complete(self, message: message_pb2.Message) -> None:
        if message.payload_omitted:
            request = queue_pb2.GetMessageRequest(
                session_id=self.id, actor=self._actor, message_id=message.id
            )
            response = await self._caller.call(self._transport.queue.GetMessage, request)
            message.CopyFrom(response.message)

    def _draft_request(self, draft: str | Draft) -> tuple[Any, MessageFields]:
        if isinstance(draft, str):
            return self._request(queue_pb2.EnqueueRequest, draft, None, {}), {}
        fields: Any = dict(draft)
        content, request_id = fields.pop("content", ""), fields.pop("request_id", None)
        key = build(queue_pb2.EnqueueRequest, coalesce_key=fields.pop("coalesce_key", None))
        request = self._request(queue_pb2.EnqueueRequest, content, request_id, fields)
        request.MergeFrom(key)
        return request, fields


def _checked_size(request: Any) -> int:
    size: int = request.ByteSize()
    if size > MAX_PAYLOAD_BYTES:
        check_size(request.payload)
    return size


async def enqueue_all(drafts: Iterable[tuple[Sender, str | Draft]]) -> list[Sent | SteerqError]:
    results: list[Any] = []
    ready: list[tuple[int, Sender, Any, int]] = []
    for place, (sender, draft) in enumerate(drafts):
        results.append(None)
        try:
            request, fields = sender._draft_request(draft)
            if fields.get("attachments"):
                await sender._attach(request.payload, fields)
            ready.append((place, sender, request, _checked_size(request)))
        except SteerqError as error:
            results[place] = error
    if not ready:
        return results
    with ready[0][1]._transport.lock:
        calls = [
            (place, sender, sender._batcher.submit(sender.id, request, size))
            for place, sender, request, size in ready
        ]
    try:
        for place, sender, call in calls:
            try:
                results[place] = await sender._resolve(call, await call.future)
            except SteerqError as error:
                results[place] = error
    except BaseException:
        with ready[0][1]._transport.lock:
            for _, _, call in calls:
                call.future.cancel()
        raise
    return results
