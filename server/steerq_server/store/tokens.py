"""Bearer tokens. Only their digests are stored."""

import secrets
from collections.abc import Collection
from hashlib import sha256
from typing import NamedTuple

from sqlalchemy import ARRAY, Text, any_, bindparam, func, select, update

from steerq_server.rules.callers import Principal, Role
from steerq_server.rules.validation import check_id, check_user_id
from steerq_server.store.database import Source
from steerq_server.store.sql import NOW, Statement, insertion, string
from steerq_server.store.tables import tokens


class TokenInfo(NamedTuple):
    token_id: str
    tenant: str
    subject: str
    role: str
    for_profile: bool
    created_at: int
    revoked_at: int | None


_is_live = tokens.c.revoked_at.is_(None)
_info = [tokens.c[name] for name in TokenInfo._fields]
_CREATE = Statement(insertion(tokens, created_at=NOW, revoked_at=None))
_FIND = Statement(select(*_info).where(tokens.c.digest == bindparam("digest"), _is_live))
_LIST = Statement(select(*_info).order_by(tokens.c.created_at))
_REVOKE = Statement(
    update(tokens)
    .where(tokens.c.token_id == string("id"))
    .values(revoked_at=func.coalesce(tokens.c.revoked_at, NOW))
    .returning(tokens.c.token_id)
)
_LIVE = Statement(
    select(tokens.c.token_id).where(
        tokens.c.token_id == any_(bindparam("ids", type_=ARRAY(Text))), _is_live
    )
)


def digest(token: str) -> bytes:
    # A token has 256 random bits, so a slow hash would add nothing.
    return sha256(token.encode(errors="replace")).digest()


async def create_token(
    source: Source, subject: str, role: Role, tenant: str, *, for_profile: bool = False
) -> str:
    """Returns the token, which can never be read again. Its second part is its public id."""
    token_id = secrets.token_hex(6)
    token = f"sq_{token_id}_{secrets.token_urlsafe(32)}"
    values = {
        "token_id": token_id,
        "digest": digest(token),
        "tenant": check_id("tenant", tenant),
        "subject": check_user_id("subject", subject),
        "role": role.value,
        "for_profile": for_profile,
    }
    await source.fetch(_CREATE, values)
    return token


async def find_principal(source: Source, token_digest: bytes) -> Principal | None:
    for row in await source.fetch(_FIND, {"digest": token_digest}):
        return Principal(row["token_id"], row["tenant"], row["subject"], Role(row["role"]))
    return None


async def list_tokens(source: Source) -> list[TokenInfo]:
    return [TokenInfo(*row) for row in await source.fetch(_LIST)]


async def revoke_token(source: Source, token_id: str) -> bool:
    return bool(await source.fetch(_REVOKE, {"id": token_id}))


async def live_token_ids(source: Source, token_ids: Collection[str]) -> set[str]:
    return {row[0] for row in await source.fetch(_LIVE, {"ids": list(token_ids)})}
