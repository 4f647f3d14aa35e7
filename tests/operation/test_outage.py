import asyncio
import json
from datetime import timedelta

import grpc
import httpx
import pytest

from steerq.v1 import steering_pb2, steering_pb2_grpc
from steerq_server.store.embedded import EmbeddedPostgres
from steerq_server.testing import Database
from tests.operation.support import enqueue_once, reason, wait_for_health


@pytest.fixture
def postgres(tmp_path):
    with EmbeddedPostgres(tmp_path / "postgres") as postgres:
        yield postgres


@pytest.fixture
def database(postgres):
    return Database(postgres.address)


def test_calls_fail_while_postgres_is_down_and_work_when_it_returns(
    start_server, postgres, database
):
    server = start_server(database, lease="4s")
    with server.client() as client, grpc.insecure_channel(server.address) as channel:
        chat = client.session("chat")
        chat.enqueue("before")

        postgres.stop()
        failure = enqueue_once(channel, server, "chat", "during").exception(timeout=30)
        assert (failure.code(), reason(failure)) == (grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE")
        wait_for_health(server, "NOT_SERVING")
        assert httpx.get(f"{server.http_url}/healthz").status_code == 503

        postgres.start()
        wait_for_health(server, "SERVING")
        assert chat.enqueue("after").message.content == "before\n\nafter"

    events = [json.loads(line)["event"] for line in server.log.splitlines()]
    assert events.count("the database is unreachable") == 1
    assert events.count("the database is reachable again") == 1


async def test_an_outage_longer_than_the_lease_loses_only_runs_that_stay_away(
    start_server, postgres, database
):
    server = start_server(database, lease="4s")
    async with server.async_client() as client, server.async_client() as observer:
        chat = observer.session("returns")
        async with client.session("returns").run() as run:
            # A run whose stream is gone for good. Its loss shows that the sweep has happened.
            await _start_and_vanish(server, "vanishes")

            postgres.stop()
            await asyncio.to_thread(wait_for_health, server, "NOT_SERVING")
            postgres.start()
            database.advance_clock(timedelta(minutes=10))

            async for event in observer.session("vanishes").watch():
                if not event.status.run:
                    break
            await chat.steer("still here?", strict=True)
            assert [each.content for each in await run.pull(wait=30)] == ["still here?"]
        assert run.outcome == "completed"


async def _start_and_vanish(server, session_id):
    async with grpc.aio.insecure_channel(server.address) as channel:
        headers = [("authorization", f"Bearer {server.token}")]
        call = steering_pb2_grpc.SteeringServiceStub(channel).Connect(metadata=headers)
        start = {"number": 1, "session_id": session_id, "run_id": "r", "start": {"hold_id": "h"}}
        await call.write(steering_pb2.ConnectRequest(frames=[start]))
        async for response in call:
            if any(frame.HasField("reply") for frame in response.frames):
                return
