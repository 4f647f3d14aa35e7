"""Large jobs: crowded installs, attachments, watches, retention, threads and start-up."""

import asyncio
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from queue import SimpleQueue
from threading import Event
from time import perf_counter

import httpx
from playwright.async_api import async_playwright

from tests.benchmarks.callers import http_caller, run_command
from tests.benchmarks.ours import sessions_of
from tests.benchmarks.rig import CALLERS, SESSIONS, TEXT, timed
from tests.benchmarks.scenarios import LARGE
from tests.benchmarks.wide import Stopwatch

PATIENCE = 30  # Seconds, after which a thread that waits for a failed one gives up.


async def crowded(rig):
    """With 10,000 sessions, and a queue of 1,000 in one of them. In milliseconds."""
    time = Stopwatch()
    with rig.server() as server:
        async with server.async_client() as client, httpx.AsyncClient() as http:
            await client.enqueue_many([(f"s-{n}", TEXT) for n in range(rig.scaled(10_000))])
            chat, call = client.session("deep"), http_caller(http, server)
            ids = [each.message.id for each in await chat.enqueue_many([TEXT] * rig.scaled(1000))]
            for _ in range(3):
                ids.reverse()
                await time("status", chat.status)
                await time("reorder", chat.reorder, ids)
                await time("messages", chat.messages)
                await time("sessions", client.sessions)
                await time("http_status", call, "GetSession", {"session_id": "deep"})
                await time("http_sessions", call, "ListSessions", {})
                await time("cli_status", run_command, server, "status", "deep")
                await time("cli_sessions", run_command, server, "sessions")
            await _open_console(server, time, len(ids))
            await time("clear", chat.clear)
    return time.medians()


async def _open_console(server, time, depth):
    async with async_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=quiet
        )

        async def show(page, fragment, text, count):
            await page.goto(f"{server.http_url}/#token={server.token}{fragment}")
            await page.wait_for_function(
                "([text, count]) => document.body.textContent.split(text).length > count",
                arg=[text, count],
            )

        for _ in range(3):
            await time(
                "console_sessions", show, await browser.new_page(bypass_csp=True), "", "s-1", 1
            )
            await time(
                "console_queue",
                show,
                await browser.new_page(bypass_csp=True),
                "&session=deep",
                TEXT,
                min(depth, 20),
            )
        await browser.close()


async def attachment(rig):
    data = os.urandom(rig.scaled(100) << 20)
    with rig.server() as server:
        async with server.async_client() as client:
            chat, time = client.session("files"), Stopwatch()
            uploaded = await time("up", chat.upload, data)
            assert await time("down", chat.download, uploaded) == data
    return {name: (len(data) >> 20) / (ms / 1000) for name, ms in time.medians().items()}


async def watching(rig):
    """Events a second: to 1,000 watchers of one session, and to one that catches up on 10,000."""
    watchers, backlog = rig.scaled(1000), rig.scaled(10_000)
    ready = asyncio.Semaphore(0)

    async def follow(chat, until, after=None):
        async with chat.watch(after=after) as events:
            async for event in events:
                ready.release()
                if event.revision == until:
                    return

    with rig.server() as server:
        async with server.async_client() as client:
            chat = client.session("popular")
            following = asyncio.gather(*(follow(chat, 20) for _ in range(watchers)))
            for _ in range(watchers):
                await ready.acquire()

            async def send():
                for _ in range(20):
                    await chat.enqueue(TEXT)

            fan_out = 20 * watchers / await timed(asyncio.gather(send(), following))
            chat = client.session("long")
            await chat.enqueue_many([TEXT] * backlog)
            return {
                "fan_out": fan_out,
                "catch_up": backlog / await timed(follow(chat, backlog, after=0)),
            }


async def retention(rig):
    """Admission while 100,000 messages pass retention at once, as a share of the rate before."""
    with rig.server() as server:
        async with server.async_client() as client:
            for chat in sessions_of(client, rig.scaled(100), "old"):
                await chat.enqueue_many([TEXT] * rig.scaled(1000))
                await chat.clear()
            chats = sessions_of(client, SESSIONS)

            def admit(_, n):
                return chats[n % SESSIONS].enqueue(TEXT)

            def expired():
                return rig.database.sql(
                    "SELECT count(*) FROM steerq.messages WHERE closed_at IS NOT NULL"
                )[0][0]

            before, at_first = await rig.rate(admit), expired()
            rig.database.advance_clock(timedelta(days=8))
            while (remaining := expired()) == at_first:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            began = perf_counter()
            during = await rig.rate(admit)
            return {
                "share": 100 * during / before,
                "erased": (remaining - expired()) / (perf_counter() - began),
            }


async def large_messages(rig):
    """Enqueues of 100 KiB a second."""
    with rig.server() as server:
        async with server.async_client() as client:
            chats = sessions_of(client, SESSIONS)
            return {"rate": await rig.rate(lambda _, n: chats[n % SESSIONS].enqueue(LARGE))}


def _rate_on_threads(rig, step, callers):
    """As `rig.rate`, with a thread for each caller."""
    begin = perf_counter() + rig.seconds / 4
    end = begin + rig.seconds

    def call(caller):
        done, n = 0, caller
        while perf_counter() < end:
            step(caller, n)
            n += callers
            done += begin <= perf_counter() < end
        return done

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(call, range(callers))) / rig.seconds


def _on_one_and_many_threads(rig, measure):
    with rig.server() as server, server.client() as client:
        return {"one": measure(client, 1), "many": measure(client, CALLERS)}


async def threads(rig):
    """Enqueues a second on the sync SDK."""

    def measure(client, callers):
        chats = sessions_of(client, SESSIONS)
        return _rate_on_threads(rig, lambda _, n: chats[n % SESSIONS].enqueue(TEXT), callers)

    return _on_one_and_many_threads(rig, measure)


async def threads_deliver(rig):
    """`ours.deliver` on the sync SDK: each run has a thread, and so has its sender."""

    def receive(chat, ready):
        with chat.run() as run:  # Until it is stopped.
            while True:
                ready.put(None)
                run.wait_for_steer()
                steers = run.pull()
                assert len(steers) == 1
                run.ack(steers, index=0, saved=True)

    def measure(client, callers):
        chats = sessions_of(client, callers, f"of-{callers}")
        ready = [SimpleQueue() for _ in chats]

        def step(caller, _):
            chats[caller].steer(TEXT, strict=True)
            ready[caller].get(timeout=PATIENCE)

        with ThreadPoolExecutor(callers) as pool, ExitStack() as stack:
            for chat, started in zip(chats, ready, strict=True):
                stack.callback(pool.submit(receive, chat, started).result)
                stack.callback(chat.stop)
                started.get(timeout=PATIENCE)
            return _rate_on_threads(rig, step, callers)

    return _on_one_and_many_threads(rig, measure)


async def threads_turns(rig):
    """`ours.turns` on the sync SDK."""

    def measure(client, callers):
        chats, measured = sessions_of(client, callers), Event()
        handled = {chat.id: SimpleQueue() for chat in chats}

        def handler(run):
            handled[run.session_id].put(None)

        def step(caller, _):
            chats[caller].enqueue(TEXT)
            handled[chats[caller].id].get(timeout=PATIENCE)

        with ThreadPoolExecutor(1) as pool:
            worker = pool.submit(client.serve, handler, concurrency=callers, until=measured)
            try:
                return _rate_on_threads(rig, step, callers)
            finally:
                measured.set()
                worker.result()

    return _on_one_and_many_threads(rig, measure)


async def start_up(rig):
    """Seconds until `serve` on its embedded database is ready: the first time, and again."""
    command = [sys.executable, "-m", "steerq_server", "serve", "--data-dir", rig.folder / "data"]
    ports = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0", "--log-level", "error"]
    environment = os.environ | {"STEERQ_PROFILE": str(rig.folder / "profile.json")}
    figures = {}
    for name in ("first", "warm"):
        began = perf_counter()
        with subprocess.Popen(
            [*command, *ports], env=environment, stdout=subprocess.PIPE
        ) as server:
            next(line for line in server.stdout if line.startswith(b"Ready"))
            figures[name] = perf_counter() - began
            server.terminate()
    return figures
