import asyncio
from concurrent.futures import Future

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

import steerq
from tests.operation.support import enqueue_once, reason


async def test_a_full_backlog_refuses_with_a_hint_that_the_sdk_obeys(start_server):
    server = start_server(max_backlog=3)
    blocker = await server.database.address.connect()
    async with server.async_client() as client:
        await client.session("chat").enqueue("first")
        with grpc.insecure_channel(server.address) as channel:
            async with blocker.transaction():
                await blocker.execute("SELECT FROM steerq.sessions FOR UPDATE")
                calls = [
                    asyncio.wrap_future(_as_future(enqueue_once(channel, server, "chat")))
                    for _ in range(50)
                ]
                refused = await next(asyncio.as_completed(calls))
                patient = asyncio.create_task(client.session("chat").enqueue("patient"))
                await asyncio.sleep(0)
            failures = [each for each in await asyncio.gather(*calls) if each]
        await blocker.close()

        assert (refused.code(), reason(refused)) == (
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            "OVERLOADED",
        )
        info = error_details_pb2.ErrorInfo()
        rpc_status.from_call(refused).details[0].Unpack(info)
        assert int(info.metadata["retry_after_ms"]) > 0
        assert {reason(each) for each in failures} == {"OVERLOADED"}
        assert (await patient).message.content.count("hello") == 50 - len(failures)


def _as_future(call):
    """Resolves to the call's error, or to None."""
    future = Future()
    call.add_done_callback(lambda done: future.set_result(done.exception()))
    return future


async def test_streams_and_watches_are_limited_for_each_token(start_server):
    server = start_server(max_streams_per_token=2)
    other_token = server.create_token("other", "service")
    async with (
        server.async_client(timeout=5) as client,
        server.async_client(other_token) as other,
        client.session("a").run(),
        client.session("a").watch() as first,
    ):
        await anext(first)
        with pytest.raises(steerq.SteerqError) as refused:
            await anext(client.session("b").watch())
        assert refused.value.reason == "TOO_MANY_STREAMS"
        async with other.session("b").watch() as unaffected:
            assert (await anext(unaffected)).kind == "snapshot"
