from contextlib import AsyncExitStack

import pytest

from tests.service.runs.support import Runtime


@pytest.fixture
async def chat(asq, session_id):
    """The test's session, as the operator. Its pool is its own id."""
    session = asq.session(session_id)
    await session.configure(owner="alice", parent_task_id="parent", pool=session_id)
    return session


@pytest.fixture
async def connect(steerq_server, session_id):
    """Opens raw Connect streams, whose frames are about the test's session."""
    async with AsyncExitStack() as streams:

        async def open_stream(server=steerq_server, token=None):
            return await streams.enter_async_context(Runtime(server, token, session_id))

        yield open_stream


@pytest.fixture
async def runtime(connect):
    return await connect()
