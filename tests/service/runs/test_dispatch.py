"""Turns for the slots that workers offer."""

import pytest

from tests.service.runs.support import handouts, texts, until


@pytest.fixture
def ready(asq, session_id):
    """Makes a session of the test's pool ready, with its name as its message."""

    async def make(name):
        session = asq.session(f"{session_id}-{name}")
        await session.configure(pool=session_id)
        await session.enqueue(name)
        return session

    return make


async def test_the_longest_waiting_session_goes_first_and_a_busy_one_starves_no_other(
    ready, runtime
):
    busy = await ready("c")
    await ready("a")
    await ready("b")
    await busy.enqueue("c again", model="large")
    ran = []
    for _ in range(4):
        await runtime.offer()
        turn = await runtime.push("turn")
        ran += texts(turn)
        await runtime.finish(session_id=turn.session_id, run_id=turn.run_id)
    assert ran == ["c", "a", "b", "c again"]


async def test_each_slot_gives_one_turn_and_none_follows_a_withdrawal(ready, runtime):
    await runtime.offer(1)
    await runtime.offer(1)
    sessions = [await ready(name) for name in "abc"]
    assert [texts(await runtime.push("turn")) for _ in "ab"] == [["a"], ["b"]]
    await runtime.offer(0)
    assert (runtime.unread, (await sessions[2].status()).run) == ([], None)

    await sessions[2].clear()
    await runtime.offer(5)
    await runtime.offer(0)
    assert (await (await ready("d")).status()).run is None


async def test_slots_die_with_their_stream(ready, runtime, connect):
    await runtime.offer(5)
    await runtime.stream.done_writing()
    await runtime.stream.code()
    await ready("a")
    other = await connect()
    await other.offer()
    assert [each.attempt for each in (await other.push("turn")).messages] == [1]


async def test_a_turn_goes_only_to_its_own_pool_and_tenant(chat, runtime, connect, steerq_server):
    foreign = await connect(token=steerq_server.create_token("worker", "runtime", "foreign"))
    await foreign.offer()
    await runtime.offer()
    await chat.configure(pool="")
    await chat.enqueue("turn")
    assert (await chat.status()).run is None
    await chat.configure(pool=chat.id)
    turn = await runtime.push("turn")
    assert (turn.turn.pool, turn.turn.hold_id, turn.turn.resumed) == (chat.id, "hold", False)
    await foreign.offer(0)
    assert foreign.unread == []


async def test_an_approved_run_comes_back_with_its_history_its_answer_and_its_steers(chat, runtime):
    await chat.enqueue("turn")
    await runtime.call("ack", messages=handouts(await runtime.start(take_turn=True)))
    await chat.steer("kept")
    await runtime.call("pause")
    runtime.unread.clear()
    await runtime.offer()
    await chat.approve("run", {"allow": True})
    turn = await runtime.push("turn")
    assert (turn.run_id, turn.turn.resumed, texts(turn)) == ("run", True, ["turn"])
    assert turn.turn.run.resume_payload["allow"] is True
    assert (await runtime.push("steers_waiting")).steers_waiting.waiting
    await until(chat, lambda status: status.run.state == "running")
