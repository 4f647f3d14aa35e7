"""A real, durable Postgres that lives and dies with the server, for when no database is given."""

from steerq_server.store.embedded.folder import default_data_dir
from steerq_server.store.embedded.postgres import EmbeddedPostgres, shared

__all__ = ["EmbeddedPostgres", "default_data_dir", "shared"]
