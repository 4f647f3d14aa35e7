"""A pull with `wait`, which the service holds back."""

import pytest

from steerq.v1.session_pb2 import RUN_STATE_STOPPING
from tests.service.runs.support import events, handouts, reason, texts


async def hold_back(runtime, **fields):
    """Returns the pull once the service has read it, and has not answered."""
    pull = runtime.frame("pull", wait=True, **fields)
    await runtime.write(pull)
    await runtime.call("offer", slots=0)
    assert not runtime.unread
    return pull


@pytest.fixture
async def waiting(chat, runtime):
    await runtime.start()
    return await hold_back(runtime)


async def test_a_steer_is_accepted_and_claimed_in_one_commit(chat, runtime, waiting, steerq_server):
    sent = await chat.steer("now", strict=True)
    answer = await runtime.reply_to(waiting)
    assert (sent.message.state, texts(answer)) == ("steering", ["now"])
    assert not runtime.unread
    kinds = [each.kind for each in await events(chat, after=sent.revision - 1)]
    assert kinds == ["steer_accepted", "steer_claimed"]
    commits = (
        "SELECT DISTINCT commit_id FROM steerq.events WHERE session_id = $1 AND revision >= $2"
    )
    assert len(steerq_server.database.sql(commits, chat.id, sent.revision)) == 1


async def test_it_does_not_wait_if_a_steer_does_and_keeps_to_its_limit(chat, runtime):
    await runtime.start()
    await chat.steer("a")
    await chat.steer("b")
    assert texts(await runtime.call("pull", wait=True, limit=1)) == ["a"]
    assert texts(await runtime.call("pull", wait=True, limit=1)) == ["b"]


async def test_a_steer_from_another_replica_ends_it(
    chat, runtime, waiting, steerq_server, start_server
):
    async with start_server(steerq_server.database).async_client() as client:
        await client.session(chat.id).steer("from afar", strict=True)
    assert texts(await runtime.reply_to(waiting)) == ["from afar"]


async def test_a_queued_message_does_not_end_it_until_it_is_promoted(chat, runtime, waiting):
    message = (await chat.enqueue("later")).message
    await chat.promote(message)
    assert texts(await runtime.reply_to(waiting)) == ["later"]


async def test_a_later_frame_ends_it_first_and_then_nothing_is_claimed(chat, runtime, waiting):
    await runtime.call("ack")
    (answer,) = runtime.unread
    assert (answer.number, texts(answer)) == (waiting.number, [])
    await chat.cancel((await chat.steer("withdrawn", strict=True)).message)


async def test_it_follows_a_release_that_was_sent_just_before_it(chat, runtime):
    await runtime.start()
    await chat.steer("again")
    release = runtime.frame("release", messages=handouts(await runtime.call("pull")))
    _, pulled = await runtime.exchange(release, runtime.frame("pull", wait=True))
    assert texts(pulled) == ["again"]


@pytest.mark.parametrize(
    ("kind", "fields", "refusal"),
    [
        ("finish", {"outcome": "RUN_OUTCOME_COMPLETED"}, "RUN_ENDED"),
        ("pause", {}, "NOT_RUN_HOLDER"),
    ],
)
async def test_it_is_refused_behind_a_frame_that_lets_the_run_go(runtime, kind, fields, refusal):
    await runtime.start()
    _, pulled = await runtime.exchange(
        runtime.frame(kind, **fields), runtime.frame("pull", wait=True)
    )
    assert reason(pulled) == refusal


async def test_a_stop_ends_it(chat, runtime, waiting):
    await chat.stop()
    assert (await runtime.reply_to(waiting)).reply.state == RUN_STATE_STOPPING


async def test_it_claims_nothing_for_a_stream_that_has_lost_the_run(
    chat, runtime, waiting, connect
):
    other = await connect()
    await other.call("attach", hold_id="hold", generation=1)
    await chat.steer("for the new holder")
    assert reason(await runtime.reply_to(waiting)) == "NOT_RUN_HOLDER"
    assert texts(await other.call("pull")) == ["for the new holder"]


async def test_a_half_close_ends_it(runtime, waiting):
    await runtime.stream.done_writing()
    assert (await runtime.reply_to(waiting)).HasField("reply")


async def test_thousands_may_wait_on_one_stream(asq, runtime, session_id):
    sessions = [f"{session_id}-{number}" for number in range(2500)]
    start = {"hold_id": "hold", "capabilities": {"steers": True}}
    for first in range(0, len(sessions), 500):
        some = sessions[first : first + 500]
        await runtime.exchange(*(runtime.frame("start", session_id=each, **start) for each in some))
        pulls = [runtime.frame("pull", session_id=each, wait=True) for each in some]
        await runtime.write(*pulls)
    await runtime.call("offer", slots=0)
    await asq.session(sessions[-1]).steer("last", strict=True)
    assert texts(await runtime.reply_to(pulls[-1])) == ["last"]
