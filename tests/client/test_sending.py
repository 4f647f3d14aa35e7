"""Batching and order, and each queue operation's way to the service and back."""

import asyncio

import pytest

import steerq
from tests.client.support import contents, until


@pytest.fixture
def roomy(settings):
    settings(max_per_session=0, auto_merge_enabled=False)


async def test_calls_begun_in_order_are_admitted_in_order(observer, roomy):
    def call(number):
        if number % 400 == 7:
            return observer.enqueue(str(number), attachments=[b"slow to send"])
        return (observer.steer if number % 100 == 3 else observer.enqueue)(str(number))

    expected = [str(number) for number in range(1200)]
    sent = await asyncio.gather(*map(call, range(1200)))
    assert [each.message.content for each in sent] == expected
    assert contents(await observer.messages()) == expected


async def test_concurrent_calls_share_one_rpc(asq, session_id, monkeypatch):
    sizes = []
    call = asq._transport.call

    def counted(method, request, timeout):
        sizes.append(len(request.requests))
        return call(method, request, timeout)

    monkeypatch.setattr(asq._transport, "call", counted)
    await asyncio.gather(*(asq.session(f"{session_id}-{n}").enqueue("hi") for n in range(20)))
    assert sizes == [20]


async def test_each_of_many_senders_keeps_its_order_and_gets_its_own_reply(chat, roomy):
    async def sender(name):
        for number in range(10):
            assert (await chat.enqueue(f"{name} {number}")).message.content == f"{name} {number}"

    await asyncio.gather(*map(sender, range(16)))
    admitted = [text.split() for text in contents((await chat.status()).queue)]
    for name in map(str, range(16)):
        assert [int(number) for who, number in admitted if who == name] == list(range(10))


async def test_a_batch_whose_reply_is_lost_takes_effect_once_and_in_order(
    far_client, proxy, observer, roomy
):
    chat = far_client.session(observer.id)
    await chat.status()
    proxy.dropping_replies = True
    first = asyncio.ensure_future(chat.enqueue_many(["a", "b"]))
    await until(observer, lambda status: len(status.queue) == 2)
    second = asyncio.ensure_future(chat.enqueue("c"))
    proxy.cut()
    await asyncio.gather(first, second)
    assert contents(await observer.messages()) == ["a", "b", "c"]


async def test_one_bad_item_fails_alone(client, session_id):
    drafts = ["a", "  ", {"content": "b", "metadata": {1: 2}}, {"content": "c", "model": "m"}]
    pairs = [*((session_id, draft) for draft in drafts), ("bad\nid", "d")]
    results = await client.enqueue_many(pairs)
    assert [isinstance(each, steerq.InvalidArgument) for each in results] == [0, 1, 1, 0, 1]
    assert contents(await client.session(session_id).messages()) == ["a", "c"]


async def test_a_failed_upload_or_a_cancelled_call_holds_nothing_up(observer, roomy):
    calls = [
        asyncio.ensure_future(observer.enqueue("lost", attachments=["no such file"])),
        asyncio.ensure_future(observer.enqueue("cancelled")),
        asyncio.ensure_future(observer.enqueue("kept")),
    ]
    await asyncio.sleep(0)
    calls[1].cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    assert contents(await observer.messages()) == ["kept"]


async def test_more_than_fits_in_a_request_or_a_reply_is_sent_and_read(chat, roomy):
    texts = [letter * 1_000_000 for letter in "abcdefghi"]
    assert [each.message.content for each in await chat.enqueue_many(texts)] == texts
    assert contents((await chat.status()).queue) == texts
    assert contents(await chat.messages()) == texts
    assert contents(await chat.messages(newest_first=True, limit=2)) == [texts[-1], texts[-2]]


async def test_an_edit_or_a_cancel_carries_the_version_that_was_read(chat):
    stale = (await chat.enqueue("one")).message
    fresh = (await chat.enqueue("two")).message
    for change in (lambda: chat.edit(stale, "lost"), lambda: chat.cancel(stale)):
        with pytest.raises(steerq.Conflict) as caught:
            await change()
        assert caught.value.reason == "MESSAGE_CHANGED"
    edited = await chat.edit(fresh, metadata={"k": 1})
    assert (edited.content, edited.metadata) == ("one\n\ntwo", {"k": 1})
    assert (await chat.cancel(stale.id)).state == "cancelled"


async def test_every_queue_operation_reaches_the_service(chat, roomy):
    a, b, c = (each.message for each in await chat.enqueue_many(["a", "b", "c"]))
    await chat.reorder([c, a.id, b])
    assert (await chat.merge(b, above=a)).content == "a\n\nb"
    assert (await chat.append("d")).folded
    await chat.enqueue("old", coalesce_key="k")
    assert (await chat.enqueue("new", coalesce_key="k")).coalesced
    await chat.pause()
    assert (await chat.status()).paused
    await chat.resume()
    async with chat.run(on_stop="signal") as run:
        assert (await chat.promote(c, run_id=run.id)).state == "steering"
        assert (await chat.demote(c)).state == "queued"
        rejected = (await chat.send("rejected")).message
        await run.reject(await run.pull(), "guardrail")
        assert (await chat.get(rejected)).failure_reason == "guardrail"
        assert (await chat.retry(rejected)).state == "queued"
        await chat.steer("parked", park=True)
        change = await chat.send_now(c)
        assert (change.message_ids, change.stopped_run_id) == ([c.id], run.id)
    assert contents(await chat.claim_parked()) == ["parked"]
    assert len((await chat.clear()).message_ids) == 4
    assert contents(await chat.messages(state=["folded", "returned"])) == ["b", "parked"]


async def test_sessions_are_configured_listed_and_deleted(client, chat):
    await chat.configure(owner="alice", members=["bob"], pool="coders")
    config = await chat.configure(members=[], pool="")
    assert config == steerq.SessionConfig("alice", [], None, None, "")
    await chat.enqueue("hi")
    (summary,) = await client.sessions(prefix=chat.id, user="alice")
    assert (summary.id, summary.queued, summary.config) == (chat.id, 1, config)
    await chat.delete()
    assert await client.sessions(prefix=chat.id) == []


async def test_settings_and_preferences_are_read_and_changed(client, session_id, settings):
    settings(max_per_session=3)
    changed = await client.settings.update(merge_enabled=False)
    assert changed.settings == steerq.StoredSettings(3, False, True)
    assert (await client.settings.get()).effective.source == "setting"
    await client.preferences(session_id).update(during_run="queue")
    assert await client.preferences(session_id).get() == steerq.Preferences("queue")


async def test_an_async_client_refuses_a_second_event_loop(observer):
    await observer.enqueue("first")
    with pytest.raises(steerq.InvalidArgument, match="another event loop"):
        await asyncio.to_thread(asyncio.run, observer.enqueue("second"))
    assert (await observer.enqueue("third")).message.content == "first\n\nthird"
