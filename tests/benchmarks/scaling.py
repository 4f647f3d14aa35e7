"""How steerq's costs change with idle runs, deep queues, long histories and a second replica."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from time import perf_counter

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.benchmarks.ours import admit, sessions_of
from tests.benchmarks.rig import CALLERS, SESSIONS, TEXT, timed


async def idle(rig):
    """Postgres's load is measured at a tenth of the runs too, to show whether it grows."""
    runs, watchers = rig.scaled(10_000), rig.scaled(1000)
    started, never = asyncio.Semaphore(0), asyncio.Event()

    async def hold(chat):
        async with chat.run():
            started.release()
            await never.wait()

    async def watch(chat):
        async for _ in chat.watch():
            started.release()

    async def start(each, chats):
        for first in range(0, len(chats), 200):
            some = chats[first : first + 200]
            tasks.extend(asyncio.create_task(each(chat)) for chat in some)
            for _ in some:
                await started.acquire()

    async def load():
        [[backend]] = rig.database.sql(
            "SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'"
        )
        postgres = psutil.Process(backend).parent().children()
        # What the start left behind is not idle load.
        rig.database.sql("VACUUM ANALYZE")
        rig.database.sql("CHECKPOINT")
        before, began = (_cpu([process]), _cpu(postgres)), perf_counter()
        await asyncio.sleep(rig.seconds * 2)
        after, elapsed = (_cpu([process]), _cpu(postgres)), perf_counter() - began
        return [
            100 * sum(b[pid] - a[pid] for pid in a.keys() & b.keys()) / elapsed
            for a, b in zip(before, after, strict=True)
        ]

    tasks = []
    with rig.server() as server:
        process = psutil.Process(server.pid)
        async with server.async_client() as client:
            chats = sessions_of(client, runs)
            await start(hold, chats[: runs // 10])
            _, postgres_at_a_tenth = await load()
            await start(hold, chats[runs // 10 :])
            await start(watch, chats[:watchers])
            cpu, postgres = await load()
            megabytes = process.memory_info().rss / 1e6
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
    return {
        "megabytes": megabytes,
        "cpu": cpu,
        "postgres": postgres,
        "postgres_at_a_tenth": postgres_at_a_tenth,
    }


def _cpu(processes):
    """Seconds on a core, from the scheduler, whose count is finer than psutil's."""
    seconds = {}
    for process in processes:
        try:
            for thread in process.threads():
                with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:  # noqa: PTH123
                    seconds[thread.id] = int(file.read().split()[0]) / 1e9
        except (psutil.Error, OSError):
            continue  # It has ended.
    return seconds


async def depth(rig):
    """The cost of 100 more messages in each of 32 sessions: empty ones, and ones 1,000 deep."""

    async def add_hundred(chats):
        async def caller(chat):
            for _ in range(rig.scaled(50)):
                await chat.enqueue(TEXT)

        return await timed(asyncio.gather(*map(caller, chats * 2)))

    with rig.server() as server:
        async with server.async_client() as client:
            deep = sessions_of(client, CALLERS // 2, "deep")
            for chat in deep:
                await chat.enqueue_many([TEXT] * rig.scaled(1000))
            empty_seconds = deep_seconds = 0
            for turn in range(3):
                empty_seconds += await add_hundred(sessions_of(client, len(deep), f"empty{turn}"))
                deep_seconds += await add_hundred(deep)
    return {"cost": deep_seconds / empty_seconds}


async def retained(rig):
    """The admit workload, beside copies of one real message's rows in 10,000 other sessions."""
    with rig.server() as server, server.client() as client:
        chat = client.session("original")
        chat.enqueue(TEXT)
        chat.drain(lambda run: None)
    # Their ids are spread among those that `admit` will use, as real ones would be.
    session = "substr(md5((n / 100)::text), 1, 4) || '-old-' || n / 100"
    message = "'msg_' || lpad(n::text, 24, '0')"
    for table, columns in {
        "messages": f"{message}, revision, state, held, size, queued_at, "
        "run_id, folded_into, head, closed_at",
        "pieces": f"{message}, version, revision, whole, body",
        "events": "n, commit_id, size, at, record",
        "receipts": f"md5(n::text), actor, {message}, at, fingerprint, outcome",
    }.items():
        rig.database.sql(
            f"INSERT INTO steerq.{table} SELECT tenant, {session}, {columns} "
            f"FROM (SELECT * FROM steerq.{table} LIMIT 1) AS one, generate_series(1, $1) AS n",
            rig.scaled(1_000_000),
        )
    rig.database.sql("VACUUM ANALYZE")
    rig.database.sql("CHECKPOINT")
    return await admit(rig)


async def _two_replicas(rig, session_count):
    served = Counter()
    async with AsyncExitStack() as stack:
        servers = [stack.enter_context(rig.server(folding=True)) for _ in range(2)]
        clients = [await stack.enter_async_context(each.async_client()) for each in servers]
        chats = [sessions_of(client, session_count) for client in clients]

        async def step(caller, n):
            await chats[caller % 2][n // 2 % session_count].enqueue(TEXT)
            served[caller % 2] += 1

        rate = await rig.rate(step)
        counts = sum(map(_counters, servers), Counter())
    return {
        "rate": rate,
        "aborted": 100 * counts["aborted"] / counts["steerq_transactions_total"],
        "lesser_share": 100 * min(served.values()) / served.total(),
    }


def _counters(server):
    headers = {"authorization": f"Bearer {server.token}"}
    text = httpx.get(f"{server.http_url}/metrics", headers=headers).raise_for_status().text
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return Counter(
        {
            each.labels.get("cause", each.name): each.value
            for each in samples
            if each.name.endswith("_total")
        }
    )


async def replicas_on_many(rig):
    return await _two_replicas(rig, SESSIONS)


async def replicas_on_one(rig):
    return await _two_replicas(rig, 1)
