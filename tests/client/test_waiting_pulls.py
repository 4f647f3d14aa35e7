"""`pull(wait=)`, which waits at the service."""

import asyncio

import pytest

import steerq
from tests.client.support import contents, until


async def begin_waiting(run, **options):
    """Returns the pull's future once its frame is on its way."""
    pull = asyncio.ensure_future(run.pull(wait=30, **options))
    blocking = getattr(run, "target", None)
    while not (blocking._twin if blocking else run)._puller._is_waiting:  # noqa: ASYNC110
        await asyncio.sleep(0)
    return pull


async def test_a_cancelled_wait_claims_no_later_steer(asq, observer):
    async with observer.run() as run:
        pull = await begin_waiting(run)
        pull.cancel()
        await asyncio.wait([pull])
        # Another run's start is answered only after the frames before it have been read.
        async with asq.session(f"{observer.id}-other").run():
            await observer.cancel((await observer.steer("withdrawn", strict=True)).message)
        assert await run.pull() == []


async def test_a_cancelled_wait_claims_no_queued_prompt(observer):
    async with observer.run() as run:
        pull = asyncio.ensure_future(run.pull(wait=30, include_queued=True))
        await asyncio.sleep(0)
        assert await run.pull() == []
        await observer.enqueue("for later")
        pull.cancel()
        await asyncio.wait([pull])
        assert await run.pull() == []
        assert contents((await observer.status()).queue) == ["for later"]


async def test_a_wait_gets_what_a_cancelled_one_claimed_and_claims_no_more(
    steerq_server, proxy, observer
):
    async with (
        steerq.AsyncClient(proxy.address, token=steerq_server.token) as client,
        client.session(observer.id).run() as run,
    ):
        cancelled = await begin_waiting(run)
        async with proxy.holding_replies():
            await observer.steer("a")
            await until(observer, lambda status: status.claimed)
            cancelled.cancel()
            await asyncio.wait([cancelled])
            pull = await begin_waiting(run, limit=1)
        async with asyncio.timeout(20):
            assert contents(await pull) == ["a"]
        await observer.cancel((await observer.steer("withdrawn", strict=True)).message)


async def test_a_last_wait_whose_steer_arrives_after_its_time_leaves_the_run_open(
    steerq_server, proxy, observer
):
    async with (
        steerq.AsyncClient(proxy.address, token=steerq_server.token) as client,
        client.session(observer.id).run() as run,
    ):
        async with proxy.holding_replies():
            await observer.steer("just in time")
            pull = asyncio.ensure_future(run.pull(wait=1e-9, final=True))
            await until(observer, lambda status: status.claimed)
        assert contents(await pull) == ["just in time"]
        assert (await observer.status()).run.state == "running"


async def test_those_who_wait_beside_a_pull_hear_of_its_steer(observer):
    async with observer.run(preemption=True) as run:
        pull = await begin_waiting(run)
        others = asyncio.gather(run.wait_for_steer(20), run.wait_for_preempt(20))
        await observer.steer("now", preempt=True)
        assert (contents(await pull), await others) == (["now"], [True, True])


async def test_two_waits_get_a_steer_each(chat):
    async with chat.run() as run:
        pulls = [await begin_waiting(run), asyncio.ensure_future(run.pull(wait=30))]
        await chat.steer("a")
        await asyncio.wait(pulls, return_when=asyncio.FIRST_COMPLETED)
        await chat.steer("b")
        assert sorted(map(contents, await asyncio.gather(*pulls))) == [["a"], ["b"]]


async def test_a_wait_goes_on_through_an_ack_and_a_plain_pull(chat):
    async with chat.run() as run:
        await chat.steer("a")
        first = await run.pull()
        pull = await begin_waiting(run)
        await run.ack(first, saved=True)
        assert await run.pull() == []
        await chat.steer("b")
        assert contents(await pull) == ["b"]


async def test_a_wait_goes_on_through_a_pause(chat):
    async with chat.run() as run:
        pull = await begin_waiting(run)
        await run.pause("May I?")
        await run.resume()
        await chat.steer("after", strict=True)
        assert contents(await pull) == ["after"]
    assert run.outcome == "completed"


async def test_a_wait_takes_a_queued_prompt_at_once_if_asked_to(chat):
    async with chat.run() as run:
        await chat.enqueue("queued")
        async with asyncio.timeout(20):
            assert contents(await run.pull(wait=40, include_queued=True)) == ["queued"]


async def test_a_wait_reopens_a_closing_run(chat):
    async with chat.run() as run:
        assert await run.pull(final=True) == []
        pull = await begin_waiting(run)
        await until(chat, lambda status: status.run.state == "running")
        await chat.steer("one more thing", strict=True)
        assert contents(await pull) == ["one more thing"]


async def test_a_stop_ends_a_wait(chat):
    async with chat.run(on_stop="signal") as run:
        pull = await begin_waiting(run)
        await chat.stop()
        assert (await pull, run.stopped) == ([], True)


async def test_a_steer_claimed_for_a_broken_stream_comes_once(far_client, proxy, observer):
    async with far_client.session(observer.id).run() as run:
        pull = await begin_waiting(run)
        proxy.dropping_replies = True
        await observer.steer("once")
        await until(observer, lambda status: status.claimed)
        proxy.cut()
        assert [(each.content, each.attempt) for each in await pull] == [("once", 1)]
        assert await run.pull() == []


async def test_a_paused_run_cannot_wait(chat):
    async with chat.run() as run:
        await run.pause("May I?")
        with pytest.raises(steerq.SteerqError) as refused:
            await run.pull(wait=30)
        assert refused.value.reason == "RUN_PAUSED"
