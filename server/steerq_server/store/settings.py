"""The settings row and users' preferences, with the receipts of their updates."""

from collections.abc import Collection

from sqlalchemy import Text, cast, func, literal_column, select

from steerq.v1.settings_pb2 import DURING_RUN_QUEUE
from steerq_server.store.database import Link, Source
from steerq_server.store.sql import NOW, Rows, Statement, given, insertion, string, the, upsert
from steerq_server.store.tables import preferences, receipts, settings

_KEY = literal_column("'message_queue'", Text)

STORED_SETTINGS = (
    select(cast(settings.c.value, Text)).where(settings.c.key == _KEY).scalar_subquery()
)
_READ = Statement(select(STORED_SETTINGS))
_SAVE = Statement(upsert(insertion(settings, key=_KEY)))


async def read_settings(source: Source) -> str | None:
    record: str | None = (await source.fetch(_READ))[0][0]
    return record


async def save_settings(link: Link, record: str) -> None:
    await link.fetch(_SAVE, {"value": record})


_users = Rows("users", tenant=Text, user_id=Text)
_PREFER_QUEUE = Statement(
    select(preferences.c.tenant, preferences.c.user_id).where(
        preferences.c.tenant == _users.c.tenant,
        preferences.c.user_id == _users.c.user_id,
        preferences.c.during_run == DURING_RUN_QUEUE,
    )
)
_PREFER = Statement(upsert(insertion(preferences)))


async def who_prefers_queue(
    source: Source, users: Collection[tuple[str, str]]
) -> set[tuple[str, str]]:
    return {(row[0], row[1]) for row in await source.fetch(_PREFER_QUEUE, _users.bind(list(users)))}


async def save_preference(link: Link, tenant: str, user: str, during_run: int) -> None:
    await link.fetch(_PREFER, {"tenant": tenant, "user_id": user, "during_run": during_run})


_LOCK = Statement(select(func.pg_advisory_xact_lock(func.hashtextextended(string("name"), 1))))
_RECEIPT = Statement(
    select(receipts.c.fingerprint, receipts.c.outcome).where(given(receipts, "request_id", "actor"))
)
_KEEP_RECEIPT = Statement(insertion(receipts, at=NOW))


async def take_turns(link: Link, name: str) -> None:
    """Transactions that give the same name run one after another."""
    await link.fetch(_LOCK, {"name": name})


async def read_receipt(
    link: Link, tenant: str, request_id: str, actor: str
) -> tuple[bytes, bytes] | None:
    rows = await link.fetch(_RECEIPT, the((tenant, ""), request_id=request_id, actor=actor))
    return (rows[0][0], rows[0][1]) if rows else None


async def keep_receipt(
    link: Link, tenant: str, request_id: str, actor: str, fingerprint: bytes, reply: bytes
) -> None:
    key = {"tenant": tenant, "session_id": "", "request_id": request_id, "actor": actor}
    await link.fetch(
        _KEEP_RECEIPT, key | {"message_id": "", "fingerprint": fingerprint, "outcome": reply}
    )
