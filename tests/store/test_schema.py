import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from steerq_server.failures import StartupError
from steerq_server.store import schema, tables

# What Alembic's comparison does not see: collations, keys, and the conditions of indexes.
DEFINITIONS = """
SELECT indexdef FROM pg_indexes WHERE schemaname = 'steerq' AND tablename != 'alembic_version'
UNION ALL
SELECT concat_ws(' ', table_name, ordinal_position, column_name, collation_name, column_default)
FROM information_schema.columns WHERE table_schema = 'steerq' AND table_name != 'alembic_version'
ORDER BY 1
"""


async def on_connection(database, action):
    engine = create_async_engine("postgresql+asyncpg://", async_creator=database.address.connect)
    try:
        async with engine.begin() as connection:
            return await connection.run_sync(action)
    finally:
        await engine.dispose()


async def test_the_migrations_add_up_to_the_tables(steerq_postgres):
    migrated, created = steerq_postgres.create_sibling(), steerq_postgres.create_sibling()
    await schema.prepare(migrated.address)

    def differences(connection):
        connection.execute(text("SET search_path = public"))
        connection.dialect.default_schema_name = "public"
        options = {"include_schemas": True, "version_table_schema": tables.SCHEMA}
        return compare_metadata(
            MigrationContext.configure(connection, opts=options), tables.metadata
        )

    assert await on_connection(migrated, differences) == []
    created.sql("CREATE SCHEMA steerq")
    await on_connection(created, tables.metadata.create_all)
    assert migrated.sql(DEFINITIONS) == created.sql(DEFINITIONS)


async def test_replicas_that_start_together_migrate_once(steerq_postgres, start_server):
    database = steerq_postgres.create_sibling()
    await asyncio.gather(*(asyncio.to_thread(start_server, database) for _ in range(3)))
    assert database.sql("SELECT version_num FROM steerq.alembic_version") == [(schema.LATEST,)]


async def test_a_schema_newer_than_the_code_is_refused(steerq_postgres):
    database = steerq_postgres.create_sibling()
    await schema.prepare(database.address)
    database.sql("UPDATE steerq.alembic_version SET version_num = '9999'")
    with pytest.raises(StartupError, match=r"schema \(9999\) is newer .* Upgrade steerq"):
        await schema.prepare(database.address)


async def test_a_database_that_cannot_hold_every_script_is_refused(steerq_postgres):
    steerq_postgres.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(StartupError, match="LATIN1"):
        await schema.prepare(steerq_postgres.address.with_database("latin"))
