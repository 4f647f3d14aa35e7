import pytest

from tests.service.queue.support import Wire


@pytest.fixture
def chat(sq, session_id):
    """A session as alice, who owns it from her first message."""
    return sq.session(session_id, user="alice")


@pytest.fixture
def operator(sq, session_id):
    return sq.session(session_id)


@pytest.fixture
def wire(steerq_server):
    with Wire(steerq_server) as wire:
        yield wire


@pytest.fixture(scope="session")
def lasting_server(steerq_postgres, tmp_path_factory):
    """Like `start_server`, for fixtures that several tests share. Use it in a `with` block."""
    from steerq_server.testing import Server  # After pytest has loaded it as a plugin.

    def make(database=None, **options):
        folder = tmp_path_factory.mktemp("steerq")
        return Server(database or steerq_postgres.create_sibling(), folder, **options)

    return make
