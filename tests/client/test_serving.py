"""Workers: turns from a pool, and shutting down."""

import asyncio

import pytest

import steerq
from tests.client.support import Serving, contents, until


@pytest.fixture
async def pool(observer):
    await observer.configure(pool=observer.id)
    return observer.id


def idle(status):
    return not (status.run or status.messages)


async def test_a_worker_runs_every_turn_within_its_concurrency(client, asq, pool):
    chats = [asq.session(f"{pool}-{number}") for number in range(6)]
    for chat in chats:
        await chat.configure(pool=pool)
        await chat.enqueue(chat.id)
    pair = asyncio.Barrier(2)
    running, peaks, turns = set(), [], []

    async def agent(run):
        running.add(run.id)
        peaks.append(len(running))
        turns.extend(contents(run.messages))
        await pair.wait()
        await run.pull(final=True)
        running.remove(run.id)

    async with Serving(client, agent, pool=pool, concurrency=2):
        for chat in chats:
            await until(chat, idle)
    assert (sorted(turns), max(peaks)) == ([chat.id for chat in chats], 2)


async def test_one_commit_ends_a_turn_and_begins_the_next(asq, observer, pool, steerq_server):
    async def agent(_):
        pass

    await observer.enqueue_many([{"content": "go", "model": str(n)} for n in range(10)])
    async with Serving(asq, agent, pool=pool, concurrency=1):
        await until(observer, idle)
    commits = "SELECT DISTINCT commit_id FROM steerq.events WHERE session_id = $1"
    # Each turn has its acknowledgement and its finish. A poll may get in the way of a few.
    assert len(steerq_server.database.sql(commits, pool)) < 3 * 10


async def test_a_worker_logs_a_failure_and_carries_on(client, observer, pool, caplog):
    attempts = []

    async def agent(run):
        attempts.append(run.messages[0].attempt)
        if len(attempts) < 3:
            raise ValueError("flaky")

    await observer.enqueue("turn")
    async with Serving(client, agent, pool=pool, concurrency=1, on_error="retry"):
        await until(observer, idle)
    assert attempts == [1, 2, 3]
    assert caplog.text.count("ValueError: flaky") == 2


async def test_an_approval_brings_a_paused_run_back_with_its_payload(client, observer, pool):
    seen = []

    async def agent(run):
        seen.append((run.resumed, run.resume_payload, contents(run.messages)))
        if not run.resumed:
            await run.pause("approve?")

    await observer.enqueue("turn")
    async with Serving(client, agent, pool=pool):
        status = await until(observer, lambda status: status.run and status.run.state == "paused")
        await observer.approve(status.run.id, {"approved": True})
        await until(observer, idle)
    assert seen == [(False, None, ["turn"]), (True, {"approved": True}, [])]


async def test_a_cancelled_worker_takes_no_more_turns_but_lets_its_runs_finish(asq, observer, pool):
    async def agent(run):
        await run.ack(await run.pull(wait=30))

    await observer.enqueue("first")
    serving = asyncio.ensure_future(asq.serve(agent, pool=pool))
    await until(observer, lambda status: status.injected)
    serving.cancel()
    await observer.enqueue("second")
    await observer.steer("finish up")
    with pytest.raises(asyncio.CancelledError):
        await serving
    assert [(each.state, each.attempt) for each in await observer.messages()] == [
        ("delivered", 1),
        ("queued", 0),
        ("delivered", 1),
    ]


@pytest.mark.parametrize("on_stop", ["cancel", "signal"])
async def test_what_outlasts_the_grace_is_abandoned(client, observer, pool, on_stop):
    async def agent(run):
        await run.wait_for_steer()

    await observer.enqueue("turn")
    async with Serving(client, agent, pool=pool, grace=0.01, on_stop=on_stop):
        await until(observer, lambda status: status.injected)
    status = await observer.status()
    assert (status.run, [(each.held, each.attempt) for each in status.queue]) == (None, [(0, 1)])


async def test_closing_the_client_ends_its_worker_and_abandons_its_runs(client, observer, pool):
    async def agent(run):
        await run.wait_for_steer()

    await observer.enqueue("turn")
    serving = asyncio.ensure_future(client.serve(agent, pool=pool))
    await until(observer, lambda status: status.injected)
    await client.close()
    await serving
    assert [(each.state, each.attempt) for each in await observer.messages()] == [("queued", 1)]


async def test_one_client_serves_a_pool_once(client, observer, pool):
    async def agent(run):
        pass

    async with Serving(client, agent, pool=pool):
        await observer.enqueue("turn")
        await until(observer, idle)
        with pytest.raises(steerq.InvalidArgument, match="already serves"):
            await client.serve(agent, pool=pool)
