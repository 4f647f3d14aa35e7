"""Runs across two servers on one database, and servers that go away."""

import asyncio
import os
import signal
from collections import Counter

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import steerq
from steerq_server.testing import Server
from tests.service.runs.support import PATIENCE, Balancer, contents, serving, texts, until


@pytest.fixture(scope="module")
def replica(steerq_server, tmp_path_factory):
    """Its poll is too slow to matter, so only notices can bring it the other's news."""
    folder = tmp_path_factory.mktemp("replica")
    with Server(steerq_server.database, folder, poll_interval="1h") as server:
        yield server


@pytest.fixture
def doomed(steerq_server, start_server):
    return start_server(steerq_server.database)


async def test_a_steer_accepted_by_one_replica_is_in_the_next_pull_on_another(
    chat, replica, connect
):
    runtime = await connect(replica)
    await runtime.start()
    for text in map(str, range(30)):
        await chat.steer(text, strict=True)
        assert texts(await runtime.call("pull")) == [text]


async def test_turns_and_signals_reach_a_worker_on_another_replica(chat, replica, connect):
    runtime = await connect(replica)
    await runtime.offer()
    await chat.enqueue("turn")
    turn = await runtime.push("turn")
    await chat.steer("steer", preempt=True)
    await runtime.push("preempt")
    await chat.stop()
    await runtime.push("stop")
    await (await connect()).call("attach", run_id=turn.run_id, hold_id="hold", generation=1)
    await runtime.push("ended")


async def test_workers_on_two_replicas_run_each_turn_once_and_in_order(asq, replica, session_id):
    sessions = [asq.session(f"{session_id}-{number}") for number in range(20)]
    ran, running = {each.id: [] for each in sessions}, Counter()

    async def agent(run):
        running[run.session_id] += 1
        await run.pull()
        ran[run.session_id].append((*contents(run.messages), running[run.session_id]))
        running[run.session_id] -= 1

    async def talk(chat):
        await chat.configure(pool=session_id)
        for text in "abcde":
            await chat.enqueue(text, task_id=text)
        await until(chat, lambda status: not status.messages)

    async with (
        replica.async_client() as other,
        serving(asq, agent, session_id, concurrency=4),
        serving(other, agent, session_id, concurrency=4),
    ):
        await asyncio.gather(*map(talk, sessions))
    assert list(ran.values()) == [[(text, 1) for text in "abcde"]] * 20


async def test_a_watcher_that_reconnects_to_another_replica_sees_each_steer_applied_once(
    chat, steerq_server, replica
):
    async with (
        Balancer(steerq_server, replica) as balancer,
        steerq.AsyncClient(balancer.address, token=replica.token) as client,
        client.session(chat.id).watch() as watch,
    ):
        seen = []
        async with chat.run() as run:
            for index in range(4):
                await chat.steer(str(index))
                await run.ack(await run.pull(), index=index)
                seen += [await anext(watch), await anext(watch)]
                balancer.servers.reverse()
                balancer.cut()
        while not seen[-1].ending:
            seen.append(await anext(watch))
    assert [event.revision for event in seen] == list(range(1, len(seen) + 1))
    applied = [each for event in seen if event.kind == "steer_applied" for each in event.messages]
    assert [(each.content, each.index) for each in applied] == [(str(n), n) for n in range(4)]


@pytest.mark.parametrize("end", ["kill", "stop"])
async def test_a_run_goes_on_through_another_replica_and_is_handed_nothing_twice(
    chat, steerq_server, doomed, end
):
    handed = []

    async def agent(run):
        handed.extend(run.messages)
        while handed[-1].content not in ("last", "next turn"):
            handed.extend(steers := await run.pull(wait=PATIENCE))
            await run.ack(steers)

    await chat.enqueue("turn")
    async with (
        Balancer(doomed, steerq_server) as balancer,
        steerq.AsyncClient(balancer.address, token=doomed.token) as client,
        serving(client, agent, chat.id, concurrency=1),
    ):
        await until(chat, lambda status: status.injected)
        await chat.steer("in flight", strict=True)
        await asyncio.to_thread(getattr(doomed, end))
        await chat.enqueue("next turn")
        await chat.steer("last", strict=True)
        await until(chat, lambda status: not status.messages)
    assert contents(handed) == ["turn", "in flight", "last", "next turn"]
    assert {(each.state, each.attempt) for each in await chat.messages()} == {("delivered", 1)}


async def test_a_server_that_shuts_down_says_so_answers_its_commits_and_closes_its_streams(
    chat, doomed, connect
):
    runtime = await connect(doomed)
    await chat.enqueue("turn")
    blocker = await doomed.database.address.connect()

    async def until_blocked(writes):
        waiting = (
            "SELECT count(*) FROM pg_locks WHERE relation = $1::text::regclass AND NOT granted"
        )
        while await blocker.fetchval(waiting, "steerq.events") < writes:
            pass

    async with (
        asyncio.timeout(PATIENCE),
        grpc.aio.insecure_channel(doomed.address, [("grpc.enable_http_proxy", 0)]) as channel,
        doomed.async_client() as client,
    ):
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert (await health.read()).status == health_pb2.HealthCheckResponse.SERVING
        try:
            await blocker.execute("BEGIN; LOCK steerq.events IN EXCLUSIVE MODE")
            await runtime.offer()
            await until_blocked(1)
            sending = asyncio.create_task(client.session(f"{chat.id}-other").pause())
            await until_blocked(2)
            os.kill(doomed.pid, signal.SIGTERM)
            assert (await health.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
            # A frame that comes too late is left for another replica, and costs no other its reply.
            await runtime.write(runtime.frame("pull", session_id=f"{chat.id}-other"))
            assert await runtime.refusal("finish") == "INVALID_ARGUMENT"
        finally:
            await blocker.close()
        assert (await sending).revision == 1

    assert await runtime.end() == "UNAVAILABLE"
    (turn,) = runtime.unread
    elsewhere = await connect()
    assert texts(await elsewhere.call("attach", run_id=turn.run_id, hold_id="hold")) == ["turn"]
