"""Alembic's entry point. `store.schema` supplies the connection and the transaction."""

from alembic import context

from steerq_server.store.tables import SCHEMA

context.configure(context.config.attributes["connection"], version_table_schema=SCHEMA)
context.run_migrations()
