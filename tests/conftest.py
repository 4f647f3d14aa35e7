from contextlib import ExitStack
from uuid import uuid4

import pytest

pytest_plugins = ["steerq_server.testing"]


@pytest.fixture(autouse=True)
def _no_real_profile(monkeypatch, tmp_path):
    monkeypatch.setenv("STEERQ_PROFILE", str(tmp_path / "profile.json"))
    for name in ("STEERQ_ADDRESS", "STEERQ_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def sq(steerq_client):
    return steerq_client


@pytest.fixture
async def asq(steerq_server):
    async with steerq_server.async_client() as client:
        yield client


@pytest.fixture
def session_id():
    return f"chat-{uuid4().hex[:12]}"


@pytest.fixture
def settings(steerq_server, sq):
    """Changes the shared server's settings for one test."""
    yield sq.settings.update
    steerq_server.database.sql("DELETE FROM steerq.settings")


@pytest.fixture
def start_server(steerq_postgres, tmp_path):
    """Starts a server of the test's own, on a new database unless one is given."""
    from steerq_server.testing import Server  # After pytest has loaded it as a plugin.

    with ExitStack() as servers:

        def start(database=None, **options):
            database = database or steerq_postgres.create_sibling()
            return servers.enter_context(Server(database, tmp_path, **options))

        yield start
