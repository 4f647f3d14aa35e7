"""Workers that die, freeze or leave, on a server whose lease is a second."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from subprocess import PIPE

import pytest

from steerq_server.testing import Server
from tests.service.runs.support import PATIENCE, contents, events, queue, serving, until


@pytest.fixture(scope="module")
def steerq_server(steerq_postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("short-lease")
    with Server(steerq_postgres.create_sibling(), folder, lease="1s") as server:
        yield server


@pytest.fixture
async def start_worker(steerq_server, session_id):
    workers = []

    async def start(behaviour):
        where = {"STEERQ_ADDRESS": steerq_server.address, "STEERQ_TOKEN": steerq_server.token}
        command = sys.executable, Path(__file__).with_name("worker.py"), behaviour, session_id
        workers.append(
            await asyncio.create_subprocess_exec(
                *command, env=os.environ | where, stdin=PIPE, stdout=PIPE
            )
        )
        return workers[-1]

    yield start
    for worker in workers:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.communicate(b"")
        worker.stdin.close()


async def report_of(worker):
    return json.loads(await asyncio.wait_for(worker.stdout.readline(), PATIENCE))


@pytest.fixture
async def stalled(chat, start_worker):
    """A worker that is between a pull and its ack, and what it was handed."""
    await chat.enqueue("turn")
    worker = await start_worker("stall")
    await report_of(worker)
    await chat.enqueue("queued")
    await chat.steer("first", strict=True)
    await chat.steer("second", strict=True)
    return worker, await report_of(worker)


async def test_what_a_killed_worker_had_goes_to_another_in_order_at_a_higher_attempt(
    asq, chat, stalled
):
    worker, had = stalled
    handed = []

    async def agent(run):
        handed.extend(run.messages)

    worker.kill()
    async with serving(asq, agent, chat.id):
        await until(chat, lambda status: not status.messages)
    assert contents(handed) == ["turn", "first", "second", "queued"]
    assert [[each.id, each.attempt - 1] for each in handed[:3]] == had

    lost = next(event for event in await events(chat) if event.ending)
    ids = [message_id for message_id, _ in had]
    assert lost.run.outcome == "lost"
    assert (lost.ending.sent_back_ids, lost.ending.left_over_ids) == (ids[:1], ids[1:])


async def test_a_frozen_worker_loses_its_run_and_when_thawed_is_told_and_changes_nothing(
    chat, stalled
):
    worker, _ = stalled
    worker.send_signal(signal.SIGSTOP)
    await until(chat, lambda status: not status.run)
    async with chat.run(take_turn=True) as run:
        assert contents(await run.pull(include_queued=True)) == ["first", "second", "queued"]
        status = await chat.status()
        worker.send_signal(signal.SIGCONT)
        worker.stdin.write(b"\n")
        assert await report_of(worker) == "stopped"
        assert await worker.wait() == 0
        assert (await chat.status()).messages == status.messages
        assert await run.pull() == []
    assert run.outcome == "completed"


async def test_an_approval_paused_in_one_process_is_resumed_in_another(
    asq, chat, start_worker, connect
):
    await chat.enqueue("Ship it")
    worker = await start_worker("ask")
    run_id = await report_of(worker)
    assert await worker.wait() == 0

    # A run whose stream closed later is lost, so the worker's lease is over too.
    witness, runtime = asq.session(f"{chat.id}-witness"), await connect()
    await runtime.start(session_id=witness.id)
    runtime.stream.cancel()
    await until(witness, lambda status: not status.run)
    paused = (await chat.status()).run
    assert (paused.state, paused.pause_reason) == ("paused", "Deploy?")

    resumed = []

    async def agent(run):
        resumed.append((run.id, run.resumed, run.resume_payload, run.messages))

    await chat.approve(run_id, {"allow": True})
    async with serving(asq, agent, chat.id):
        await until(chat, lambda status: not status.run)
    assert resumed == [(run_id, True, {"allow": True}, [])]


async def test_a_revoked_runtime_loses_its_run_even_if_it_never_reads_its_stream(
    chat, steerq_server, connect
):
    await chat.enqueue("x" * 1_000_000)
    runtime = await connect(token=steerq_server.create_token(chat.id, "runtime"))
    await runtime.start(take_turn=True)
    await runtime.write(*(runtime.frame("attach", hold_id="hold") for _ in range(200)))
    steerq_server.database.sql(
        "UPDATE steerq.tokens SET revoked_at = 1 WHERE subject = $1", chat.id
    )
    await until(chat, lambda status: not status.run)
    assert len(await queue(chat)) == 1


async def test_after_an_outage_a_runtime_has_a_whole_lease_to_come_back(start_server, connect):
    server = start_server(lease="1h")
    runtime = await connect(server)
    await runtime.start()
    server.kill()
    server.database.advance_clock(timedelta(hours=2))
    server.start()
    # A stream that closes has the server renew its lease, and look for runs to end.
    passing = await connect(server)
    await passing.offer()
    await passing.stream.done_writing()
    while len(server.database.sql("SELECT prefix FROM steerq.leases")) < 3:
        pass
    await (await connect(server)).call("attach", hold_id="hold", generation=1)
