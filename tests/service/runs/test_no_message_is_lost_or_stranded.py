"""The ways in which agents' queues are known to fail their users, each tried through the SDK."""

import asyncio
from datetime import timedelta

import pytest

import steerq
from steerq_server.testing import Server
from tests.service.runs.support import PATIENCE, contents, queue, refused, serving, until


@pytest.fixture(scope="module")
def deaf_replica(steerq_server, steerq_postgres, tmp_path_factory):
    """It listens in another database, so no notification ever reaches it."""
    folder = tmp_path_factory.mktemp("deaf")
    with Server(steerq_server.database, folder, database_listen_url=steerq_postgres.url) as server:
        yield server


@pytest.fixture
async def race(steerq_server, session_id):
    """Gives the set of many attempts' results. Each has a session, and one of three timings."""
    # In a tenant of their own, so that no other test's worker finds what they leave queued.
    token = steerq_server.create_token("backend", "service", tenant=session_id)
    room = asyncio.Semaphore(50)

    async def run(times, attempt):
        async def one(number):
            async with room:
                return await attempt(client.session(str(number)), number % 3)

        return set(await asyncio.gather(*map(one, range(times))))

    async with steerq_server.async_client(token) as client:
        yield run


async def test_a_steer_at_the_very_end_of_a_turn_is_either_pulled_or_queued(race):
    async def attempt(chat, timing):
        pulled = []
        async with chat.run() as run:
            if timing < 2:
                steering = asyncio.create_task(chat.steer("wait!"))
            if timing == 0:
                pulled += await run.pull()
            while steers := await run.pull(final=True):
                pulled += steers
            if timing == 2:
                steering = asyncio.create_task(chat.steer("wait!"))
            await run.ack(pulled)
        sent = await steering
        return len(pulled), len((await chat.status()).queue), sent.degraded

    outcomes = await race(1000, attempt)
    assert outcomes == {(1, 0, None), (0, 1, "NO_ACTIVE_RUN")}


async def test_steers_pulled_but_never_injected_come_back_held_and_in_order(chat):
    async with chat.run(on_stop="signal") as run:
        await chat.steer("first")
        await chat.steer("second")
        assert len(await run.pull()) == 2
        await chat.stop()
    assert await queue(chat) == ["first (held)", "second (held)"]


async def test_stop_keeps_the_correction_that_was_just_sent(chat):
    async with chat.run(on_stop="signal"):
        sent = await chat.steer("No, the other file")
        await chat.stop()
        assert [each.id for each in (await chat.status()).steers] == [sent.message.id]
    assert await queue(chat) == ["No, the other file (held)"]


async def test_a_cancelled_steer_is_never_acted_on_and_a_pulled_one_never_cancelled(race):
    async def attempt(chat, timing):
        async with chat.run() as run:
            message = (await chat.steer("Delete it all")).message

            async def pull():
                for _ in range(timing):
                    await chat.status()
                return await run.pull()

            cancel, pulled = await asyncio.gather(
                chat.cancel(message), pull(), return_exceptions=True
            )
            told = cancel.state if isinstance(cancel, steerq.Message) else cancel.reason
            return told, len(pulled), (await chat.get(message)).state

    outcomes = await race(90, attempt)
    assert outcomes == {("cancelled", 0, "cancelled"), ("MESSAGE_NOT_WAITING", 1, "claimed")}


async def test_a_worker_gets_the_turn_though_every_notification_is_lost(chat, deaf_replica):
    turns = asyncio.Queue()

    async def agent(run):
        turns.put_nowait(contents(run.messages))

    async with deaf_replica.async_client() as client, serving(client, agent, chat.id):
        for text in ("first", "sent to an idle worker"):
            await chat.enqueue(text)
            assert await asyncio.wait_for(turns.get(), PATIENCE) == [text]
            await until(chat, lambda status: not status.run)


async def test_a_message_sent_just_as_a_run_ends_gets_its_turn(asq, chat):
    sends, done = [], asyncio.Event()

    async def agent(run):
        if len(sends) < 40:
            sends.append(asyncio.create_task(chat.enqueue("again")))
        else:
            done.set()

    await chat.enqueue("begin")
    async with serving(asq, agent, chat.id):
        await asyncio.wait_for(done.wait(), PATIENCE)
    assert [each.state for each in await chat.messages()] == ["delivered"] * 41


async def test_a_hung_run_cannot_swallow_an_interrupt(asq, chat, steerq_server):
    next_turn = asyncio.get_running_loop().create_future()

    async def agent(run):
        if contents(run.messages) == ["hang"]:
            await asyncio.shield(next_turn)
        else:
            next_turn.set_result(contents(run.messages))

    await chat.enqueue("hang")
    async with serving(asq, agent, chat.id, concurrency=2, on_stop="signal"):
        await until(chat, lambda status: status.injected)
        await chat.interrupt("Stop that")
        steerq_server.database.advance_clock(timedelta(seconds=10))
        assert await asyncio.wait_for(next_turn, PATIENCE) == ["Stop that"]


async def test_a_request_repeated_after_delivery_or_a_restart_is_sent_once(chat, deaf_replica):
    async def send():
        async with deaf_replica.async_client() as client:
            return await client.session(chat.id).steer("Pay the invoice", request_id="pay")

    async with chat.run() as run:
        first = await send()
        await run.ack(await run.pull())
    assert await send() == first
    deaf_replica.kill()
    deaf_replica.start()
    assert await send() == first
    assert [each.state for each in await chat.messages()] == ["delivered"]


async def test_a_message_that_always_kills_its_worker_fails_and_the_rest_run(asq, chat):
    handed = []

    async def agent(run):
        handed.extend((each.content, each.attempt) for each in run.messages)
        if contents(run.messages) == ["poison"]:
            raise MemoryError

    await chat.enqueue("poison", model="large")
    await chat.enqueue("next")
    async with serving(asq, agent, chat.id, on_error="retry"):
        await until(chat, lambda status: not status.messages)
    assert handed == [*(("poison", attempt) for attempt in range(1, 6)), ("next", 1)]
    assert [each.state for each in await chat.messages()] == ["failed", "delivered"]


async def test_a_steer_or_a_stop_for_a_replaced_run_leaves_the_new_one_alone(chat):
    async with chat.run(on_stop="signal") as old, chat.run(replace=True) as new:
        assert (await chat.steer("for the old run", run_id=old.id)).degraded == "RUN_REPLACED"
        with refused("RUN_REPLACED"):
            await chat.stop(old.id)
        assert await new.pull() == []
    assert new.outcome == "completed"


async def test_a_message_never_approves_a_tool(chat, runtime):
    async with chat.run() as run:
        await run.pause("Delete the database?")
    await runtime.offer()
    assert (await chat.steer("yes")).degraded == "RUN_PAUSED"
    await chat.enqueue("yes, go ahead")
    assert await chat.drain(pytest.fail) == 0
    await runtime.offer(0)
    status = await chat.status()
    assert (status.run.state, status.run.resume_offered) == ("paused", False)
    assert (status.messages, runtime.unread) == (status.queue, [])


async def test_a_follow_up_does_not_derail_the_task(chat):
    async with chat.run() as run:
        await chat.enqueue("Afterwards, add tests")
        assert await run.pull() == []
    assert await queue(chat) == ["Afterwards, add tests"]


async def test_a_usage_limit_does_not_burn_the_queue(chat):
    async def agent(run):
        raise steerq.RunFailed("Usage limit reached")

    for text in ("first", "second", "third"):
        await chat.enqueue(text, task_id=text)
    with pytest.raises(steerq.RunFailed):
        await chat.drain(agent)
    assert await chat.drain(agent) == 0
    assert await queue(chat) == ["second (held)", "third (held)"]


async def test_a_reload_does_not_lose_the_queue(chat):
    await chat.enqueue("before")
    async with chat.watch() as watch:
        seen = await anext(watch)
    await chat.enqueue("folded in")
    await chat.cancel((await chat.enqueue("withdrawn", model="large")).message)
    async with chat.run():
        await chat.steer("left over")
    status = await chat.status()

    page = {each.id: each for each in seen.messages}
    async with chat.watch(after=seen.revision) as watch:
        for revision in range(seen.revision + 1, status.revision + 1):
            event = await anext(watch)
            assert event.revision == revision
            page |= {each.id: each for each in event.messages}
        assert watch.status == status
    queued = [each for each in page.values() if each.state == "queued"]
    assert sorted(queued, key=lambda each: each.position) == status.queue
    assert contents(status.queue) == ["left over", "before\n\nfolded in"]


async def test_a_photo_that_misses_its_run_arrives_with_the_next_turn(chat):
    async with chat.run():
        await chat.steer("Like this", attachments=[steerq.File(b"\x89PNG", name="photo.png")])
    async with chat.run(take_turn=True) as run:
        (photo,) = run.messages[0].attachments
        assert (photo.name, await chat.download(photo)) == ("photo.png", b"\x89PNG")


async def test_a_sleeping_tool_wakes_for_a_steer(chat):
    async with chat.run() as run:
        sleeping = asyncio.create_task(run.wait_for_steer(3600))
        await chat.status()
        assert not sleeping.done()
        await chat.steer("Never mind")
        assert await asyncio.wait_for(sleeping, PATIENCE)
        assert contents(await run.pull()) == ["Never mind"]


async def test_an_edit_cannot_erase_a_message_that_folded_in(chat):
    seen = (await chat.enqueue("first")).message
    await chat.enqueue("second")
    with refused("MESSAGE_CHANGED"):
        await chat.edit(seen, "first, edited")
    assert await queue(chat) == ["first\n\nsecond"]
