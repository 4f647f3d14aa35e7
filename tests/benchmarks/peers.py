"""The same workloads on PgQueuer, DBOS, Redis, and a gRPC server that does nothing."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from time import perf_counter

import asyncpg
import grpc
import redis.asyncio as redis
from dbos import DBOS
from pgqueuer import Queries, QueueManager
from redis.asyncio.retry import Retry
from redis.backoff import ConstantBackoff

from steerq.v1 import steering_pb2, steering_pb2_grpc
from tests.benchmarks.ours import call_enqueue, stub_rate
from tests.benchmarks.rig import CALLERS, SESSIONS, TEXT, percentiles, timed

BYTES = TEXT.encode()
# The best that were found, of pools from 4 to 64 and of batches from 10 to 256.
PGQUEUER_POOL = 8
PGQUEUER_POOL_TO_ADMIT = 4
PGQUEUER_BATCH = 64


async def _keep_state(_connection):
    """asyncpg's pool would otherwise spend a round trip on each release."""


@asynccontextmanager
async def _pgqueuer(rig, size=PGQUEUER_POOL):
    options = {"min_size": size, "max_size": size, "reset": _keep_state}
    async with asyncpg.create_pool(rig.database.url, **options) as pool:
        queries = Queries.from_asyncpg_pool(pool)
        await queries.install()
        yield queries


@asynccontextmanager
async def _pgqueuer_worker(queries, on_job):
    manager = QueueManager(queries)

    @manager.entrypoint("job")
    async def handle(job):
        on_job(job)

    worker = asyncio.create_task(manager.run(batch_size=PGQUEUER_BATCH))
    try:
        yield
    finally:
        manager.shutdown.set()
        await worker


@asynccontextmanager
async def _pgqueuer_round_trip(rig):
    """Gives a function that enqueues a job, and returns how soon its handler began."""
    waiting = {}

    def on_job(job):
        waiting.pop(job.payload[0]).set_result(perf_counter())

    async with _pgqueuer(rig) as queries, _pgqueuer_worker(queries, on_job):

        async def round_trip(caller=0, _=None):
            handled = waiting[caller] = asyncio.get_running_loop().create_future()
            began = perf_counter()
            await queries.enqueue("job", bytes([caller]) + BYTES[1:])
            return await handled - began

        yield round_trip


async def pgqueuer_admit(rig):
    async with _pgqueuer(rig, PGQUEUER_POOL_TO_ADMIT) as queries:
        return {"rate": await rig.rate(lambda *_: queries.enqueue("job", BYTES))}


def _hundred_jobs(queries):
    return queries.enqueue(["job"] * 100, [BYTES] * 100, [0] * 100)


async def pgqueuer_batch(rig):
    async with _pgqueuer(rig) as queries:
        return {"rate": 100 * await rig.rate(lambda *_: _hundred_jobs(queries), callers=4)}


async def pgqueuer_deliver(rig):
    async with _pgqueuer_round_trip(rig) as round_trip:
        return {"rate": await rig.rate(round_trip)}


async def pgqueuer_wake(rig):
    async with _pgqueuer_round_trip(rig) as round_trip:
        return percentiles(await rig.samples(round_trip))


async def pgqueuer_backlog(rig):
    hundreds = rig.scaled(200)
    remaining, finished = hundreds * 100, asyncio.Event()

    def on_job(_):
        nonlocal remaining
        remaining -= 1
        if not remaining:
            finished.set()

    async with _pgqueuer(rig) as queries:
        for _ in range(hundreds):
            await _hundred_jobs(queries)
        async with _pgqueuer_worker(queries, on_job):
            return {"rate": hundreds * 100 / await timed(finished.wait())}


@contextmanager
def _dbos(rig, workflow):
    url = rig.database.url
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    registered = DBOS.workflow(name="bench")(workflow)
    DBOS.launch()
    yield registered  # The trial's process ends without tidying up, workflows and all.


async def dbos_admit(rig):
    async def mailbox():
        pass

    with _dbos(rig, mailbox) as workflow:
        handles = [await DBOS.start_workflow_async(workflow) for _ in range(rig.scaled(SESSIONS))]
        ids = [handle.get_workflow_id() for handle in handles]
        return {"rate": await rig.rate(lambda _, n: DBOS.send_async(ids[n % len(ids)], TEXT))}


@asynccontextmanager
async def _dbos_round_trip(rig, count):
    loop = asyncio.get_running_loop()
    waiting = {}

    async def receiver(caller):
        while await DBOS.recv_async():
            loop.call_soon_threadsafe(waiting.pop(caller).set_result, perf_counter())

    with _dbos(rig, receiver) as workflow:
        handles = [await DBOS.start_workflow_async(workflow, caller) for caller in range(count)]

        async def round_trip(caller=0, _=None):
            received = waiting[caller] = loop.create_future()
            began = perf_counter()
            await DBOS.send_async(handles[caller].get_workflow_id(), TEXT)
            return await received - began

        yield round_trip


async def dbos_deliver(rig):
    async with _dbos_round_trip(rig, CALLERS) as round_trip:
        return {"rate": await rig.rate(round_trip)}


async def dbos_wake(rig):
    async with _dbos_round_trip(rig, 1) as round_trip:
        return percentiles(await rig.samples(round_trip))


async def dbos_empty(rig):
    async def poller():
        return await rig.samples(lambda: timed(DBOS.recv_async(timeout_seconds=0)), pause=0)

    with _dbos(rig, poller) as workflow:
        return percentiles(await workflow())


# Refuses a repeated request id and a full queue, as Enqueue does.
_GUARDED_PUSH = """
if redis.call('LLEN', KEYS[1]) >= 10000 then return -1 end
if not redis.call('SET', KEYS[2], 1, 'NX', 'EX', 604800) then return 0 end
return redis.call('RPUSH', KEYS[1], ARGV[1])
"""


@asynccontextmanager
async def _redis(rig):
    socket = rig.folder / "redis.sock"
    options = ["--port", "0", "--unixsocket", socket, "--dir", rig.folder, "--save", ""]
    durable = ["--appendonly", "yes", "--appendfsync", "always"]
    with subprocess.Popen(
        ["redis-server", *options, *durable], stdout=subprocess.DEVNULL
    ) as server:
        try:
            client = redis.Redis(
                unix_socket_path=str(socket), retry=Retry(ConstantBackoff(0.05), 0)
            )
            async with asyncio.timeout(10):
                while True:
                    with suppress(redis.ConnectionError):
                        await client.ping()
                        break
                    await asyncio.sleep(0.02)
            yield client
        finally:
            server.kill()


async def redis_admit(rig):
    async with _redis(rig) as client:
        push = client.register_script(_GUARDED_PUSH)
        return {"rate": await rig.rate(lambda _, n: push([f"q{n % SESSIONS}", f"r{n}"], [BYTES]))}


async def redis_empty(rig):
    async with _redis(rig) as client:
        return percentiles(await rig.samples(lambda: timed(client.lpop("empty")), pause=0))


@contextmanager
def _bare_server(*arguments):
    command = [sys.executable, Path(__file__).with_name("bare_server.py"), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"127.0.0.1:{server.stdout.readline().strip()}"
        finally:
            server.kill()


async def do_nothing(rig):
    with _bare_server() as address:
        return {"rate": await stub_rate(rig, address, "none", call_enqueue)}


async def bare_boundary(rig):
    async def exchange():
        await stream.write(steering_pb2.ConnectRequest())
        assert await stream.read() == steering_pb2.ConnectResponse()

    with _bare_server(rig.database.url) as address:
        async with grpc.aio.insecure_channel(address) as channel:
            stream = steering_pb2_grpc.SteeringServiceStub(channel).Connect()
            return percentiles(await rig.samples(lambda: timed(exchange()), pause=0))
