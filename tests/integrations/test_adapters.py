"""What every adapter does, judged by what its model was sent and what its history holds."""

import pytest

import steerq
from tests.integrations.script import Gate, ModelDown, assert_valid, call, fail, say

SLOW = ["user: Go", "call: slow", "result: slow"]
BATCH = ["user: Go", "call: fast", "call: slow", "result: fast", "result: slow"]

cancellable = pytest.mark.parametrize(
    "rig", ["pydantic_ai", "openai_agents", "langchain"], indirect=True
)


async def test_steers_during_parallel_tools_follow_the_whole_batch_and_persist(rig):
    thinking = Gate()
    work = await rig.start(call("fast", "slow"), call("fast", gate=thinking), say("Done"))
    await rig.slow.reached()
    steers = [await rig.steer("Use TypeScript"), await rig.steer("Добавь тесты")]
    rig.slow.open()

    await thinking.reached()
    steered = [*BATCH, "user: Use TypeScript", "user: Добавь тесты"]
    assert rig.sent[1] == await rig.stored() == steered
    first, second = [await rig.chat.get(each.id) for each in steers]
    assert (first.state, second.state) == ("delivered", "delivered")
    assert 0 < first.index == second.index - 1
    thinking.open()

    assert await work == 1
    assert rig.sent[2] == [*steered, "call: fast", "result: fast"]
    assert rig.outputs == ["Done"]
    assert rig.streamed[-1:] == (["Done"] if rig.streams else [])


async def test_a_steer_during_the_final_answer_is_answered_in_the_same_run(rig):
    answering = Gate()
    work = await rig.start(say("In Python", answering), say("In TypeScript"))
    await answering.reached()
    steer = await rig.steer("Use TypeScript")
    answering.open()

    assert await work == 1
    assert rig.sent[1] == ["user: Go", "assistant: In Python", "user: Use TypeScript"]
    assert rig.outputs == ["In TypeScript"]
    assert await rig.state(steer) == "delivered"


@pytest.mark.parametrize("preempt", [False, True])
async def test_a_steer_at_the_turn_limit_is_neither_lost_nor_an_error(rig, preempt):
    rig.limit, answering = 2, Gate()
    work = await rig.start(call("fast"), say("Done now", answering), say("Also done"))
    await answering.reached()
    steer = await rig.steer("One more thing", preempt=preempt)
    await rig.state(steer)  # A round trip, in which a cut would begin.
    answering.open()

    await work
    assert rig.sent[2][-1] == "user: One more thing"
    assert rig.sent[2].count("user: One more thing") == 1
    assert preempt or rig.sent[2][-2] == "assistant: Done now"
    assert rig.outputs[-1] == "Also done"
    assert [await rig.state(rig.prompt), await rig.state(steer)] == ["delivered", "delivered"]


async def test_a_steer_that_meets_the_limit_after_tools_is_delivered_only_if_stored(rig):
    rig.limit = 1
    work = await rig.start(call("slow"))
    await rig.slow.reached()
    steer = await rig.steer("Use TypeScript")
    rig.slow.open()

    with pytest.raises(Exception, match=r"(?i)limit|max turns"):
        await work
    assert len(rig.sent) == 1
    is_stored = "user: Use TypeScript" in await rig.stored()
    assert await rig.state(steer) == ("delivered" if is_stored else "queued")


async def test_a_steer_during_a_subagent_waits_for_the_main_agent(rig):
    work = await rig.start(call("delegate"), say("Done"))
    await rig.slow.reached()
    await rig.steer("Use TypeScript", preempt=True)
    rig.slow.open()

    assert await work == 1
    assert rig.subagent_script.sent == [["user: Look"], ["user: Look", *SLOW[1:]]]
    assert rig.sent[1] == ["user: Go", "call: delegate", "result: delegate", "user: Use TypeScript"]


@pytest.mark.parametrize("approved", [True, False])
async def test_a_steer_waits_through_an_approval_and_follows_its_result(rig, approved):
    asking = Gate()
    work = await rig.start(call("fast", "deploy", gate=asking), say("Done"))
    await asking.reached()
    steer = await rig.steer("Yes, go ahead")
    asking.open()
    await work

    run = (await rig.chat.status()).run
    assert (run.state, run.pause_reason, rig.deployed) == ("paused", "approval", 0)
    assert [(each["name"], each["args"]) for each in run.pause_metadata["calls"]] == [
        ("deploy", {})
    ]
    assert await rig.state(steer) == "steering"

    await rig.approve({"approved": approved})
    assert rig.deployed == approved
    assert rig.sent[1][:3] == ["user: Go", "call: fast", "call: deploy"]
    assert rig.sent[1][5:] == ["user: Yes, go ahead"]
    assert rig.outputs == ["Done"]
    assert (await rig.chat.get(steer.id)).run_id == run.id


async def test_a_resume_with_no_verdict_runs_nothing_and_pauses_again(rig):
    await (await rig.start(call("deploy")))
    await rig.approve({"approved": "no"})

    assert (await rig.chat.status()).run.state == "paused"
    assert (rig.deployed, len(rig.sent)) == (0, 1)


async def test_the_turn_after_an_unanswered_approval_has_a_valid_history(rig):
    await (await rig.start(call("deploy"), say("Dropped it")))
    await rig.chat.interrupt("Never mind")

    assert await rig.drain() == 1
    assert (rig.sent[1][0], rig.sent[1][-1]) == ("user: Go", "user: Never mind")
    assert (rig.deployed, rig.outputs) == (0, ["Dropped it"])


async def test_a_redelivery_is_not_injected_twice_where_ids_are_carried(rig, monkeypatch):
    """The first run stores the turn and the steer, and dies before its ack is sent."""
    work = await rig.start(call("slow"), fail(), say("Done"), say("Again"), on_error="retry")
    await rig.slow.reached()
    with monkeypatch.context() as patch:
        patch.setattr(steerq.AsyncRun, "ack", _lost)
        steer = await rig.steer("Use TypeScript")
        rig.slow.open()
        with pytest.raises(ModelDown):
            await work
    assert await rig.stored() == [*SLOW, "user: Use TypeScript"]

    assert await rig.drain() == 2
    again = await rig.chat.get(steer.id)
    assert (again.state, again.attempt) == ("delivered", 2)
    if rig.carries_ids:
        assert rig.sent[2:] == [[*SLOW, "user: Use TypeScript"]]
        assert await rig.stored() == [*SLOW, "user: Use TypeScript", "assistant: Done"]
    else:
        assert rig.sent[-1][-3:] == ["user: Go", "assistant: Done", "user: Use TypeScript"]


async def _lost(*_, **__):
    pass


async def test_a_failed_turn_that_is_retried_later_is_asked_again(rig):
    with pytest.raises(ModelDown):
        await (await rig.start(fail()))
    failed = rig.prompt
    assert await rig.state(failed) == "failed"
    await (await rig.start(say("Hello"), prompt="Something else"))

    await rig.chat.retry(failed)
    await (await rig.start(say("Done"), prompt=None))
    assert rig.sent[2] == ["user: Go", "user: Something else", "assistant: Hello", "user: Go"]


@pytest.mark.parametrize("on_stop", ["cancel", "signal"])
async def test_a_stop_during_tools_leaves_a_valid_history_and_keeps_the_steer(rig, on_stop):
    work = await rig.start(call("fast", "slow"), say("Fresh start"), on_stop=on_stop)
    await rig.slow.reached()
    steer = await rig.steer("Use TypeScript")
    await rig.chat.stop()
    if on_stop == "signal" or isinstance(rig.runtime, steerq.Client):
        await rig.told_of_stop()
        rig.slow.open()

    assert await work == 1
    assert (rig.run.outcome, len(rig.sent)) == ("aborted", 1)
    assert_valid(await rig.stored())
    if rig.keeps_finished_results:
        assert await rig.stored() == BATCH
        assert "fast is done" in await rig.stored_text()
    left = await rig.chat.get(steer.id)
    assert (left.state, left.held) == ("queued", True)

    await rig.chat.cancel(left)
    await (await rig.start(prompt="Start over"))
    assert (rig.sent[1][0], rig.sent[1][-1]) == ("user: Go", "user: Start over")


async def test_a_stop_during_the_first_model_call_ends_it_and_keeps_the_turn(rig):
    thinking = Gate()
    work = await rig.start(call("fast", gate=thinking))
    await thinking.reached()
    await rig.chat.stop()

    assert await work == 1
    thinking.open()
    assert rig.run.outcome == "aborted"
    assert await rig.stored() == ["user: Go"]
    assert await rig.state(rig.prompt) == "delivered"


async def test_a_preempt_cuts_the_model_call(rig):
    rambling = Gate()
    work = await rig.start(call("fast"), say("Python is best", rambling), say("Done"))
    await rambling.reached()
    if rig.keeps_partial_text:
        await rig.first_word.reached()
    steer = await rig.steer("Use TypeScript", preempt=True)

    assert await work == 1
    rambling.open()
    partial = ["assistant: Python"] if rig.keeps_partial_text else []
    expected = ["user: Go", "call: fast", "result: fast", *partial, "user: Use TypeScript"]
    assert rig.sent[2] == expected
    assert await rig.stored() == [*expected, "assistant: Done"]
    assert await rig.state(steer) == "delivered"


@pytest.mark.parametrize("stopped", [False, True])
async def test_with_no_store_a_steer_is_delivered_only_with_the_result(rig, stopped):
    rig.durable, answering = False, Gate()
    work = await rig.start(call("slow"), say("Done", answering))
    await rig.slow.reached()
    steer = await rig.steer("Use TypeScript")
    rig.slow.open()
    await answering.reached()
    assert rig.sent[1] == [*SLOW, "user: Use TypeScript"]
    assert await rig.state(steer) == "injected"

    if stopped:
        await rig.chat.stop()
        await work
    answering.open()
    await work
    assert await rig.state(steer) == ("queued" if stopped else "delivered")


async def test_attachments_reach_the_model_or_are_named(rig):
    files = [
        steerq.File(b"\x89PNG", "plan.png"),
        steerq.File("é\r\n".encode(), "notes.txt"),
        steerq.File(b"%PDF", "spec.pdf"),
        steerq.File(b"PK", "code.zip"),
        "https://example.invalid/a.png",
        "s3://private/b.png",
    ]
    work = await rig.start(call("slow"), say("Done"), say("Seen"))
    await rig.slow.reached()
    sent = await rig.chat.steer("See these", attachments=files)
    rig.slow.open()

    # Where a steer cannot carry them, it is the next turn.
    assert await work == (1 if rig.carries_attachments else 2)
    assert sent.degraded == (None if rig.carries_attachments else "STEER_UNSUPPORTED")
    assert rig.sent[-1][-4:] == [
        (
            "user: See these\n\nAttachment: plan.png\n\nAttachment: notes.txt\né\r\n\n\n"
            "Attachment: spec.pdf\n\nAttachment: code.zip (application/zip, not shown)\n\n"
            "Attachment: a.png\n\nAttachment: b.png (s3://private/b.png, not shown)"
        ),
        r"media: image/png b'\x89PNG'",
        "media: application/pdf b'%PDF'",
        "media: image/png https://example.invalid/a.png",
    ]


async def test_a_preempt_cuts_the_first_model_call_and_then_the_next(rig):
    first, second = Gate(), Gate()
    work = await rig.start(call("slow", gate=first), call("slow", gate=second), say("Done"))
    await first.reached()
    await rig.steer("No", preempt=True)
    await second.reached()
    await rig.steer("Still no", preempt=True)

    assert await work == 1
    first.open()
    second.open()
    assert rig.sent[2] == ["user: Go", "user: No", "user: Still no"]
    assert await rig.stored() == [*rig.sent[2], "assistant: Done"]


@cancellable
async def test_a_run_that_was_replaced_writes_no_more_history(rig):
    work = await rig.start(call("slow"))
    await rig.slow.reached()
    before = await rig.stored()
    async with rig.chat.run(replace=True):
        await work
        assert await rig.stored() == before


@cancellable
async def test_a_turn_that_is_stopped_before_it_reaches_the_history_goes_back(rig, monkeypatch):
    downloading = Gate()
    monkeypatch.setattr(steerq.AsyncRun, "download", lambda *_: downloading.hold())
    turn = (await rig.chat.enqueue("See this", attachments=[steerq.File(b"1", "a.png")])).message
    work = await rig.start(prompt=None)
    await downloading.reached()
    await rig.chat.stop()

    await work
    left = await rig.chat.get(turn.id)
    assert (left.state, left.held, rig.sent) == ("queued", True, [])
