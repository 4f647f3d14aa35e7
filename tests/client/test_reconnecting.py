"""Runs outlive their connections, and nothing is handed to a handler twice."""

import asyncio
import time

import pytest

import steerq
from tests.client.support import Proxy, Serving, contents, in_thread, until


@pytest.fixture
def far_chat(far_client, session_id):
    return far_client.session(session_id)


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("steerq._runtime.pulling.PATIENCE", 1.0)


async def losing_the_reply(proxy, observer, call, took_effect):
    proxy.dropping_replies = True
    pending = asyncio.ensure_future(call)
    await until(observer, took_effect)
    proxy.cut()
    return await pending


async def test_a_pull_whose_reply_is_lost_is_recovered_once(far_chat, proxy, observer):
    async with far_chat.run() as run:
        await observer.steer("seen")
        await run.pull()
        await observer.steer("lost")
        steers = await losing_the_reply(proxy, observer, run.pull(), lambda now: not now.steers)
        assert [(each.content, each.attempt) for each in steers] == [("lost", 1)]
        assert await run.pull() == []


async def test_a_start_whose_reply_is_lost_yields_the_same_run(far_chat, proxy, observer):
    async with far_chat.run():
        pass
    await observer.enqueue("turn")
    scope = far_chat.run(take_turn=True, on_stop="signal")
    run = await losing_the_reply(proxy, observer, scope.__aenter__(), lambda now: now.run)
    assert [(each.content, each.attempt) for each in run.messages] == [("turn", 1)]
    leaving = scope.__aexit__(None, None, None)
    await losing_the_reply(proxy, observer, leaving, lambda now: not now.run)
    assert (run.stopped, run.outcome) == (False, "completed")


async def test_a_pause_and_a_resume_survive_the_loss_of_their_replies(far_chat, proxy, observer):
    async with far_chat.run() as run:
        await losing_the_reply(proxy, observer, run.pause(), lambda now: now.run.state == "paused")
        await losing_the_reply(proxy, observer, run.resume(), lambda now: now.run.state != "paused")
        await observer.steer("hi", strict=True)
        assert contents(await run.pull()) == ["hi"]
    assert run.outcome == "completed"


async def test_the_agent_works_on_through_an_outage(far_chat, proxy, observer, caplog):
    async with far_chat.run() as run:
        applied = (await observer.steer("applied")).message
        steers = await run.pull()
        proxy.go_down()
        missed = (await observer.steer("missed")).message
        await run.ack(steers)
        assert await run.pull(final=True) == []
        assert "goes on without new steers" in caplog.text
        proxy.come_back()
    assert (run.ending.delivered_ids, run.ending.left_over_ids) == ([applied.id], [missed.id])


async def test_a_stop_sent_during_an_outage_arrives_after_it(far_chat, proxy, observer):
    async with far_chat.run(on_stop="signal") as run:
        proxy.go_down()
        await observer.stop()
        proxy.come_back()
        assert await run.wait_for_stop(20)
    assert run.outcome == "aborted"


async def test_a_worker_rides_out_a_killed_server(connect, start_server):
    server = start_server()
    client = connect(server.address, server.token)
    chat = client.session("chat")
    handed = []

    async def agent(run):
        handed.extend(run.messages)
        while handed[-1].content not in ("last", "next turn"):
            steers = await run.pull(wait=30)
            handed.extend(steers)
            await run.ack(steers)

    await chat.enqueue("turn")
    async with Serving(client, agent, concurrency=1):
        await until(chat, lambda status: status.injected)
        await chat.steer("before")
        await until(chat, lambda status: len(status.injected) == 2)
        server.kill()
        await in_thread(server.start)
        await chat.enqueue("next turn")
        await chat.steer("last", strict=True)
        await until(chat, lambda status: not status.messages)
    assert contents(handed) == ["turn", "before", "last", "next turn"]
    assert {(each.state, each.attempt) for each in await chat.messages()} == {("delivered", 1)}


async def test_a_lease_without_contact_stops_the_handler_and_frees_the_turn(connect, start_server):
    server = start_server(lease="1s")
    observer = connect(server.address, server.token).session("chat")
    await observer.enqueue("turn")
    async with Proxy(server.address) as proxy:
        chat = connect(proxy.address, server.token).session("chat")
        async with chat.run(take_turn=True) as run:
            proxy.go_down()
            await run.wait_for_steer()
            pytest.fail("The handler went on.")
        assert run.stopped
        proxy.come_back()
        status = await until(observer, lambda status: not status.run)
    assert [(each.content, each.held) for each in status.queue] == [("turn", False)]


async def test_a_blocked_event_loop_keeps_its_run(start_server):
    server = start_server(lease="1s")
    async with steerq.AsyncClient(server.address, token=server.token) as client:
        chat = client.session("chat")
        async with chat.run() as run:
            time.sleep(2.5)  # The behaviour under test: a tool that never yields.
            await chat.steer("still there?", strict=True)
            assert contents(await run.pull()) == ["still there?"]
    assert run.outcome == "completed"
