"""Attachments' bytes, stored in chunks so that no file is ever held whole."""

from collections.abc import Sequence

from sqlalchemy import (
    Integer,
    LargeBinary,
    Text,
    bindparam,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from steerq.v1.message_pb2 import Attachment
from steerq_server.rules import limits
from steerq_server.rules.context import Key, Upload
from steerq_server.store.database import Link, Source
from steerq_server.store.sql import NOW, Statement, given, insertion, keyed_rows, same, string, the
from steerq_server.store.tables import chunks, claims, uploads

IS_CLAIMED = exists().where(same(claims, uploads, "upload_id"))

_STAGED = Statement(
    select(func.coalesce(func.sum(uploads.c.size), 0)).where(
        uploads.c.tenant == string("tenant"),
        uploads.c.uploader == string("uploader"),
        uploads.c.lapses_at > NOW,
        ~IS_CLAIMED,
    )
)
_lapse = NOW + limits.STAGING
_BEGIN = Statement(insertion(uploads, lapses_at=_lapse, review_at=_lapse, sha256=None))
_chunk_of_upload = (
    select(
        *uploads.primary_key,
        bindparam("number", type_=Integer),
        bindparam("data", type_=LargeBinary),
    )
    .where(given(uploads, "upload_id"))
    .with_for_update(read=True, key_share=True)
)
_ADD_CHUNK = Statement(
    insert(chunks).from_select(list(chunks.c), _chunk_of_upload).returning(chunks.c.number)
)
_COMPLETE = Statement(
    update(uploads)
    .where(given(uploads, "upload_id"))
    .values(sha256=string("digest"))
    .returning(uploads.c.size)
)
_DISCARD = Statement(delete(uploads).where(given(uploads, "upload_id")))
_CHUNK = Statement(select(chunks.c.data).where(given(chunks, "upload_id", "number")))

_named = keyed_rows("named", upload_id=Text)
_UPLOADS = Statement(
    select(uploads, IS_CLAIMED.label("claimed"), NOW.label("now"))
    .join_from(_named.table, uploads, same(uploads, _named.table, "upload_id"))
    .where(uploads.c.sha256.is_not(None))
)


async def staged_bytes(link: Link, tenant: str, uploader: str) -> int:
    return int((await link.fetch(_STAGED, {"tenant": tenant, "uploader": uploader}))[0][0])


async def begin_upload(link: Link, key: Key, uploader: str, attachment: Attachment) -> None:
    values = {
        "tenant": key[0],
        "session_id": key[1],
        "upload_id": attachment.upload_id,
        "uploader": uploader,
        "name": attachment.name,
        "mime_type": attachment.mime_type,
        "size": attachment.size_bytes,
    }
    await link.fetch(_BEGIN, values)


async def add_chunk(source: Source, key: Key, upload_id: str, number: int, data: bytes) -> bool:
    """False if the upload was erased meanwhile."""
    values = the(key, upload_id=upload_id) | {"number": number, "data": data}
    return bool(await source.fetch(_ADD_CHUNK, values))


async def complete_upload(source: Source, key: Key, upload_id: str, sha256: str) -> bool:
    """False if the upload was erased meanwhile."""
    return bool(await source.fetch(_COMPLETE, the(key, upload_id=upload_id) | {"digest": sha256}))


async def discard_upload(source: Source, key: Key, upload_id: str) -> None:
    await source.fetch(_DISCARD, the(key, upload_id=upload_id))


async def read_chunk(source: Source, key: Key, upload_id: str, number: int) -> bytes | None:
    rows = await source.fetch(_CHUNK, the(key, upload_id=upload_id, number=number))
    return rows[0][0] if rows else None


async def read_uploads(
    source: Source, named: Sequence[tuple[Key, str]]
) -> dict[tuple[Key, str], Upload]:
    """Those that are complete, and are claimed or have not lapsed."""
    found = {}
    for row in await source.fetch(_UPLOADS, _named.bind([(*key, id_) for key, id_ in set(named)])):
        if row["claimed"] or row["now"] < row["lapses_at"]:
            attachment = Attachment(
                upload_id=row["upload_id"],
                name=row["name"],
                mime_type=row["mime_type"],
                size_bytes=row["size"],
                sha256=row["sha256"],
            )
            key = row["tenant"], row["session_id"]
            found[key, row["upload_id"]] = Upload(attachment, row["uploader"], row["claimed"])
    return found
