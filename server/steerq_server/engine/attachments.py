"""Uploads and downloads, one chunk in memory at a time. Access is checked for each chunk."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from hashlib import sha256
from itertools import count
from uuid import uuid4

from steerq.v1.message_pb2 import Attachment
from steerq.v1.queue_pb2 import UploadHeader
from steerq_server.rules import limits
from steerq_server.rules.access import Action, authorize, rights, visible
from steerq_server.rules.attachments import attachment_unavailable
from steerq_server.rules.callers import Caller
from steerq_server.rules.command import session_deleted
from steerq_server.rules.context import Key
from steerq_server.rules.errors import Refusal, invalid, over_limit
from steerq_server.rules.validation import check_id, check_optional_id
from steerq_server.store import uploads
from steerq_server.store.database import Conflict, Database, DatabaseLost
from steerq_server.store.history import read_headers
from steerq_server.store.settings import take_turns

_CHUNK_BYTES = 512 * limits.KIB


class Attachments:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._discards: set[asyncio.Task[None]] = set()

    async def upload(
        self, key: Key, caller: Caller, header: UploadHeader, chunks: AsyncIterator[bytes]
    ) -> Attachment:
        attachment = Attachment(
            upload_id=f"upl_{uuid4().hex}",
            name=check_id("name", header.name, limits.NAME_BYTES),
            mime_type=check_optional_id("mime_type", header.mime_type)
            or "application/octet-stream",
            size_bytes=header.size_bytes,
        )
        if header.size_bytes > limits.ATTACHMENT_BYTES:
            raise over_limit("attachment", header.size_bytes, limits.ATTACHMENT_BYTES, "bytes")
        await self._authorize_upload(key, caller)

        try:
            await self._reserve(key, caller, attachment)
            attachment.sha256 = await self._store(key, caller, attachment, chunks)
            if not await uploads.complete_upload(
                self._database, key, attachment.upload_id, attachment.sha256
            ):
                raise attachment_unavailable(attachment.upload_id)
        except BaseException:
            # A caller's leaving first ends its chunks and then cancels this task, mid-discard.
            discard = asyncio.create_task(self._discard(key, attachment.upload_id))
            self._discards.add(discard)
            discard.add_done_callback(self._discards.discard)
            await asyncio.shield(discard)
            raise
        return attachment

    async def _discard(self, key: Key, upload_id: str) -> None:
        with suppress(DatabaseLost, Conflict):  # Then it lapses like any other.
            await uploads.discard_upload(self._database, key, upload_id)

    async def find(self, key: Key, caller: Caller, upload_id: str) -> Attachment:
        """A session's readers may have its claimed uploads, and an uploader its own."""
        check_id("upload_id", upload_id)
        (session,) = await read_headers(self._database, [key])
        may_upload = Action.UPLOAD in rights(caller, session)
        may_read = Action.READ in rights(caller, session)
        if not (may_upload or visible(caller, Action.READ, session)) or session.deleted_at:
            raise attachment_unavailable(upload_id)
        upload = (await uploads.read_uploads(self._database, [(key, upload_id)])).get(
            (key, upload_id)
        )
        if upload and (upload.uploader == caller.identity or (upload.claimed and may_read)):
            return upload.attachment
        raise attachment_unavailable(upload_id)

    async def download(
        self, key: Key, caller: Caller, attachment: Attachment
    ) -> AsyncIterator[bytes]:
        remaining = attachment.size_bytes
        for number in count():
            if not remaining:
                return
            if number:
                await self.find(key, caller, attachment.upload_id)
            chunk = await uploads.read_chunk(self._database, key, attachment.upload_id, number)
            if chunk is None:
                raise attachment_unavailable(attachment.upload_id)
            remaining -= len(chunk)
            yield chunk

    async def _authorize_upload(self, key: Key, caller: Caller) -> None:
        (session,) = await read_headers(self._database, [key])
        if session.deleted_at:
            raise session_deleted()
        authorize(caller, Action.UPLOAD, session)

    async def _reserve(self, key: Key, caller: Caller, attachment: Attachment) -> None:
        async with self._database.transaction() as link:
            await take_turns(link, f"uploads\n{key[0]}\n{caller.identity}")
            staged = await uploads.staged_bytes(link, key[0], caller.identity)
            if staged + attachment.size_bytes > limits.STAGED_BYTES:
                raise Refusal(
                    "UPLOAD_QUOTA_EXCEEDED",
                    "You would have over 1 GiB of unclaimed uploads. Send them, or let them lapse.",
                    limit=limits.STAGED_BYTES,
                    actual=staged + attachment.size_bytes,
                )
            await uploads.begin_upload(link, key, caller.identity, attachment)

    async def _store(
        self, key: Key, caller: Caller, attachment: Attachment, chunks: AsyncIterator[bytes]
    ) -> str:
        digest, numbers, buffer, size = sha256(), count(), bytearray(), 0
        upload_id = attachment.upload_id

        async def flush() -> None:
            data = bytes(buffer[:_CHUNK_BYTES])
            del buffer[:_CHUNK_BYTES]
            digest.update(data)
            await self._authorize_upload(key, caller)
            if not await uploads.add_chunk(self._database, key, upload_id, next(numbers), data):
                raise attachment_unavailable(upload_id)

        async for chunk in chunks:
            size += len(chunk)
            if size > attachment.size_bytes:
                break
            buffer += chunk
            while len(buffer) >= _CHUNK_BYTES:
                await flush()
        if size != attachment.size_bytes:
            raise invalid("size_bytes", "is not the number of bytes that followed")
        if buffer:
            await flush()
        return digest.hexdigest()
