"""What a chat app does while its agent works."""

import asyncio
from datetime import timedelta

import pytest

import steerq
from tests.service.runs.support import contents, events, queue, refused, serving, texts, until

PHOTO = ["s3://bucket/photo.png"]


@pytest.fixture
def alice(asq, chat):
    return asq.session(chat.id, user="alice")


async def test_a_steer_is_visible_at_once_applied_at_its_index_and_listed_with_its_run(chat, alice):
    await alice.enqueue("Write a parser")
    async with chat.run(take_turn=True) as run:
        sent = [await alice.steer(text) for text in ("Use Rust", "No macros")]
        assert (await alice.status()).steers == [each.message for each in sent]
        await run.ack(await run.pull(), index=3)
    applied = [event for event in await events(alice) if event.kind == "steer_applied"]
    assert [[each.index for each in event.messages] for event in applied] == [[3, 4]]
    assert [
        (each.content, each.state, each.boundary, each.index)
        for each in await alice.messages(run_id=run.id)
    ] == [
        ("Write a parser", "delivered", 0, None),
        ("Use Rust", "delivered", 1, 3),
        ("No macros", "delivered", 1, 4),
    ]


async def test_queued_messages_run_one_for_each_clean_completion(asq, chat):
    turns = []

    async def agent(run):
        turns.append((contents(run.messages), await queue(chat)))

    for text in "abc":
        await chat.enqueue(text, task_id=text)
    async with serving(asq, agent, chat.id, concurrency=3):
        await until(chat, lambda status: not status.messages)
    assert turns == [(["a"], ["b", "c"]), (["b"], ["c"]), (["c"], [])]


async def test_interrupt_and_send_starts_the_next_run_and_a_late_finish_changes_nothing(
    chat, alice, runtime, steerq_server
):
    await runtime.start()
    await alice.enqueue("later")
    await alice.steer("steer")
    assert (await alice.interrupt("now")).stopped_run_id == "run"
    await runtime.offer()
    await runtime.push("stop")
    steerq_server.database.advance_clock(timedelta(seconds=10))
    assert texts(await runtime.push("turn")) == ["steer", "now"]

    status = await chat.status()
    assert await runtime.refusal("finish", outcome="RUN_OUTCOME_COMPLETED") == "RUN_ENDED"
    assert await chat.status() == status
    assert await queue(chat) == ["later (held)"]


async def test_the_five_degrade_reasons_come_in_order_degrading_and_strict(chat, alice, runtime):
    async def check(reason, **steer):
        revision = (await chat.status()).revision
        with refused(reason):
            await alice.steer("steer", strict=True, **steer)
        sent = await alice.steer("steer", **steer)
        assert (sent.degraded, sent.message.state) == (reason, "queued")
        assert sent.revision == revision + 1
        with refused(reason):
            await alice.promote(sent.message, run_id=steer.get("run_id"))
        await alice.cancel(sent.message)

    await check("NO_ACTIVE_RUN")
    await runtime.start(capabilities={"steers": True})
    await runtime.call("pull", final=True)
    await check("NO_ACTIVE_RUN", run_id="other", attachments=PHOTO)
    await runtime.call("pull")
    for number in range(10):
        await alice.steer(str(number), strict=True)
    # From here, every later reason holds as well.
    await runtime.call("pause")
    await check("RUN_REPLACED", run_id="other", attachments=PHOTO)
    await check("RUN_PAUSED", run_id="run", attachments=PHOTO)
    await runtime.call("resume", hold_id="second")
    await check("STEER_UNSUPPORTED", attachments=PHOTO)
    await check("STEER_QUEUE_FULL")
    await chat.stop()
    await check("NO_ACTIVE_RUN", run_id="other", attachments=PHOTO)


async def test_a_degraded_steer_is_an_ordinary_enqueue(chat, alice, settings):
    async with chat.run(steerable=False):
        await alice.enqueue("first")
        sent = await alice.steer("second")
        assert (sent.degraded, sent.folded) == ("STEER_UNSUPPORTED", True)
        settings(max_per_session=1)
        with refused("QUEUE_FULL"):
            await alice.steer("third")


async def test_length_is_checked_before_access_and_a_replay_before_the_run(asq, chat, alice):
    stranger = asq.session(chat.id, user="mallory")
    with refused("STEER_TOO_LONG"):
        await stranger.steer("😀" * 16_001, strict=True)
    with refused("PERMISSION_DENIED"):
        await stranger.steer("😀", strict=True)
    async with chat.run():
        first = await alice.steer("😀" * 16_000, strict=True, request_id="once")
    assert await alice.steer("😀" * 16_000, strict=True, request_id="once") == first


@pytest.mark.parametrize("can_preempt", [True, False])
async def test_a_preempt_is_a_plain_steer_on_a_run_that_cannot_and_says_so(chat, can_preempt):
    async with chat.run(preemption=can_preempt) as run:
        sent = await chat.steer("Stop writing", preempt=True)
        assert (sent.message.state, sent.message.preempt) == ("steering", can_preempt)
        assert await run.wait_for_steer()
        assert await run.wait_for_preempt(30 if can_preempt else 0) is can_preempt


async def test_enter_steers_unless_idle_or_too_long_or_the_sender_prefers_to_queue(asq, chat):
    user = f"user-of-{chat.id}"
    await chat.configure(members=[user])

    async def enter(text="Hello", sender=user):
        sent = await asq.session(chat.id, user=sender).send(text, strict=True)
        assert not sent.degraded
        return sent.message.state

    assert await enter() == "queued"
    async with chat.run():
        assert await enter() == "steering"
        assert await enter("x" * 16_001) == "queued"
        await asq.preferences(user).update(during_run="queue")
        assert await enter() == "queued"
        await chat.configure(members=["*"])
        assert await enter(sender=f"other-{user}") == "steering"
        assert (await asq.session(chat.id, user=user).steer("Hello")).message.state == "steering"


async def test_promote_and_demote_move_a_message_and_keep_its_id(chat, alice):
    message = (await alice.enqueue("urgent")).message
    await alice.enqueue("other", model="large")
    async with chat.run(preemption=True) as run:
        await alice.steer("earlier steer")
        assert (await alice.promote(message)).state == "steering"
        assert (await alice.promote(message, preempt=True)).preempt
        assert not (await alice.demote(message)).preempt
        assert not (await alice.enqueue("apart")).folded
        assert await queue(chat) == ["other", "urgent", "apart"]
        await alice.promote(message)
        assert [each.id for each in await run.pull()][1:] == [message.id]
        for move in (alice.promote, alice.demote):
            with refused("MESSAGE_NOT_WAITING"):
                await move(message)


async def test_promote_keeps_to_the_steer_length_and_demote_to_the_capacity(chat, settings):
    settings(max_per_session=1)
    long = (await chat.enqueue("x" * 16_001)).message
    async with chat.run():
        with refused("STEER_TOO_LONG"):
            await chat.promote(long)
        steer = (await chat.steer("steer")).message
        with refused("QUEUE_FULL"):
            await chat.demote(steer)


async def test_a_parent_sends_its_folded_message_now_and_another_agent_may_not(chat, steerq_server):
    async with (
        steerq_server.async_client(steerq_server.create_token("agents", "runtime")) as client,
        chat.run(on_stop="signal") as run,
    ):
        parent = client.session(chat.id, agent=steerq.Agent("parent", "its-session"))
        sibling = client.session(chat.id, agent=steerq.Agent("sibling", "its-session"))
        await sibling.enqueue("by the way")
        first, second = await parent.enqueue("Change of plan"), await parent.enqueue("Use SQL")
        assert (second.folded, second.message.id) == (True, first.message.id)
        for attempt in (sibling.send_now(second.message), sibling.interrupt("now"), sibling.stop()):
            with refused("PERMISSION_DENIED"):
                await attempt
        assert (await parent.send_now(second.message)).stopped_run_id == run.id
        assert await run.wait_for_stop(30)
    async with chat.run(take_turn=True) as run:
        assert contents(run.messages) == ["Change of plan\n\nUse SQL"]
    assert await queue(chat) == ["by the way"]


@pytest.mark.parametrize(
    ("then", "turns"),
    [
        ("hold", ["typed", "steer", "queued"]),
        ("continue", ["steer", "queued\n\ntyped"]),
        ("clear", ["typed"]),
    ],
)
async def test_stop_then_type(chat, alice, then, turns):
    ran = []

    async def agent(run):
        ran.extend(contents(run.messages))

    async with chat.run(on_stop="signal") as run:
        await alice.enqueue("queued")
        await alice.steer("steer")
        await alice.stop(run.id, then=then)
        await alice.send("typed")
    await chat.drain(agent)
    assert ran == turns


async def test_a_parked_steer_is_claimed_once_or_retried_or_expires(chat, alice, steerq_server):
    async def park(text):
        async with chat.run():
            return (await alice.steer(text, park=True)).message

    await park("claimed")
    assert await chat.claim_parked() == []
    assert contents(await alice.claim_parked()) == ["claimed"]
    assert await alice.claim_parked() == []
    await alice.retry(await park("retried"))
    await park("forgotten")
    steerq_server.database.advance_clock(timedelta(hours=24))
    await until(chat, lambda status: not status.parked)
    assert [each.state for each in await chat.messages()] == ["returned", "queued", "expired"]


@pytest.mark.parametrize("outcome", ["aborted", "replaced", "approval_expired"])
async def test_the_service_ends_a_run_as_the_table_says(chat, steerq_server, outcome):
    await chat.enqueue("turn")
    async with asyncio.timeout(30), chat.run(take_turn=True, on_stop="signal") as run:
        await chat.enqueue("queued")
        await chat.steer("injected")
        await run.ack(await run.pull())
        await chat.steer("claimed")
        await run.pull()
        async with chat.watch() as watch:
            if outcome == "replaced":
                async with chat.run(replace=True):
                    pass
            else:
                await (chat.stop() if outcome == "aborted" else run.pause(timeout=10))
                steerq_server.database.advance_clock(timedelta(seconds=10))
            # No request is made, so that only the service's own clock can end the run.
            while not (ended := await anext(watch)).ending:
                pass
    assert ended.run.outcome == outcome
    assert contents(each for each in ended.messages if each.state == "delivered") == [
        "turn",
        "injected",
    ]
    assert [(each.content, each.held) for each in ended.status.queue] == [
        ("claimed", True),
        ("queued", True),
    ]
