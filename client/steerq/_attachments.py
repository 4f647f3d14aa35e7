"""Uploads and downloads, streamed in chunks."""

import io
import math
import mimetypes
import os
import re
import stat
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from steerq._caller import Caller, new_request_id
from steerq._errors import SteerqError, invalid, too_large, unreachable
from steerq._values import build, listed
from steerq._views.message import Attachment
from steerq.v1 import message_pb2, queue_pb2

_CHUNK_BYTES = 256 * 1024
_MAX_BYTES = 100 * 1024 * 1024
_MAX_COUNT = 10
_URI = re.compile(r"[a-z][a-z0-9+.-]+://|(data|urn):", re.IGNORECASE)


@dataclass(frozen=True)
class File:
    """Bytes or a path to upload, under a name or a media type of your choosing."""

    source: bytes | str | os.PathLike[str] = field(repr=False)
    name: str | None = None
    mime_type: str | None = None
    """Guessed from the name unless given."""


Attachable = str | os.PathLike[str] | bytes | File | Attachment
Progress = Callable[[str, int, int], object]
"""Called with a file's name, the bytes done so far and its size."""
Destination = str | os.PathLike[str] | IO[bytes]


@dataclass(frozen=True)
class _Upload:
    name: str
    mime_type: str
    size_bytes: int
    source: bytes | Path

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb")


def _already_stored(item: Attachable) -> message_pb2.Attachment | None:
    if isinstance(item, Attachment):
        return build(message_pb2.Attachment, **vars(item))
    if isinstance(item, str) and _URI.match(item):
        name = unquote(PurePosixPath(re.split("[?#]", item)[0]).name) if "://" in item[:64] else ""
        name = name or "attachment"
        return build(message_pb2.Attachment, uri=item, name=name, mime_type=_media_type(name))
    return None


def _examine(item: Any) -> _Upload:
    file = item if isinstance(item, File) else File(item)
    source: bytes | Path
    if isinstance(file.source, bytes | bytearray | memoryview):
        source = bytes(file.source)
        name, size = file.name or "attachment", len(source)
    elif isinstance(file.source, str | os.PathLike):
        path = Path(file.source)
        name = file.name or os.fsencode(path.name).decode(errors="replace")
        source, size = _measure(path)
    else:
        kind = type(file.source).__name__
        raise invalid("attachments", f"An attachment is a path, bytes or a URI, not a {kind}.")
    return _Upload(name, file.mime_type or _media_type(name), size, source)


def _measure(path: Path) -> tuple[bytes | Path, int]:
    try:
        with path.open("rb") as file:
            facts = os.fstat(file.fileno())
            if stat.S_ISREG(facts.st_mode) and facts.st_size:
                return path, facts.st_size
            # A pipe has no size until it is read, and can be read only once.
            data = file.read(_MAX_BYTES + 1)
            return data, len(data)
    except OSError as error:
        raise invalid("attachments", f"Cannot read {str(path)!r}: {error.strerror}.") from None


def _media_type(name: str) -> str:
    media_type, compression = mimetypes.guess_type(name)
    return media_type if media_type and not compression else "application/octet-stream"


class Transfers:
    """One actor's uploads to and downloads from one session."""

    def __init__(self, caller: Caller, session_id: str, actor: message_pb2.Actor | None) -> None:
        self._caller = caller
        self._transport = caller.transport
        self._scope = {"session_id": session_id, "actor": actor}

    async def attach(
        self, items: Iterable[Attachable], progress: Progress | None
    ) -> list[message_pb2.Attachment]:
        """Checks all of one message's attachments, then uploads those that need it."""
        items = listed("attachments", items)
        if len(items) > _MAX_COUNT:
            raise too_large("attachments", _MAX_COUNT, len(items), "files")
        examined = [
            _already_stored(item) or await self._transport.offload(_examine, item) for item in items
        ]
        total = sum(each.size_bytes for each in examined if isinstance(each, _Upload))
        if total > _MAX_BYTES:
            raise too_large("attachments", _MAX_BYTES, total, "bytes")
        return [
            await self._upload(each, progress) if isinstance(each, _Upload) else each
            for each in examined
        ]

    async def _upload(self, upload: _Upload, progress: Progress | None) -> message_pb2.Attachment:
        header = build(
            queue_pb2.UploadHeader,
            **self._scope,
            name=upload.name,
            mime_type=upload.mime_type,
            size_bytes=upload.size_bytes,
        )

        async def parts(
            file: IO[bytes], faults: list[Exception]
        ) -> AsyncIterator[queue_pb2.UploadAttachmentRequest]:
            yield queue_pb2.UploadAttachmentRequest(header=header)
            done = 0
            try:
                while size := min(_CHUNK_BYTES, upload.size_bytes - done):
                    if not (chunk := await self._transport.offload(file.read, size)):
                        raise invalid("attachments", f"{upload.name!r} shrank while being read.")
                    yield queue_pb2.UploadAttachmentRequest(chunk=chunk)
                    done += len(chunk)
                    if progress:
                        progress(upload.name, done, upload.size_bytes)
            except Exception as fault:
                # gRPC would log and hide it. Ending early makes the service refuse the upload.
                faults.append(fault)

        async def attempt() -> message_pb2.Attachment:
            method = self._transport.queue.UploadAttachment
            # Its own, since an earlier attempt may yet trip over its closed file.
            faults: list[Exception] = []
            with upload.open() as file:
                try:
                    # No deadline: a large file on a slow link may take any time.
                    response: queue_pb2.UploadAttachmentResponse = await self._caller.once(
                        method, parts(file, faults), math.inf
                    )
                except SteerqError:
                    if not faults:
                        raise
                if faults:
                    raise faults[0]
            return response.attachment

        return await self._caller.retry(attempt)

    async def download(
        self, attachment: Attachment | str, to: Destination, progress: Progress | None
    ) -> None:
        upload_id = attachment if isinstance(attachment, str) else attachment.upload_id
        if upload_id is None:
            raise invalid("attachment", "This attachment is stored elsewhere: fetch its uri.")
        request = build(queue_pb2.DownloadAttachmentRequest, **self._scope, upload_id=upload_id)
        if not isinstance(to, str | os.PathLike):
            await self._copy(request, to, progress)
            return
        path = Path(os.path.realpath(to))  # noqa: ASYNC240
        if path.exists() and not path.is_file():  # noqa: ASYNC240
            with path.open("wb") as device:  # noqa: ASYNC230
                await self._copy(request, device, progress)
            return
        # A download that fails leaves what was at the path as it was.
        draft = path.with_name(f".steerq-{new_request_id()}.part")
        try:
            with draft.open("xb") as file:
                await self._copy(request, file, progress)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    async def _copy(
        self,
        request: queue_pb2.DownloadAttachmentRequest,
        file: IO[bytes],
        progress: Progress | None,
    ) -> None:
        written = 0

        async def attempt() -> None:
            nonlocal written
            stream = self._transport.stream(self._transport.queue.DownloadAttachment, request)
            attachment, received = None, 0
            try:
                while (response := await stream.read()) is not None:
                    attachment = attachment or response.attachment
                    received += len(chunk := response.chunk)
                    if received > written:  # A second attempt skips what the first wrote.
                        await self._transport.offload(file.write, chunk[written - received :])
                        written = received
                        if progress:
                            progress(attachment.name, written, attachment.size_bytes)
            finally:
                stream.cancel()
            if attachment is None or received < attachment.size_bytes:
                raise unreachable(self._transport.address, "the download ended early")

        await self._caller.retry(attempt)
