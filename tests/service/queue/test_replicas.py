"""Two server processes on one database."""

import asyncio
from contextlib import suppress
from random import Random
from uuid import uuid4

import grpc
import pytest
from hypothesis import HealthCheck, given, seed
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import steerq
from steerq.v1.queue_pb2 import EnqueueRequest
from steerq.v1.queue_pb2_grpc import QueueServiceStub
from tests.service.queue.support import NO_PROXY, deliver, fail_turn, reason_of, refused

SENDERS = 64


@pytest.fixture(scope="module")
def _replicas(lasting_server):
    with (
        lasting_server(poll_interval="1h") as first,
        lasting_server(first.database, poll_interval="1h", cache_mib=0) as second,
    ):
        yield first, second


@pytest.fixture
def replicas(_replicas):
    """Neither polls, so only notices pass between them. The second caches nothing."""
    yield _replicas
    _replicas[0].database.sql("DELETE FROM steerq.settings")


@pytest.fixture
async def clients(replicas):
    async with replicas[0].async_client() as first, replicas[1].async_client() as second:
        yield first, second


@pytest.fixture
async def stubs(replicas):
    """Unlike the SDK they neither batch nor retry, so every failure shows."""
    async with (
        grpc.aio.insecure_channel(replicas[0].address, NO_PROXY) as first,
        grpc.aio.insecure_channel(replicas[1].address, NO_PROXY) as second,
    ):
        token = [("authorization", f"Bearer {replicas[0].token}")]
        methods = [QueueServiceStub(channel).Enqueue for channel in (first, second)]

        def enqueue(replica, session_id, text, model=""):
            payload = {"content": text, "model": model}
            request = EnqueueRequest(session_id=session_id, request_id=text, payload=payload)
            return methods[replica % 2](request, metadata=token, wait_for_ready=True)

        yield enqueue


@pytest.mark.parametrize("sessions", [1, 16])
async def test_concurrent_senders_lose_nothing_double_nothing_and_keep_their_order(
    clients, stubs, session_id, sessions
):
    await clients[0].settings.update(max_per_session=0)

    async def send(sender):
        for number in range(6):
            text = f"{sender}.{number}"
            await stubs(
                sender // 16 + number, f"{session_id}-{sender % sessions}", text, f"{number // 3}"
            )

    await asyncio.gather(*map(send, range(SENDERS)))
    for index in range(sessions):
        status, other = [await each.session(f"{session_id}-{index}").status() for each in clients]
        assert status == other
        texts = [text for entry in status.queue for text in entry.content.split("\n\n")]
        assert texts == [each for entry in status.queue for each in entry.request_ids]
        by_sender = sorted(texts, key=lambda text: int(text.split(".")[0]))
        assert by_sender == [f"{s}.{n}" for s in range(index, SENDERS, sessions) for n in range(6)]
        assert status.revision == len(texts)


@pytest.mark.parametrize("sessions", [1, 4])
async def test_concurrent_senders_never_exceed_the_capacity(clients, stubs, session_id, sessions):
    ids = [f"{session_id}-{index}" for index in range(sessions)]
    results = await asyncio.gather(
        *(stubs(n // 4, ids[n % sessions], f"{n}", model=f"{n}") for n in range(SENDERS)),
        return_exceptions=True,
    )
    accepted = [each.message.id for each in results if not isinstance(each, Exception)]
    assert {reason_of(each) for each in results if isinstance(each, Exception)} == {"QUEUE_FULL"}
    queues = [(await clients[0].session(each).status()).queue for each in ids]
    assert [len(queue) for queue in queues] == [10] * sessions
    assert sorted(entry.id for queue in queues for entry in queue) == sorted(accepted)


async def test_a_request_that_races_its_own_repeat_takes_effect_once(clients, stubs, session_id):
    for number in range(10):
        first, second = await asyncio.gather(*(stubs(r, session_id, f"{number}") for r in (0, 1)))
        assert first == second
    assert (await clients[0].session(session_id).status()).revision == 10


async def test_admission_racing_other_changes_never_half_merges_or_misplaces(clients, session_id):
    await clients[0].settings.update(max_per_session=0)
    await clients[0].session(session_id).configure(owner="alice", members=["bob"])
    random, sent, pulled, withdrawn = Random(1), [], [], []

    async def send(sq, user, model):
        for number in range(30):
            text = f"{user}/{model}/{number}"
            await sq.session(session_id, user=user).enqueue(text, model=model, request_id=text)
            sent.append(text)

    async def meddle(sq, change):
        chat = sq.session(session_id, user="alice")
        while not sending.done():
            if queue := (await chat.status()).queue:
                with suppress(steerq.Conflict):
                    await change(chat, queue)

    async def cancel(chat, queue):
        withdrawn.append(await chat.cancel(queue[-1]))

    async def pull(*_):
        messages = await run.pull(include_queued=True, limit=1)
        await run.ack(messages, index=0, saved=True)
        pulled.extend(messages)

    operator = clients[0].session(session_id)
    async with operator.run() as run:
        sending = asyncio.gather(
            send(clients[0], "alice", "a"),
            send(clients[1], "alice", "b"),
            send(clients[1], "bob", "a"),
        )
        await asyncio.gather(
            sending,
            meddle(clients[0], pull),
            meddle(clients[1], cancel),
            meddle(clients[0], lambda chat, queue: chat.merge(queue[-1])),
            meddle(clients[1], lambda chat, queue: chat.reorder(random.sample(queue, len(queue)))),
        )

    status = await operator.status()
    fates = [*pulled, *withdrawn, *status.queue]
    assert sorted(text for each in fates for text in each.request_ids) == sorted(sent)
    async with clients[1].session(session_id).watch(after=0) as events:
        async for event in events:
            for message in event.messages:
                parts = message.content.split("\n\n")
                assert (parts, len(parts)) == (message.request_ids, message.parts)
                assert all(part.startswith(message.queued_by) for part in parts)
                if event.kind == "message_folded":
                    assert parts[-1].split("/")[1] == message.model
            if event.revision == status.revision:
                break


def _pick(chat, index):
    messages = chat.messages()
    return messages[index % len(messages)] if messages else "msg_none"


def _steer(chat, index):
    with chat.run() as run:
        chat.steer("Pulled")
        run.ack(run.pull(), index=index)
        chat.steer("Missed", park=bool(index % 2))


OPERATIONS = {
    "enqueue": lambda chat, n: chat.enqueue(f"Text {n}", context_files=[f"{n}"], model=f"{n // 4}"),
    "large": lambda chat, n: chat.enqueue("x" * 20_000, model=f"{n // 4}"),
    "coalesce": lambda chat, n: chat.enqueue(f"State {n}", coalesce_key=f"{n % 2}"),
    "append": lambda chat, n: chat.append(f"More {n}"),
    "edit": lambda chat, n: chat.edit(_pick(chat, n), "Edited", metadata={"n": n}),
    "cancel": lambda chat, n: chat.cancel(_pick(chat, n)),
    "merge": lambda chat, n: chat.merge(_pick(chat, -n)),
    "retry": lambda chat, n: chat.retry(_pick(chat, n)),
    "reorder": lambda chat, n: chat.reorder(chat.status().queue[::-1]),
    "clear": lambda chat, n: chat.clear(),
    "pause": lambda chat, n: chat.pause() if n % 2 else chat.resume(),
    "stop": lambda chat, n: chat.stop(),
    "send_now": lambda chat, n: chat.send_now(_pick(chat, n)),
    "configure": lambda chat, n: chat.configure(members=[f"user{n}"]),
    "deliver": lambda chat, n: deliver(chat),
    "fail": lambda chat, n: fail_turn(chat),
    "steer": _steer,
}
STEP = st.tuples(st.sampled_from([*["enqueue"] * 4, *OPERATIONS]), st.integers(0, 6), st.booleans())


def test_a_snapshot_plus_events_equals_the_session_on_every_replica(replicas):
    with replicas[0].client() as cached, replicas[1].client() as uncached:

        @seed(1)
        @hypothesis_settings(
            max_examples=12, deadline=None, database=None, suppress_health_check=list(HealthCheck)
        )
        @given(st.lists(STEP, min_size=15, max_size=25))
        def check(steps):
            session_id = uuid4().hex
            here, there = cached.session(session_id), uncached.session(session_id)
            with here.watch() as near, there.watch() as far:
                seen = [next(near)]
                assert next(far) == seen[0]
                for name, number, elsewhere in steps:
                    with suppress(
                        steerq.Conflict, steerq.NotFound, steerq.QueueFull, steerq.InvalidArgument
                    ):
                        OPERATIONS[name](there if elsewhere else here, number)
                    status = here.status()
                    assert there.status() == status
                    while seen[-1].revision < status.revision:
                        seen.append(next(near))
                        assert next(far) == seen[-1]
                    assert seen[-1].status == status
            assert [event.revision for event in seen] == list(range(len(seen)))
            with there.watch(after=0) as replay:
                assert [next(replay) for _ in seen[1:]] == seen[1:]

        check()


def test_a_watcher_that_hears_no_notice_is_served_by_the_poll(
    replicas, start_server, steerq_postgres, session_id
):
    deaf = start_server(replicas[0].database, database_listen_url=steerq_postgres.url)
    with (
        replicas[0].client() as writer,
        deaf.client() as reader,
        reader.session(session_id).watch() as events,
    ):
        next(events)
        for text in ("One", "Two"):
            sent = writer.session(session_id).enqueue(text)
            assert next(events).messages == [sent.message]


def test_deleting_a_session_ends_its_watch_on_another_replica(replicas, session_id):
    with (
        replicas[0].client() as first,
        replicas[1].client() as second,
        second.session(session_id).watch() as events,
    ):
        next(events)
        first.session(session_id).delete()
        with refused("SESSION_DELETED"):
            next(events)


def test_a_removed_member_loses_its_watch_on_another_replica(replicas, session_id):
    with replicas[0].client() as first, replicas[1].client() as second:
        operator = first.session(session_id)
        operator.configure(owner="alice", members=["bob"])
        with second.session(session_id, user="bob").watch() as events:
            assert next(events).kind == "snapshot"
            operator.configure(members=[])
            operator.enqueue("Private")
            with refused("PERMISSION_DENIED"):
                next(events)


def test_another_replica_obeys_an_update_at_once(replicas, session_id):
    with replicas[0].client() as obeying, replicas[1].client() as updating:
        chat = obeying.session(session_id)
        chat.enqueue("One")
        for automatic in (False, True, False):
            updating.settings.update(auto_merge_enabled=automatic)
            assert chat.enqueue("More").folded == automatic
        updating.settings.update(max_per_session=3)
        with refused("QUEUE_FULL"):
            chat.enqueue("More")
