"""QueueService."""

from collections.abc import AsyncIterator, Iterable

from steerq.v1 import queue_pb2 as pb
from steerq.v1.session_pb2 import Event
from steerq_server.engine.watching import News
from steerq_server.rpc import packing
from steerq_server.rpc.servicer import Servicer, session_key
from steerq_server.rules import admission, editing, lifecycle, limits, queueing, steering, stopping
from steerq_server.rules.callers import Principal, as_actor
from steerq_server.rules.errors import Refusal, invalid
from steerq_server.rules.validation import check_count

_LAST_REVISION = 2**63 - 2


class QueueServicer(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["QueueService"]

    async def Enqueue(self, principal: Principal, request: pb.EnqueueRequest) -> pb.EnqueueResponse:
        return await self.mutate(admission.Enqueue(principal, request), pb.EnqueueResponse())

    async def BatchEnqueue(
        self, principal: Principal, request: pb.BatchEnqueueRequest
    ) -> pb.BatchEnqueueResponse:
        return await self.admit_all(
            admission.Enqueue, principal, request.requests, pb.BatchEnqueueResponse()
        )

    async def Append(self, principal: Principal, request: pb.AppendRequest) -> pb.AppendResponse:
        return await self.mutate(admission.Append(principal, request), pb.AppendResponse())

    async def Edit(self, principal: Principal, request: pb.EditRequest) -> pb.EditResponse:
        return await self.mutate(editing.Edit(principal, request), pb.EditResponse())

    async def Cancel(self, principal: Principal, request: pb.CancelRequest) -> pb.CancelResponse:
        return await self.mutate(editing.Cancel(principal, request), pb.CancelResponse())

    async def Clear(self, principal: Principal, request: pb.ClearRequest) -> pb.ClearResponse:
        return await self.mutate(queueing.Clear(principal, request), pb.ClearResponse())

    async def Reorder(self, principal: Principal, request: pb.ReorderRequest) -> pb.ReorderResponse:
        return await self.mutate(queueing.Reorder(principal, request), pb.ReorderResponse())

    async def Merge(self, principal: Principal, request: pb.MergeRequest) -> pb.MergeResponse:
        return await self.mutate(editing.Merge(principal, request), pb.MergeResponse())

    async def Promote(self, principal: Principal, request: pb.PromoteRequest) -> pb.PromoteResponse:
        return await self.mutate(steering.Promote(principal, request), pb.PromoteResponse())

    async def Demote(self, principal: Principal, request: pb.DemoteRequest) -> pb.DemoteResponse:
        return await self.mutate(steering.Demote(principal, request), pb.DemoteResponse())

    async def SendNow(self, principal: Principal, request: pb.SendNowRequest) -> pb.SendNowResponse:
        return await self.mutate(stopping.SendNow(principal, request), pb.SendNowResponse())

    async def Retry(self, principal: Principal, request: pb.RetryRequest) -> pb.RetryResponse:
        return await self.mutate(editing.Retry(principal, request), pb.RetryResponse())

    async def Pause(self, principal: Principal, request: pb.PauseRequest) -> pb.PauseResponse:
        return await self.mutate(queueing.Pause(principal, request), pb.PauseResponse())

    async def Resume(self, principal: Principal, request: pb.ResumeRequest) -> pb.ResumeResponse:
        return await self.mutate(queueing.Resume(principal, request), pb.ResumeResponse())

    async def ConfigureSession(
        self, principal: Principal, request: pb.ConfigureSessionRequest
    ) -> pb.ConfigureSessionResponse:
        return await self.mutate(
            lifecycle.Configure(principal, request), pb.ConfigureSessionResponse()
        )

    async def DeleteSession(
        self, principal: Principal, request: pb.DeleteSessionRequest
    ) -> pb.DeleteSessionResponse:
        return await self.mutate(lifecycle.Delete(principal, request), pb.DeleteSessionResponse())

    async def GetSession(
        self, principal: Principal, request: pb.GetSessionRequest
    ) -> pb.GetSessionResponse:
        key, caller = session_key(principal, request.session_id), as_actor(principal, request.actor)
        revision, _, offset = (request.page_token or "0.0").partition(".")
        if not (len(request.page_token) < 40 and revision.isdecimal() and offset.isdecimal()):
            raise invalid("page_token", "is not from a reply to GetSession")
        outcome = await self.engine.committer.execute(lifecycle.Read(key, caller))
        if request.page_token and int(revision) != outcome.revision:
            raise editing.queue_changed()
        page = packing.fitting(outcome.entries, int(offset))
        response = pb.GetSessionResponse(session=outcome.session)
        packing.fill(response.messages, page)
        if (end := int(offset) + len(page)) < len(outcome.entries):
            response.next_page_token = f"{outcome.revision}.{end}"
        return response

    async def ListSessions(
        self, principal: Principal, request: pb.ListSessionsRequest
    ) -> pb.ListSessionsResponse:
        page, more = await self.engine.queries.sessions(as_actor(principal, request.actor), request)
        response, room = pb.ListSessionsResponse(), packing.ROOM
        for summary in page:
            if (room := room - summary.ByteSize()) < 0:
                break
            response.sessions.append(summary)
        if more or len(response.sessions) < len(page):
            response.next_page_token = response.sessions[-1].session.id
        return response

    async def GetMessage(
        self, principal: Principal, request: pb.GetMessageRequest
    ) -> pb.GetMessageResponse:
        key, caller = session_key(principal, request.session_id), as_actor(principal, request.actor)
        response = pb.GetMessageResponse()
        (await self.engine.queries.message(key, caller, request)).write_to(response.message)
        return response

    async def ListMessages(
        self, principal: Principal, request: pb.ListMessagesRequest
    ) -> pb.ListMessagesResponse:
        key, caller = session_key(principal, request.session_id), as_actor(principal, request.actor)
        page, next_token = await self.engine.queries.messages(key, caller, request, packing.ROOM)
        response = pb.ListMessagesResponse(next_page_token=next_token)
        packing.fill(response.messages, page)
        return response

    async def Watch(
        self, principal: Principal, request: pb.WatchRequest
    ) -> AsyncIterator[pb.WatchResponse]:
        check_count("cursors", request.cursors, limits.BATCH_ITEMS)
        cursors = {
            session_key(principal, each.session_id): (
                min(each.after_revision, _LAST_REVISION)
                if each.HasField("after_revision")
                else None
            )
            for each in request.cursors
        }
        if not cursors or len(cursors) < len(request.cursors):
            raise invalid("cursors", "must name at least one session, and none twice")
        with self.engine.watcher(as_actor(principal, request.actor), cursors) as watcher:
            news = await watcher.start()
            while True:
                for response in _watch_responses(news):
                    yield response
                news = await watcher.next()

    async def UploadAttachment(
        self, principal: Principal, requests: AsyncIterator[pb.UploadAttachmentRequest]
    ) -> pb.UploadAttachmentResponse:
        async def chunks() -> AsyncIterator[bytes]:
            while request := await transfer.next(requests):
                if request.HasField("header"):
                    raise invalid("header", "must come only once")
                yield request.chunk

        with self.transfer(principal) as transfer:
            first = await transfer.next(requests)
            if not first or not first.HasField("header"):
                raise invalid("header", "must come first")
            header = first.header
            key, caller = (
                session_key(principal, header.session_id),
                as_actor(principal, header.actor),
            )
            attachment = await self.engine.attachments.upload(key, caller, header, chunks())
        return pb.UploadAttachmentResponse(attachment=attachment)

    async def DownloadAttachment(
        self, principal: Principal, request: pb.DownloadAttachmentRequest
    ) -> AsyncIterator[pb.DownloadAttachmentResponse]:
        key, caller = session_key(principal, request.session_id), as_actor(principal, request.actor)
        with self.transfer(principal) as transfer:
            attachment = await self.engine.attachments.find(key, caller, request.upload_id)
            yield pb.DownloadAttachmentResponse(attachment=attachment)
            async for chunk in self.engine.attachments.download(key, caller, attachment):
                transfer.check()
                yield pb.DownloadAttachmentResponse(chunk=chunk)


def _watch_responses(news: list[News]) -> Iterable[pb.WatchResponse]:
    response = pb.WatchResponse()
    for session_id, what, _ in news:
        update = response.updates.add(session_id=session_id)
        if isinstance(what, Event):
            update.event.CopyFrom(what)
        elif isinstance(what, Refusal):
            update.ended.CopyFrom(what.to_proto())
        else:
            update.snapshot.CopyFrom(what)
    return packing.in_parts(response, [each.entries for each in news], "updates")
