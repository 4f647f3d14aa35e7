"""What a handler sees and does, and how its run ends."""

import asyncio
import time

import pytest

import steerq
from tests.client.support import contents, until


async def test_a_turn_is_acknowledged_steered_saved_and_completed(chat):
    await chat.enqueue("turn")

    async def agent(run):
        assert contents(run.messages) == contents((await chat.status()).injected) == ["turn"]
        await chat.steer("a")
        await chat.steer("b")
        await run.ack(await run.pull(), index=4)
        await run.saved()
        delivered = await chat.messages(state="delivered", run_id=run.id)
        assert [(each.content, each.index) for each in delivered] == [
            ("turn", None),
            ("a", 4),
            ("b", 5),
        ]
        assert await run.pull(final=True) == []
        assert (await chat.status()).run.state == "closing"

    assert await chat.drain(agent) == 1
    assert await chat.drain(agent) == 0


async def test_drain_returns_at_once_from_a_busy_session(chat):
    await chat.enqueue("waits")
    async with chat.run():
        assert await chat.drain(pytest.fail) == 0


async def test_capabilities_come_from_options_and_then_from_the_handler(chat):
    declared = []

    async def agent(run):
        declared.append((await chat.status()).run.capabilities)

    await chat.enqueue("one")
    await chat.drain(agent)
    agent.steerq_capabilities = steerq.Capabilities(attachments=False, preemption=True)
    await chat.enqueue("two")
    await chat.drain(agent, steerable=False)
    assert declared == [steerq.Capabilities(), steerq.Capabilities(False, False, True)]


@pytest.mark.parametrize(
    ("on_error", "first_state", "second_held"),
    [("hold", "failed", True), ("continue", "failed", False), ("retry", "queued", False)],
)
async def test_an_exception_ends_the_run_as_on_error_says(chat, on_error, first_state, second_held):
    first, second = await chat.enqueue_many(["first", {"content": "second", "model": "m"}])

    async def agent(run):
        raise KeyError("s3cret")

    with pytest.raises(KeyError):
        await chat.drain(agent, on_error=on_error)
    failed = await chat.get(first.message)
    assert (failed.state, (await chat.get(second.message)).held) == (first_state, second_held)
    assert failed.failure_reason == (None if on_error == "retry" else "KeyError")


async def test_run_failed_gives_the_users_its_text_however_long(chat):
    with pytest.raises(steerq.RunFailed):
        async with chat.run() as run:
            raise steerq.RunFailed("Over quota " + "é" * 5000)
    assert run.outcome == "failed"
    assert run.info.failure_reason.startswith("Over quota éé")


async def test_a_stop_ends_the_block_and_is_no_error(chat, observer):
    async with chat.run() as run:
        stopping = asyncio.ensure_future(observer.stop())
        await run.wait_for_steer()
        pytest.fail("The handler went on.")
    await stopping
    assert (run.stopped, run.outcome) == (True, "aborted")
    assert asyncio.current_task().cancelling() == 0


async def test_a_stop_cancels_an_async_handler_whose_last_acks_still_count(observer):
    async with observer.run() as run:
        steer = (await observer.steer("applied")).message
        steers = await run.pull()
        stopping = asyncio.ensure_future(observer.stop())
        try:
            await asyncio.Event().wait()
        finally:
            await run.ack(steers)
    await stopping
    assert run.ending.delivered_ids == [steer.id]


def test_a_sync_handlers_next_call_is_sent_and_then_raises(sq, session_id):
    chat = sq.session(session_id)
    with chat.run() as run:
        steer = chat.steer("applied").message
        steers = run.pull()
        chat.stop()
        with pytest.raises(steerq.RunStopped):
            run.ack(steers)
        run.pull()
        pytest.fail("The handler went on.")
    assert run.ending.delivered_ids == [steer.id]


async def test_a_replaced_run_is_stopped_and_its_successor_untouched(chat, observer):
    replacement = observer.run(replace=True)
    async with chat.run() as old:
        starting = asyncio.ensure_future(replacement.__aenter__())
        await old.wait_for_steer()
    new = await starting
    assert old.outcome == "replaced"
    assert (await chat.status()).run.id == new.id
    await replacement.__aexit__(None, None, None)


async def test_with_on_stop_signal_the_handler_winds_itself_down(chat):
    async with chat.run(on_stop="signal") as run:
        await chat.steer("left over")
        await chat.stop()
        assert await run.wait_for_stop()
        assert (await run.pull(), await run.wait_for_steer()) == ([], False)
        with pytest.raises(steerq.RunStopped):
            await run.pause()
        wound_down = True
    assert (wound_down, run.outcome, len(run.ending.left_over_ids)) == (True, "aborted", 1)


async def test_drain_goes_on_to_the_interrupt_that_stopped_a_turn(chat, observer):
    turns, interrupts = [], []

    async def agent(run):
        turns.append(contents(run.messages))
        if len(turns) == 1:
            interrupts.append(asyncio.ensure_future(observer.interrupt("wrong repo")))
            await run.wait_for_steer()

    await chat.enqueue("start")
    assert await chat.drain(agent) == 2
    assert turns == [["start"], ["wrong repo"]]
    assert (await interrupts[0]).stopped_run_id


async def test_cancellation_from_outside_propagates_and_abandons_the_run(observer):
    async def agent(run):
        await asyncio.Event().wait()

    await observer.enqueue("turn")
    draining = asyncio.ensure_future(observer.drain(agent))
    await until(observer, lambda status: status.injected)
    draining.cancel()
    with pytest.raises(asyncio.CancelledError):
        await draining
    assert contents((await observer.status()).queue) == ["turn"]


async def test_a_start_that_is_cancelled_leaves_no_run_behind(observer):
    async with observer.run():
        pass
    revision = (await observer.status()).revision
    starting = asyncio.ensure_future(observer.run().__aenter__())
    await asyncio.sleep(0)
    starting.cancel()
    status = await until(observer, lambda status: status.revision == revision + 2)
    assert status.run is None


async def cancel_a_pull(run, chat):
    pull = asyncio.ensure_future(run.pull())
    await asyncio.sleep(0)
    pull.cancel()
    await until(chat, lambda status: not status.steers)


async def test_steers_claimed_by_a_cancelled_pull_come_first_in_the_next(observer):
    async with observer.run() as run:
        await asyncio.gather(observer.steer("a"), observer.steer("b"))
        await cancel_a_pull(run, observer)
        assert await run.wait_for_steer(5)
        await observer.steer("c")
        assert contents(await run.pull(limit=1)) == ["a"]
        assert contents(await run.pull(final=True)) == ["b", "c"]


async def test_a_released_steer_is_not_overtaken_by_those_of_a_cancelled_pull(observer):
    async with observer.run() as run:
        await observer.steer("a")
        first = await run.pull()
        await observer.steer("b")
        await cancel_a_pull(run, observer)
        await run.release(first)
        assert contents(await run.pull()) == ["a", "b"]


async def test_a_released_steer_is_not_overtaken_by_a_pull_that_is_still_on_its_way(observer):
    async with observer.run() as run:
        await observer.steer("a")
        first = await run.pull()
        await observer.steer("b")
        pull = asyncio.ensure_future(run.pull())
        await asyncio.sleep(0)
        pull.cancel()
        await run.release(first)
        assert contents(await run.pull()) == ["a", "b"]


async def test_a_release_takes_nothing_from_a_pull_that_is_awaited(observer):
    async with observer.run() as run:
        await observer.steer("a")
        first = await run.pull()
        await observer.steer("b")
        pulled, _ = await asyncio.gather(run.pull(), run.release(first))
        assert contents(pulled) == ["b"]


async def test_a_waiting_pull_ends_with_its_run(chat):
    async with chat.run(on_stop="signal") as run:
        pull = asyncio.ensure_future(run.pull(wait=40))
        await chat.status()
        began = time.monotonic()
    assert await pull == []
    assert time.monotonic() < began + 30


async def test_concurrent_pulls_return_in_order(observer):
    async with observer.run() as run:
        await asyncio.gather(*map(observer.steer, "abc"))
        pulls = await asyncio.gather(*(run.pull(limit=1) for _ in range(4)))
        assert list(map(contents, pulls)) == [["a"], ["b"], ["c"], []]


async def test_a_pull_keeps_to_its_limits_and_may_take_queued_prompts(chat, settings):
    settings(auto_merge_enabled=False)
    texts = [letter * 1_000_000 for letter in "abcdef"]
    async with chat.run() as run:
        await chat.enqueue_many(texts)
        assert await run.pull() == []
        assert contents(await run.pull(include_queued=True, max_bytes=10)) == texts[:1]
        assert contents(await run.pull(include_queued=True)) == texts[1:]


async def test_waiting_wakes_for_the_right_steer_and_claims_nothing(chat):
    async with chat.run(preemption=True) as run:
        assert not await run.wait_for_steer(0.01)
        steer = asyncio.ensure_future(run.wait_for_steer())
        preempt = asyncio.ensure_future(run.wait_for_preempt())
        await chat.steer("soon")
        assert await steer
        assert not await run.wait_for_preempt(0.01)
        await chat.steer("now", preempt=True)
        assert await preempt
        assert await run.wait_for_preempt(0)
        assert contents((await chat.status()).steers) == ["soon", "now"]
        await run.pull()
        assert not await run.wait_for_steer(0)


async def test_a_waiting_pull_keeps_the_run_open_until_its_time_is_up(chat):
    async with chat.run() as run:
        pull = asyncio.ensure_future(run.pull(wait=30, final=True))
        await chat.status()
        await chat.steer("just in time", strict=True)
        assert contents(await pull) == ["just in time"]
        assert await run.pull(wait=0.01, final=True) == []
        assert (await chat.status()).run.state == "closing"


async def test_a_run_pauses_and_resumes_in_place(chat):
    async with chat.run() as run:
        await chat.steer("kept")
        await run.pull()
        await run.pause("approve?", metadata={"tool": "rm"}, timeout=60)
        paused = (await chat.status()).run
        assert (paused.pause_reason, paused.pause_metadata) == ("approve?", {"tool": "rm"})
        with pytest.raises(steerq.Conflict, match="paused"):
            await run.pull()
        await run.resume()
        assert [(each.content, each.attempt) for each in await run.pull()] == [("kept", 2)]
    assert run.outcome == "completed"


async def test_a_run_left_paused_is_resumed_elsewhere_with_its_unsaved_history(chat, observer):
    await chat.enqueue("turn")
    async with observer.run(take_turn=True) as first:
        await chat.steer("applied")
        await first.ack(await first.pull(), index=3)
        await first.pause()
    async with chat.resume_run(first.id) as second:
        assert (second.resumed, second.messages, await second.pull()) == (True, [], [])
        await second.saved()
        delivered = await chat.messages(state="delivered")
        assert [(each.content, each.index) for each in delivered] == [
            ("turn", None),
            ("applied", 3),
        ]


async def test_resuming_a_run_that_was_stopped_meanwhile_is_a_stop(chat):
    async with chat.run() as run:
        await run.pause()
        await chat.stop()
        await run.resume()
        pytest.fail("The handler went on.")
    assert run.stopped


async def test_a_token_that_may_not_hold_runs_is_told_so(connect, steerq_server, session_id):
    client = connect(steerq_server.address, steerq_server.create_token("alice", "user"))
    with pytest.raises(steerq.PermissionDenied):
        await client.session(session_id).drain(pytest.fail)
    with pytest.raises(steerq.PermissionDenied):
        await client.serve(pytest.fail)


def test_the_sync_client_refuses_an_async_handler_before_taking_a_turn(sq, session_id):
    async def agent(run):
        pass

    sq.session(session_id).enqueue("turn")
    with pytest.raises(TypeError, match="AsyncClient"):
        sq.session(session_id).drain(agent)
    assert sq.session(session_id).status().queue[0].attempt == 0


async def test_a_plain_function_is_named_as_the_wrong_handler_for_the_async_client(observer):
    await observer.enqueue("turn")
    with pytest.raises(TypeError, match="use Client"):
        await observer.drain(lambda run: None)


async def test_a_handler_that_cannot_be_called_takes_no_turn(client, session_id):
    client = getattr(client, "target", client)
    chat = client.session(session_id)
    with pytest.raises(TypeError, match="handler is a NoneType"):
        await chat.drain(None)
    with pytest.raises(TypeError, match="handler is a NoneType"):
        await client.serve(None, pool=session_id)


async def test_an_id_is_refused_in_place_of_a_pulled_message(chat):
    async with chat.run() as run:
        with pytest.raises(steerq.InvalidArgument, match="not a str"):
            await run.ack("msg_1")
