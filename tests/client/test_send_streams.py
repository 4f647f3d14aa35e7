"""A busy AsyncClient sends its batches on streams, and falls back on calls."""

import asyncio
import subprocess
import sys
from time import monotonic

import grpc
import pytest

import steerq
from tests.client.support import contents, until


class Calls(grpc.aio.UnaryUnaryClientInterceptor):
    def __init__(self, seen):
        self.seen = seen

    async def intercept_unary_unary(self, continuation, details, request):
        self.seen.append(details.method.decode().rpartition("/")[2])
        return await continuation(details, request)


class Streams(grpc.aio.StreamStreamClientInterceptor):
    def __init__(self, seen):
        self.seen, self.calls = seen, []

    async def intercept_stream_stream(self, continuation, details, requests):
        self.seen.append(details.method.decode().rpartition("/")[2])
        self.calls.append(await continuation(details, requests))
        return self.calls[-1]


@pytest.fixture
def rpcs():
    return []


@pytest.fixture
def streams(rpcs):
    return Streams(rpcs)


@pytest.fixture
async def traced(proxy, steerq_server, session_id, rpcs, streams, settings):
    """The test's session, through a channel with interceptors, as tracing sets one up."""
    settings(auto_merge_enabled=False)
    options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    async with (
        grpc.aio.insecure_channel(
            proxy.address, options, interceptors=[Calls(rpcs), streams]
        ) as channel,
        steerq.AsyncClient(proxy.address, token=steerq_server.token, channel=channel) as client,
    ):
        yield client.session(session_id)


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock by which streams are retired."""
    waited = []
    monkeypatch.setattr("steerq._courier.monotonic", lambda: monotonic() + sum(waited))
    return waited.append


async def test_only_a_busy_client_streams_and_it_ends_each_stream_well(
    traced, observer, rpcs, streams, wait
):
    for text, seconds in [("a", 0), ("b", 3), ("c", 3), ("d", 6)]:
        await traced.enqueue(text)
        wait(seconds)
    await traced.steer("e")
    assert rpcs == ["BatchEnqueue", "Send", "Send", "BatchSteer"]
    assert await streams.calls[0].code() == grpc.StatusCode.OK
    assert contents(await observer.messages()) == list("abcde")


async def test_a_batch_whose_stream_breaks_takes_effect_once(traced, proxy, observer, rpcs):
    await traced.enqueue("a")
    await traced.enqueue("b")
    proxy.dropping_replies = True
    lost = asyncio.ensure_future(traced.enqueue("c"))
    await until(observer, lambda status: len(status.queue) == 3)
    proxy.cut()
    assert (await lost).revision == 3
    await traced.enqueue("d")
    assert (rpcs[:2], set(rpcs[2:])) == (["BatchEnqueue", "Send"], {"BatchEnqueue"})
    assert contents(await observer.messages()) == list("abcd")


async def test_closing_a_client_ends_its_streams_on_a_channel_that_stays(steerq_server, session_id):
    streams, address, token = Streams([]), steerq_server.address, steerq_server.token
    async with grpc.aio.insecure_channel(
        address, [("grpc.enable_http_proxy", 0)], interceptors=[streams]
    ) as channel:
        async with steerq.AsyncClient(address, token=token, channel=channel) as client:
            for text in "ab":
                await client.session(session_id).enqueue(text)
        assert [each.done() for each in streams.calls] == [True]


async def test_a_stream_that_broke_while_it_was_idle_costs_no_message(
    proxy, steerq_server, observer
):
    async with steerq.AsyncClient(proxy.address, token=steerq_server.token) as client:
        chat = client.session(observer.id)
        for text in "abcdef":
            await chat.enqueue(text)
            if text in "be":
                proxy.cut()
    assert contents(await observer.messages()) == ["\n\n".join("abcdef")]


async def test_a_silent_stream_keeps_the_deadline(proxy, steerq_server, session_id):
    async with steerq.AsyncClient(proxy.address, token=steerq_server.token) as client:
        chat = client.session(session_id)
        await chat.enqueue("a")
        await chat.enqueue("b")
        client._caller.timeout, proxy.dropping_replies = 0.2, True
        with pytest.raises(steerq.Unavailable, match="no answer in time"):
            await chat.enqueue("c")


@pytest.mark.parametrize("closes", [True, False])
def test_a_program_with_an_open_stream_exits_quietly(steerq_server, session_id, closes):
    program = f"""
import asyncio, steerq
async def main():
    client = steerq.AsyncClient("{steerq_server.address}", token="{steerq_server.token}")
    for text in "abc":
        await client.session("{session_id}").enqueue(text)
    if {closes}:
        await client.close()
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert done.stderr == b""
