import asyncio
import json

import pytest

import steerq
from tests.client.support import contents


async def take(watch, count):
    return [await anext(watch) for _ in range(count)]


async def test_each_event_keeps_the_status_of_its_own_revision(chat):
    statuses = [await chat.status()]
    async with chat.watch() as watch:
        for number in range(20):
            sent = await chat.enqueue(str(number), model=str(number))
            statuses.append(await chat.status())
            await (chat.cancel(sent.message) if number % 4 else chat.configure(owner=str(number)))
            statuses.append(await chat.status())
        events = await take(watch, len(statuses))
        assert watch.status == statuses[-1]
    assert [event.kind for event in events[:3]] == [
        "snapshot",
        "message_queued",
        "session_configured",
    ]
    assert [event.status for event in events] == statuses
    plain = json.loads(json.dumps([event.to_dict() for event in events[:2]]))
    assert ("status" in plain[0], "status" in plain[1]) == (True, False)


async def test_the_status_follows_a_run_from_start_to_end(chat):
    await chat.enqueue("turn")
    async with chat.watch() as watch:
        async with chat.run(take_turn=True) as run:
            pass
        _, started, acknowledged, ended = await take(watch, 4)
    assert (started.status.run.id, contents(started.status.claimed)) == (run.id, ["turn"])
    assert contents(acknowledged.status.injected) == ["turn"]
    assert (ended.run.outcome, ended.ending) == ("completed", run.ending)
    assert ended.status == await chat.status()


async def test_a_watch_from_a_cursor_has_the_whole_status(chat):
    cursor = (await chat.enqueue("before", model="a")).revision
    await chat.enqueue("missed", model="b")
    async with chat.watch(after=cursor) as watch:
        await chat.enqueue("live", model="c")
        missed, live = await take(watch, 2)
    assert (missed.revision, contents(missed.messages)) == (cursor + 1, ["missed"])
    assert live.status == await chat.status()


async def test_a_cursor_that_is_ahead_gets_a_reset(chat):
    await chat.enqueue("hi")
    async with chat.watch(after=99) as watch:
        event = await anext(watch)
    assert (event.kind, event.reset, event.status) == ("snapshot", True, await chat.status())


async def test_a_watch_resumes_where_it_was_cut(far_client, proxy, observer):
    async with far_client.session(observer.id).watch() as watch:
        await observer.enqueue("seen", model="a")
        events = await take(watch, 2)
        proxy.dropping_replies = True
        await observer.enqueue("dropped", model="b")
        proxy.go_down()
        await observer.enqueue("while down", model="c")
        rest = asyncio.ensure_future(take(watch, 2))
        proxy.come_back()
        events += await rest
    assert [event.revision for event in events] == [0, 1, 2, 3]
    assert events[-1].status == await observer.status()


async def test_a_wait_for_an_event_may_time_out_and_lose_nothing(observer):
    async with observer.watch() as watch:
        await anext(watch)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(watch), 0.01)
        await observer.enqueue("hi")
        assert contents((await anext(watch)).messages) == ["hi"]


async def test_one_of_several_sessions_may_end_and_the_last_ends_the_watch(client, session_id):
    first, second = client.session(f"{session_id}-1"), client.session(f"{session_id}-2")
    await first.enqueue("hi")
    async with client.watch([first.id, second.id]) as watch:
        assert {event.session_id for event in await take(watch, 2)} == {first.id, second.id}
        await first.delete()
        ended = await anext(watch)
        assert (ended.session_id, ended.kind) == (first.id, "ended")
        assert ended.error.reason == "SESSION_DELETED"
        await second.enqueue("still here")
        await anext(watch)
        assert watch.statuses == {second.id: await second.status()}
        await second.delete()
        with pytest.raises(steerq.Conflict):
            await anext(watch)


async def test_closing_a_watch_ends_a_loop_that_waits_on_it(chat):
    async with chat.watch() as watch:
        await anext(watch)
        waiting = asyncio.ensure_future(anext(watch, "ended"))
        await chat.status()
    assert await waiting == "ended"


async def test_a_watch_that_is_dropped_gives_its_stream_back(observer):
    watch = observer.watch()
    await anext(watch)
    call = watch._stream._call
    del watch
    assert call.cancelled()
