"""Through PgBouncer in transaction mode, where nothing outlives a transaction."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from steerq_server.store.address import DatabaseAddress
from steerq_server.testing import Database

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")

pytestmark = pytest.mark.skipif(
    not PGBOUNCER and not os.environ.get("CI"), reason="pgbouncer is not installed"
)


@pytest.fixture
def pooled(steerq_postgres):
    """A database's direct URL, and that database through the pooler."""
    direct = steerq_postgres.create_sibling()
    target = dict(direct.address.parameters)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        config = Path(folder, "pgbouncer.ini")
        config.write_text(
            "[databases]\n"
            f"app = host={target['host']} port={target['port']} "
            f"dbname={direct.address.database} user={direct.address.user}\n"
            "[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 8\n"
            "server_round_robin = 1\nlog_connections = 0\nlog_disconnections = 0\n"
        )
        as_user = ["--user", "nobody"] if os.geteuid() == 0 else []
        with subprocess.Popen(
            [PGBOUNCER, *as_user, config], stderr=subprocess.PIPE, text=True
        ) as process:
            next(line for line in process.stderr if "process up" in line)
            yield (
                direct.url,
                Database(
                    DatabaseAddress.parse(f"postgresql://app@127.0.0.1:{port}/app?pgbouncer=true")
                ),
            )
            process.kill()


@pytest.mark.parametrize("listen_directly", [False, True])
async def test_replicas_work_behind_the_pooler(start_server, pooled, listen_directly):
    direct_url, database = pooled
    # The URL does not say that it is a pooler's. With a direct one to listen on, no poll is needed.
    options = {"database_listen_url": direct_url, "poll_interval": "1h"} if listen_directly else {}
    first, second = (start_server(database, **options) for _ in range(2))

    async with first.async_client() as near, second.async_client() as far:
        async with near.session("chat").run() as run:
            await far.session("chat").steer("look", attachments=[b"picture"], strict=True)
            assert await run.wait_for_steer(30)
            [steer] = await run.pull()
            assert await near.session("chat").download(steer.attachments[0]) == b"picture"

        async def send(client, name):
            for number in range(10):
                await client.session("hot").enqueue(f"{name}{number}")

        await asyncio.gather(send(near, "a"), send(far, "b"))
        [entry] = (await near.session("hot").status()).queue
        parts = entry.content.split()
        for name in "ab":
            assert [each for each in parts if each[0] == name] == [f"{name}{n}" for n in range(10)]

    assert '"level": "error"' not in first.log + second.log
    assert not database.sql(
        "SELECT name FROM pg_settings WHERE source = 'session' "
        "AND name IN ('lock_timeout', 'default_transaction_isolation')"
    )
