"""Ways to lose the database that are too rare to wait for in a run under faults."""

import asyncio
import os
import signal

import psutil
import pytest
from sqlalchemy import func, select
from tenacity import retry, stop_after_delay, wait_fixed

from steerq_server.store.address import DatabaseAddress
from steerq_server.store.database import Database, DatabaseLost
from steerq_server.store.sql import Statement

_PID = Statement(select(func.pg_backend_pid()))
eventually = retry(stop=stop_after_delay(30), wait=wait_fixed(0.05), reraise=True)


@eventually
def _wait_for_exit(pid):
    assert not psutil.pid_exists(pid)


async def _end_backend(source):
    """Returns before the event loop has noticed."""
    ((pid,),) = await source.fetch(_PID)
    os.kill(pid, signal.SIGTERM)
    _wait_for_exit(pid)


@pytest.mark.parametrize("loop_turns", range(4))
async def test_a_backend_that_ends_is_a_loss_however_much_has_been_read(
    steerq_postgres, loop_turns
):
    async with Database(steerq_postgres.address) as database:
        with pytest.raises(DatabaseLost):  # noqa: PT012
            async with database.transaction() as link:
                await _end_backend(link)
                for _ in range(loop_turns):
                    await asyncio.sleep(0)
                await link.fetch(_PID)
        assert await database.fetch(_PID)


async def test_finding_no_suitable_host_is_a_loss(steerq_postgres):
    address = DatabaseAddress.parse(f"{steerq_postgres.url}&target_session_attrs=standby")
    async with Database(address) as database:
        with pytest.raises(DatabaseLost):
            await database.fetch(_PID)


async def test_a_failed_rollback_does_not_hide_why_the_transaction_failed(steerq_postgres):
    async with Database(steerq_postgres.address) as database:
        with pytest.raises(LookupError):  # noqa: PT012
            async with database.transaction() as link:
                await _end_backend(link)
                raise LookupError


def test_a_replica_forgets_what_it_cached_before_a_failover(start_server):
    server = start_server(poll_interval="1h")
    with server.client() as client:
        chat = client.session("chat")
        chat.enqueue("one")
        chat.enqueue("old")
        # As if the new primary had another write under the same revision.
        server.database.sql(
            "UPDATE steerq.pieces SET body = decode(replace(encode(body, 'hex'), $1, $2), 'hex')",
            b"old".hex(),
            b"new".hex(),
        )
        server.database.sql(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid != pg_backend_pid()"
        )
        assert chat.enqueue("two").message.content == "one\n\nnew\n\ntwo"


def test_a_listen_url_that_does_not_work_is_reported(start_server, steerq_postgres):
    server = start_server(database_listen_url=steerq_postgres.address.with_database("typo").url)

    @eventually
    def wait_for_warning():
        assert "cannot connect for LISTEN" in server.log

    wait_for_warning()
    assert "typo" in server.log
