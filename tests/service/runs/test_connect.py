"""The Connect stream, frame by frame."""

import grpc
import pytest

from steerq.v1 import frames_pb2, session_pb2
from steerq.v1.session_pb2 import RUN_STATE_ENDED, RUN_STATE_PAUSED, RUN_STATE_STOPPING
from tests.service.runs.support import handouts, queue, reason, texts, until

COMPLETED = {"outcome": "RUN_OUTCOME_COMPLETED"}
MIB = 1024 * 1024


def holders_frames(runtime, messages=(), **about):
    return [
        runtime.frame("pull", **about),
        runtime.frame("ack", messages=messages, **about),
        runtime.frame("ack", messages=messages, saved=True, **about),
        runtime.frame("release", messages=messages, **about),
        runtime.frame("reject", messages=messages, **about),
        runtime.frame("pause", **about),
        runtime.frame("finish", **COMPLETED, **about),
    ]


async def test_the_service_speaks_first_with_the_lease(runtime):
    assert runtime.welcome.lease.seconds == 60


async def test_a_users_token_cannot_connect(connect, steerq_server):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await connect(token=steerq_server.create_token("alice", "user"))
    assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED


async def test_frames_apply_in_order_and_are_answered_after_the_runtime_half_closes(chat, runtime):
    message = (await chat.enqueue("turn")).message
    frames = [
        runtime.frame("start", hold_id="hold", take_turn=True),
        runtime.frame("ack", messages=[{"message_id": message.id, "attempt": 1, "index": 7}]),
        runtime.frame("pull", final=True),
        runtime.frame("finish", **COMPLETED),
    ]
    await runtime.write(*frames)
    await runtime.stream.done_writing()
    answers = [await runtime.reply_to(frame) for frame in frames]
    assert [each.reply.revision for each in answers] == [3, 4, 5, 6]
    assert answers[-1].reply.ending.delivered_ids == [message.id]
    assert await runtime.stream.code() == grpc.StatusCode.OK
    assert (await chat.get(message)).index == 7


async def test_a_start_is_refused_with_no_turn_or_beside_a_live_run(runtime):
    assert await runtime.refusal("start", hold_id="hold", take_turn=True) == "NOTHING_TO_RUN"
    await runtime.start()
    assert await runtime.refusal("start", run_id="second", hold_id="hold") == "RUN_ACTIVE"


async def test_every_frame_but_pull_and_offer_is_safe_to_send_again(chat, runtime):
    async def twice(kind, **fields):
        first, second = await runtime.exchange(*(runtime.frame(kind, **fields) for _ in "12"))
        assert first.HasField("reply"), first
        assert (await chat.status()).revision == first.reply.revision
        return second

    await chat.enqueue("turn")
    capabilities = {"steers": True}
    turn = await twice("start", hold_id="hold", take_turn=True, capabilities=capabilities)
    assert texts(turn) == ["turn"]
    assert (await twice("ack", messages=handouts(turn))).reply.skipped_ids
    assert (await twice("ack", messages=handouts(turn), saved=True)).reply.skipped_ids
    await chat.steer("steer")
    assert (await twice("release", messages=handouts(await runtime.call("pull")))).reply.skipped_ids
    pulled = await runtime.call("pull")
    assert (await twice("reject", messages=handouts(pulled), reason="Guardrail")).reply.skipped_ids
    assert (await twice("pause", hold_id="hold")).reply.state == RUN_STATE_PAUSED
    assert (await twice("resume", hold_id="second")).HasField("reply")
    assert (await twice("attach", hold_id="second", generation=1)).HasField("reply")
    assert (await twice("finish", **COMPLETED)).error.metadata == {"outcome": "completed"}
    assert [(each.state, each.failure_reason) for each in await chat.messages()] == [
        ("delivered", None),
        ("failed", "Guardrail"),
    ]


async def test_frames_for_a_run_that_is_over_or_never_began_leave_its_successor_alone(
    chat, runtime
):
    await chat.enqueue("turn")
    await runtime.start(take_turn=True)
    await runtime.finish("abandoned")
    turn = await runtime.start(run_id="successor", take_turn=True)
    status = await chat.status()
    frames = [runtime.frame("start", hold_id="hold", replace=True)]
    for run_id in ("run", "never began"):
        frames += holders_frames(runtime, handouts(turn), run_id=run_id)
        frames += [runtime.frame(kind, run_id, hold_id="hold") for kind in ("attach", "resume")]
    assert set(map(reason, await runtime.exchange(*frames))) == {"RUN_ENDED"}
    assert await chat.status() == status


async def test_attach_recovers_what_is_unconfirmed_and_fences_the_old_stream(
    chat, runtime, connect
):
    await chat.enqueue("turn")
    await runtime.call("ack", messages=handouts(await runtime.start(take_turn=True)))
    await chat.steer("reply lost")
    await runtime.call("pull")
    await chat.steer("waiting", preempt=True)

    new = await connect()
    attached = await new.call("attach", hold_id="hold", generation=2)
    assert texts(attached) == ["turn", "reply lost"]
    assert (attached.reply.steers_waiting, attached.reply.preempt) == (True, True)
    assert (await runtime.push("ended")).ended.outcome == session_pb2.RUN_OUTCOME_UNSPECIFIED

    status = await chat.status()
    delayed = [
        runtime.frame("attach", hold_id="hold", generation=1),
        runtime.frame("start", hold_id="hold"),
        *holders_frames(runtime, handouts(attached)),
    ]
    assert set(map(reason, await runtime.exchange(*delayed))) == {"NOT_RUN_HOLDER"}
    assert await chat.status() == status
    assert texts(await new.call("pull")) == ["waiting"]


async def test_attach_needs_the_hold_id_the_subject_and_the_tenant(runtime, connect, steerq_server):
    await runtime.start()
    assert await (await connect()).refusal("attach", hold_id="guess") == "NOT_RUN_HOLDER"
    other = await connect(token=steerq_server.create_token("other", "runtime"))
    assert await other.refusal("attach", hold_id="hold") == "NOT_RUN_HOLDER"
    foreign = await connect(token=steerq_server.create_token("admin", "runtime", "foreign"))
    assert await foreign.refusal("attach", hold_id="hold") == "RUN_ENDED"
    await runtime.finish()


async def test_one_runtime_of_the_tenant_resumes_a_paused_run(runtime, connect, steerq_server):
    await runtime.start()
    paused = await runtime.call("pause", reason="Deploy?", metadata={"tool": "deploy"})
    run = paused.reply.run
    assert run.deadline.seconds - run.state_since.seconds == 24 * 3600
    assert await runtime.refusal("attach", hold_id="hold") == "NOT_RUN_HOLDER"
    other = await connect(token=steerq_server.create_token("other", "runtime"))
    resumed = (await other.call("resume", hold_id="second")).reply.run
    assert (resumed.capabilities, resumed.pause_metadata["tool"]) == (run.capabilities, "deploy")
    assert await runtime.refusal("resume", hold_id="third") == "RUN_NOT_PAUSED"


async def test_a_late_saved_ack_delivers_only_what_waits_at_that_attempt(chat, runtime):
    await runtime.start()
    await chat.steer("handed out again")
    await chat.steer("still waiting")
    pulled = await runtime.call("pull")
    await runtime.finish("abandoned")
    await runtime.start(run_id="successor", take_turn=True)

    assert await runtime.refusal("ack", messages=handouts(pulled)) == "RUN_ENDED"
    reply = (await runtime.call("ack", messages=handouts(pulled), saved=True)).reply
    assert (reply.state, reply.skipped_ids) == (RUN_STATE_ENDED, [pulled.messages[0].id])
    assert [(each.state, each.run_id) for each in await chat.messages()] == [
        ("claimed", "successor"),
        ("delivered", "run"),
    ]


async def test_each_signal_is_pushed_once_when_it_changes(chat, runtime):
    await runtime.start()
    await chat.steer("first")
    await chat.steer("second")
    await chat.cancel((await chat.steer("third", preempt=True)).message)
    await chat.clear()
    await chat.stop()
    await chat.stop()
    assert (await runtime.call("pull")).reply.state == RUN_STATE_STOPPING
    assert [each.ListFields()[-1][1] for each in runtime.unread] == [
        frames_pb2.SteersWaitingPush(waiting=True),
        frames_pb2.PreemptPush(requested=True),
        frames_pb2.PreemptPush(requested=False),
        frames_pb2.SteersWaitingPush(waiting=False),
        frames_pb2.StopPush(),
    ]


async def test_a_holder_is_told_when_its_run_is_replaced_or_its_session_deleted(
    chat, runtime, connect
):
    await runtime.start()
    other = await connect()
    await other.start(run_id="second", replace=True)
    assert (await runtime.push("ended")).ended.outcome == session_pb2.RUN_OUTCOME_REPLACED
    await chat.delete()
    assert (await other.push("ended")).run_id == "second"
    assert await other.refusal("start", run_id="third", hold_id="hold") == "SESSION_DELETED"


async def test_a_steer_injected_by_a_vanished_holder_is_kept_when_its_run_is_replaced(
    chat, runtime, connect
):
    await runtime.start()
    await chat.steer("unsaved")
    await runtime.call("ack", messages=handouts(await runtime.call("pull")))
    await runtime.stream.done_writing()
    await runtime.stream.code()
    await (await connect()).start(run_id="second", replace=True)
    assert await queue(chat) == ["unsaved (held)"]


async def test_a_malformed_frame_gets_an_error_and_the_stream_goes_on(chat, runtime):
    await runtime.start()
    status = await chat.status()
    no_kind, no_number = runtime.frame("pull"), runtime.frame("pull")
    no_kind.ClearField("kind")
    no_number.number = 0
    invalid = [
        no_kind,
        no_number,
        runtime.frame("pull", run_id=""),
        runtime.frame("pull", session_id=""),
        runtime.frame("pull", session_id="line\nbreak\0"),
        runtime.frame("start", replace=True, run_id="second"),
        runtime.frame("ack", messages=[{"attempt": 1}]),
        runtime.frame("attach"),
        runtime.frame("resume"),
        runtime.frame("offer", slots=1),
        runtime.frame("finish"),
        runtime.frame("finish", outcome="RUN_OUTCOME_LOST"),
        runtime.frame("finish", outcome=99),
        runtime.frame("pause", timeout={"seconds": -1}),
        runtime.frame("pause", timeout={"seconds": 2**63 - 1}),
        runtime.frame("pause", metadata={"score": float("nan")}),
    ]
    too_much = [
        runtime.frame("pull", run_id="x" * 5 * MIB),
        runtime.frame("offer", slots=10_001, hold_id="hold", pool=chat.id),
        runtime.frame("finish", reason="x" * 4097, **COMPLETED),
        runtime.frame("reject", reason="x" * 4097),
        runtime.frame("ack", messages=[{"message_id": "x"}] * 10_001),
        runtime.frame("release", messages=[{"message_id": "😀" * 65}]),
    ]
    assert set(map(reason, await runtime.exchange(*invalid))) == {"INVALID_ARGUMENT"}
    assert set(map(reason, await runtime.exchange(*too_much))) == {"LIMIT_EXCEEDED"}
    assert await chat.status() == status
    await runtime.finish()


async def test_text_with_a_nul_in_a_frame_is_stored(chat, runtime):
    await chat.enqueue("turn")
    turn = await runtime.start(take_turn=True)
    await runtime.call("ack", messages=handouts(turn))
    await runtime.finish("failed", reason="bad\0byte")
    assert (await chat.messages())[0].failure_reason == "bad\0byte"


async def test_the_reply_to_an_ack_of_many_unknown_ids_still_fits(runtime):
    await runtime.start()
    unknown = [{"message_id": f"{number:04}" + "😀" * 63} for number in range(10_000)]
    assert len((await runtime.call("ack", messages=unknown)).reply.skipped_ids) == 10_000


async def test_a_stream_message_holds_500_frames_and_no_more(chat, runtime):
    await runtime.start()
    answers = await runtime.exchange(*(runtime.frame("pull") for _ in range(500)))
    assert all(each.HasField("reply") for each in answers)
    await runtime.write(*(runtime.frame("finish", **COMPLETED) for _ in range(501)))
    assert await runtime.end() == "LIMIT_EXCEEDED"
    assert (await chat.status()).run.state == "running"


async def send_large_turn(chat, count):
    large = [str(number) * (MIB - 100) for number in range(count)]
    await chat.pause()
    await chat.enqueue_many(large)
    await chat.send_now()
    return large


async def test_what_is_over_four_mebibytes_comes_in_parts(chat, runtime):
    large = await send_large_turn(chat, 5)
    await runtime.offer()
    turn = await runtime.push("turn")
    attached = await runtime.call("attach", run_id=turn.run_id, hold_id="hold")
    await runtime.call("release", run_id=turn.run_id, messages=handouts(turn))
    pulled = await runtime.call("pull", run_id=turn.run_id, include_queued=True)
    assert texts(turn) == texts(attached) == texts(pulled) == large
    assert runtime.parts >= 3


async def test_a_runtime_that_never_reads_harms_nobody(asq, chat, runtime, connect):
    await send_large_turn(chat, 3)
    await runtime.start(take_turn=True)
    # Six gibibytes of replies, were they all made at once.
    for _ in range(4):
        await runtime.write(*(runtime.frame("attach", hold_id="hold") for _ in range(500)))
    await runtime.write(runtime.frame("pull", final=True))
    await chat.steer("The session still takes messages")

    async with asq.session(f"{chat.id}-other").run() as run:
        assert await run.pull() == []
    await (await connect()).start(run_id="second", replace=True)
    await until(chat, lambda status: status.run.id == "second")
