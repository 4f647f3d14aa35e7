"""Opens a database, and brings its schema up to date."""

from dataclasses import replace
from pathlib import Path

import asyncpg
from sqlalchemy import Connection, text

from steerq_server.failures import StartupError
from steerq_server.store.address import DatabaseAddress, explain
from steerq_server.store.database import CONNECT_FAILURES, is_pooled
from steerq_server.store.tables import SCHEMA

_MIGRATIONS = Path(__file__).parent / "migrations"
# Each migration's file is named for its revision, and they sort in order.
_REVISIONS = sorted(
    path.name.partition("_")[0] for path in (_MIGRATIONS / "versions").glob("[0-9]*.py")
)
LATEST = _REVISIONS[-1]
_OLDEST_POSTGRES = 15


async def prepare(address: DatabaseAddress) -> DatabaseAddress:
    """Checks the database and migrates it. Returns the address, noting whether it is a pooler."""
    try:
        connection = await address.connect(statement_cache_size=0)
    except CONNECT_FAILURES as error:
        raise explain(address, error) from None
    try:
        address = replace(address, pooled=address.pooled or await is_pooled(connection))
        _check_server(connection)
        if await _stored_revision(connection) != LATEST:
            await _migrate(address)
    except (OSError, asyncpg.PostgresError) as error:
        raise StartupError(f"Cannot set up the database at {address}: {error}") from None
    finally:
        await connection.close()
    return address


def _check_server(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    if (major := connection.get_server_version().major) < _OLDEST_POSTGRES:
        raise StartupError(f"This is Postgres {major}; steerq needs {_OLDEST_POSTGRES} or newer.")
    if (encoding := connection.get_settings().server_encoding) != "UTF8":
        raise StartupError(f"The database's encoding is {encoding}. Create one with UTF8.")


async def _stored_revision(connection: "asyncpg.Connection[asyncpg.Record]") -> str | None:
    table = f"{SCHEMA}.alembic_version"
    async with connection.transaction():
        if not await connection.fetchval("SELECT to_regclass($1) IS NOT NULL", table):
            return None
        revision: str | None = await connection.fetchval(f"SELECT version_num FROM {table}")
    if revision and revision not in _REVISIONS:
        raise StartupError(
            f"The database's schema ({revision}) is newer than this steerq knows ({LATEST}). "
            "Upgrade steerq."
        )
    return revision


async def _migrate(address: DatabaseAddress) -> None:
    # Imported here, since most starts have nothing to migrate.
    from sqlalchemy.exc import DBAPIError
    from sqlalchemy.ext.asyncio import create_async_engine
    from sqlalchemy.pool import NullPool

    engine = create_async_engine(
        "postgresql+asyncpg://",
        async_creator=lambda: address.connect(statement_cache_size=0),
        poolclass=NullPool,
        isolation_level="READ COMMITTED",
    )
    try:
        async with engine.begin() as connection:
            await connection.run_sync(_upgrade)
    except DBAPIError as error:
        raise StartupError(f"Cannot migrate the database at {address}: {error.orig}") from None
    finally:
        await engine.dispose()


def _upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    # Replicas that start together take turns, and all but the first find nothing to do.
    connection.execute(text("SELECT pg_advisory_xact_lock(hashtextextended('steerq schema', 1))"))
    if not connection.scalar(text(f"SELECT count(*) FROM pg_namespace WHERE nspname = '{SCHEMA}'")):
        connection.execute(text(f"CREATE SCHEMA {SCHEMA}"))
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")
