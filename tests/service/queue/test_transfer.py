import asyncio

import pytest

from steerq_server.rpc.transfer import Transfer
from steerq_server.rules.errors import Refusal, unavailable


async def silence():
    yield await asyncio.Event().wait()


async def test_a_caller_that_sends_nothing_in_time_is_taken_to_have_ended():
    assert await Transfer().next(silence(), patience=0) is None


async def test_a_failure_ends_the_wait_for_a_request_however_often_it_is_told():
    transfer = Transfer()
    waiting = asyncio.ensure_future(transfer.next(silence()))
    while not waiting.done():
        await asyncio.sleep(0)
        transfer.fail(unavailable("Going down."))
    with pytest.raises(Refusal, match="Going down"):
        await waiting
