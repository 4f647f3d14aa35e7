import contextlib

import pytest

import steerq
from tests.client.support import Proxy, Threaded


@pytest.fixture(params=["async", "sync"])
async def connect(request):
    """Makes clients of each kind in turn, all with AsyncClient's interface."""
    async with contextlib.AsyncExitStack() as stack:

        def make(address, token, **options):
            if request.param == "async":
                made = steerq.AsyncClient(address, token=token, **options)
            else:
                made = Threaded(steerq.Client(address, token=token, **options))
            stack.push_async_callback(made.close)
            return made

        yield make


@pytest.fixture
def client(connect, steerq_server):
    return connect(steerq_server.address, steerq_server.token)


@pytest.fixture
def chat(client, session_id):
    return client.session(session_id)


@pytest.fixture
async def proxy(steerq_server):
    async with Proxy(steerq_server.address) as running:
        yield running


@pytest.fixture
def far_client(proxy, connect, steerq_server):
    """A client whose connection the test can break."""
    return connect(proxy.address, steerq_server.token)


@pytest.fixture
def observer(asq, session_id):
    """The test's session, over a connection that stays whole."""
    return asq.session(session_id)
