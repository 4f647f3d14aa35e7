"""What befalls one command or one session must not befall those that share its batch or backlog."""

import asyncio

import pytest

from steerq.v1.queue_pb2 import EnqueueRequest
from steerq_server.engine import lane
from steerq_server.engine.committer import Committer
from steerq_server.engine.facts import Facts
from steerq_server.rules.admission import Enqueue
from steerq_server.rules.callers import Principal, Role
from steerq_server.rules.context import Outcome
from steerq_server.store import schema
from steerq_server.store.database import Conflict, Link
from steerq_server.store.writing import lock_session

APP = Principal("token", "default", "app", Role.SERVICE)
PATIENCE = 30


def enqueue(session_id):
    return Enqueue(APP, EnqueueRequest(session_id=session_id, payload={"content": "text"}))


def submit(committer, session_id):
    answer = asyncio.get_running_loop().create_future()
    committer.submit(enqueue(session_id), answer.set_result)
    return asyncio.ensure_future(asyncio.wait_for(answer, PATIENCE))


def broken(*_):
    raise LookupError


@pytest.fixture
async def address(steerq_postgres):
    return await schema.prepare(steerq_postgres.create_sibling().address)


@pytest.fixture
async def start(address):
    tasks = []

    def start_committer(observer=lambda *_: None, facts=None):
        facts = facts or Facts(None, None)
        committer = Committer(
            address, facts, observer, lambda _: None, max_backlog=100, cache_bytes=1 << 20
        )
        tasks.append(asyncio.create_task(committer.run()))
        return committer

    yield start_committer
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_a_callback_that_raises_neither_strands_nor_repeats_other_commands(start):
    committer = start()
    committer.submit(enqueue("a"), broken)
    other, same = submit(committer, "b"), submit(committer, "a")
    assert [(await other).revision, (await same).revision] == [1, 2]


async def test_an_observer_that_raises_repeats_no_command(start):
    committer = start(broken)
    results = await committer.execute_all([enqueue("a"), enqueue("b")])
    assert [each.revision for each in results] == [1, 1]


async def test_a_session_that_stays_locked_fails_alone(start, address, monkeypatch):
    contested, busy, go_on = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def time_out(*_):
        contested.set()
        await busy.wait()
        raise Conflict("the lock was not granted")

    class SlowFacts(Facts):
        async def read(self, link, batch, sessions):
            if ("default", "busy") in batch:
                busy.set()
                await go_on.wait()
            return await super().read(link, batch, sessions)

    monkeypatch.setattr(lane, "lock_session", time_out)
    committer, rival = start(facts=SlowFacts(None, None)), Link(address)
    async with rival.transaction():
        await lock_session(rival, ("default", "locked"))
        locked = [submit(committer, "locked")]
        await contested.wait()
    await rival.close()
    others = [submit(committer, "busy")]
    await busy.wait()
    locked.append(submit(committer, "locked"))
    others.append(submit(committer, "busy"))

    assert [(await each).reason for each in locked] == ["UNAVAILABLE"] * 2
    go_on.set()
    assert [type(await each) for each in others] == [Outcome] * 2
