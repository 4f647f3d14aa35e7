"""The processes under test: Postgres, three replicas, two workers, and the network between."""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import asyncpg
import psutil

from steerq_server.store.embedded import EmbeddedPostgres
from steerq_server.testing import Database, Server
from tests.faults import worker

# With more replicas than workers, some replica always depends on another to give out its turns.
REPLICAS, WORKERS = 3, 2
LEASE = 2.0
_ROOT = Path(__file__).parents[2]
_START_ATTEMPTS = 30


class Cluster(AsyncExitStack):
    def __init__(self, folder, seed, on_step):
        super().__init__()
        self.replicas = []
        self.workers = [None] * WORKERS
        self._folder = folder
        self._seed = seed
        self._on_step = on_step
        self._worker_numbers = count()
        self._worker_log = folder / "workers.log"
        self._readers = []
        self._strikes = defaultdict(asyncio.Queue)

    async def start(self):
        binaries = os.environ.get("STEERQ_TEST_POSTGRES_BIN")
        self.postgres = self.enter_context(
            EmbeddedPostgres(self._folder / "postgres", binaries=binaries and Path(binaries))
        )
        self.database = Database(self.postgres.address)
        self.push_async_callback(self._finish_reading)
        statements_url, notices_url = await self._start_network()
        options = {
            "database_url": statements_url,
            "database_listen_url": notices_url,
            "lease": f"{LEASE}s",
            "poll_interval": "1s",
            "max_per_session": 0,
            "cache_mib": 1,  # Full early on, so that later growth is a leak.
        }
        self.replicas = [Server(self.database, self._folder, **options) for _ in range(REPLICAS)]
        for replica in self.replicas:
            self.callback(replica.kill)
        await asyncio.gather(*(asyncio.to_thread(each.start) for each in self.replicas))
        self._tell_network(json.dumps([each.address for each in self.replicas]))
        self._worker_token = self.database.create_token("worker", "runtime")
        await asyncio.gather(*map(self.start_worker, range(WORKERS)))

    async def restart_replica(self, replica):
        """It refuses to start while Postgres is down, so try as a supervisor would."""
        for _ in range(_START_ATTEMPTS):
            with suppress(RuntimeError):
                return await asyncio.to_thread(replica.start)
        return await asyncio.to_thread(replica.start)

    async def start_worker(self, index):
        environment = os.environ | {
            "STEERQ_ADDRESS": self.address,
            "STEERQ_TOKEN": self._worker_token,
        }
        seed = f"{self._seed}/{next(self._worker_numbers)}"
        with self._worker_log.open("a") as log:
            process = await self._spawn("worker", seed, env=environment, stderr=log)
        self.workers[index] = process
        if not await process.stdout.readline():
            raise RuntimeError(f"A worker did not start:\n{self._worker_log.read_text()}")
        self._read(process, lambda line: self._on_step(*worker.parse(line)))

    async def stop_workers(self):
        """Returns once all that they recorded has been read."""
        for process in self.workers:
            await end(process)
        await asyncio.gather(*self._readers[1:])

    async def break_network(self, fault, seconds):
        """Returns how often the fault struck."""
        self._tell_network(f"{fault} {seconds}")
        return await self._strikes[fault].get()

    async def wait_for_postgres(self):
        while True:
            with suppress(OSError, asyncpg.PostgresError):
                return await (await self.postgres.address.connect()).close()
            await asyncio.sleep(0.1)

    def memory(self):
        """Each replica's resident MiB; None while it is down."""
        return [_resident_mib(replica) for replica in self.replicas]

    def complaints(self):
        """What no fault should cause: a process that ended by itself, or an error in a log."""
        for index, resident in enumerate(self.memory()):
            if not resident:
                yield f"replica {index} has exited: {self.replicas[index].log[-2000:]}"
        for replica in self.replicas:
            yield from (line for line in replica.log.splitlines() if '"level": "error"' in line)
        if "Traceback" in (log := self._worker_log.read_text()):
            yield f"a worker failed: {log[log.index('Traceback') :][:2000]}"

    async def _start_network(self):
        # A short path, since a socket's holds about 100 bytes.
        folder = self.enter_context(TemporaryDirectory(prefix="steerq-", dir="/tmp"))
        address = self.postgres.address
        direct = dict(address.parameters)
        ports = 1, 2
        self._network = await self._spawn(
            "proxies",
            f"{direct['host']}/.s.PGSQL.{direct['port']}",
            *(f"{folder}/.s.PGSQL.{port}" for port in ports),
            str(self._seed),
        )
        self.address = f"127.0.0.1:{int(await self._network.stdout.readline())}"
        self._read(self._network, self._note_strikes)
        url = f"postgresql://{address.user}@/{address.database}?host={folder}&sslmode=disable"
        return [f"{url}&port={port}" for port in ports]

    def _note_strikes(self, line):
        fault, strikes = line.decode().split()
        self._strikes[fault].put_nowait(int(strikes))

    def _tell_network(self, line):
        self._network.stdin.write(f"{line}\n".encode())

    async def _spawn(self, module, *arguments, **options):
        command = sys.executable, "-m", f"tests.faults.{module}", *arguments
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, cwd=_ROOT, limit=1 << 22, **options
        )
        self.push_async_callback(end, process)
        return process

    def _read(self, process, on_line):
        async def read():
            async for line in process.stdout:
                if line.endswith(b"\n"):  # A kill may cut the last one short.
                    on_line(line)

        self._readers.append(asyncio.create_task(read()))

    async def _finish_reading(self):
        await asyncio.gather(*self._readers)


async def end(process):
    if process.returncode is None:
        process.kill()
    await process.wait()
    process.stdin.close()


def _resident_mib(replica):
    with suppress(AssertionError, psutil.Error):
        return psutil.Process(replica.pid).memory_info().rss / 2**20 or None
    return None
