"""steerq's side of each comparison."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import perf_counter
from uuid import uuid4

import grpc

from steerq.v1 import queue_pb2, queue_pb2_grpc
from tests.benchmarks.rig import CALLERS, SESSIONS, TEXT, percentiles, timed


def sessions_of(client, count, prefix="s"):
    return [client.session(f"{prefix}-{number}") for number in range(count)]


def _enqueue_text(chat, _):
    return chat.enqueue(TEXT)


def _enqueue_with_metadata(chat, n):
    metadata = {"source": "web", "trace": {"id": f"{n:032x}", "depth": 3}, "tags": ["a", "b"]}
    return chat.enqueue(TEXT, model="large", metadata=metadata)


async def admit(rig, folding=False, enqueue=_enqueue_text):
    with rig.server(folding=folding) as server:
        async with server.async_client() as client:
            chats = sessions_of(client, SESSIONS, uuid4().hex[:4])
            return {"rate": await rig.rate(lambda _, n: enqueue(chats[n % SESSIONS], n))}


async def admit_folding(rig):
    return await admit(rig, folding=True)


async def admit_with_metadata(rig):
    return await admit(rig, folding=True, enqueue=_enqueue_with_metadata)


@asynccontextmanager
async def live_runs(client, count):
    chats = sessions_of(client, count)
    async with AsyncExitStack() as stack:
        yield [(chat, await stack.enter_async_context(chat.run())) for chat in chats]


async def _pull_when_woken(run):
    await run.wait_for_steer()
    return await run.pull()


def _pull_waiting(run):
    return run.pull(wait=60)


async def deliver(rig, pull=_pull_when_woken):
    """As for the peers, each receiver is a task that lasts, and its sender waits for it."""
    acknowledged = {}

    async def receive(run):
        while True:
            steers = await pull(run)
            assert len(steers) == 1
            await run.ack(steers, index=0, saved=True)
            acknowledged.pop(run.session_id).set_result(None)

    async def step(caller, _):
        chat, _ = runs[caller]
        done = acknowledged[chat.id] = asyncio.get_running_loop().create_future()
        await chat.steer(TEXT, strict=True)
        await done

    with rig.server() as server:
        async with (
            server.async_client() as client,
            live_runs(client, CALLERS) as runs,
            asyncio.TaskGroup() as group,
        ):
            receivers = [group.create_task(receive(run)) for _, run in runs]
            rate = await rig.rate(step)
            for each in receivers:
                each.cancel()
            return {"rate": rate}


async def deliver_to_waiting_pulls(rig):
    return await deliver(rig, _pull_waiting)


async def _wake(rig, sending_server, holding_server):
    async with (
        sending_server.async_client() as sender,
        holding_server.async_client() as holder,
        live_runs(holder, 1) as [(held, run)],
    ):
        chat = sender.session(held.id)

        async def receive():
            await run.wait_for_steer()
            woken = perf_counter()
            steers = await run.pull()
            in_hand = perf_counter()
            await run.ack(steers, index=0, saved=True)
            return woken, in_hand

        async def step():
            receiving = asyncio.create_task(receive())
            await asyncio.sleep(0)
            began = perf_counter()
            await chat.steer(TEXT, strict=True)
            return [moment - began for moment in await receiving]

        woken, in_hand = zip(*await rig.samples(step), strict=True)
        return percentiles(woken) | percentiles(in_hand, "in_hand_")


async def wake(rig):
    with rig.server() as server:
        return await _wake(rig, server, server)


async def wake_across_replicas(rig):
    with rig.server() as first, rig.server() as second:
        return await _wake(rig, first, second)


async def empty_boundary(rig):
    with rig.server() as server:
        async with server.async_client() as client, live_runs(client, 1) as [(_, run)]:
            return percentiles(await rig.samples(lambda: timed(run.pull()), pause=0))


def enqueue_request(n):
    return queue_pb2.EnqueueRequest(
        session_id=f"s-{n % SESSIONS}", request_id=uuid4().hex, payload={"content": TEXT}
    )


async def stub_rate(rig, address, token, call, callers=CALLERS):
    headers = (("authorization", f"Bearer {token}"),)
    async with grpc.aio.insecure_channel(address) as channel:
        stub = queue_pb2_grpc.QueueServiceStub(channel)
        return await rig.rate(lambda _, n: call(stub, n, headers), callers)


def call_enqueue(stub, n, headers):
    return stub.Enqueue(enqueue_request(n), metadata=headers)


async def unary(rig):
    with rig.server() as server:
        return {"rate": await stub_rate(rig, server.address, server.token, call_enqueue)}


async def batch(rig):
    async def call(stub, n, headers):
        requests = [enqueue_request(n * 100 + item) for item in range(100)]
        request = queue_pb2.BatchEnqueueRequest(requests=requests)
        response = await stub.BatchEnqueue(request, metadata=headers)
        assert response.results[-1].HasField("response")

    with rig.server() as server:
        return {"rate": 100 * await stub_rate(rig, server.address, server.token, call, callers=4)}


@asynccontextmanager
async def serving(client, handler):
    worker = asyncio.create_task(client.serve(handler, concurrency=CALLERS, grace=5))
    try:
        yield
    finally:
        worker.cancel()
        with suppress(asyncio.CancelledError):
            await worker


async def turns(rig):
    handled = {}

    async def handler(run):
        handled.pop(run.session_id).set_result(None)

    async def step(caller, _):
        chat = chats[caller]
        arrived = handled[chat.id] = asyncio.get_running_loop().create_future()
        await chat.enqueue(TEXT)
        await arrived

    with rig.server() as server:
        async with server.async_client() as client, serving(client, handler):
            chats = sessions_of(client, CALLERS)
            return {"rate": await rig.rate(step)}


async def turns_from_backlog(rig):
    each = rig.scaled(100)
    remaining, finished = CALLERS * each, asyncio.Event()

    async def handler(_):
        nonlocal remaining
        remaining -= 1
        if not remaining:
            finished.set()

    with rig.server() as server:
        async with server.async_client() as client:
            for chat in sessions_of(client, CALLERS):
                await chat.enqueue_many([TEXT] * each)
            async with serving(client, handler):
                return {"rate": CALLERS * each / await timed(finished.wait())}
