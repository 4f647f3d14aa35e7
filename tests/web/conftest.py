import asyncio
import contextlib
import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from steerq_server.cli.demo.agent import work
from tests.web.support import PATIENCE_MS, Console

OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
async def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("The console's tests need chromium on PATH.")
    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFF_THE_NETWORK)
        yield browser
        await browser.close()


@pytest.fixture
async def open_console(browser, steerq_server):
    """Opens a tab. A script error, a policy violation or a request elsewhere fails the test."""
    faults = []
    async with contextlib.AsyncExitStack() as stack:

        async def open_(session=None, *, server=steerq_server, token=None, **options):
            context = await stack.enter_async_context(await browser.new_context(**options))
            context.set_default_timeout(PATIENCE_MS)
            page = await context.new_page()
            token = token or server.token

            def check_request(request):
                if token in request.url or not request.url.startswith(server.http_url):
                    faults.append(request.url)

            def check_message(message):
                if message.type == "error" and "Failed to load resource" not in message.text:
                    faults.append(message.text)

            page.on("request", check_request)
            page.on("console", check_message)
            page.on("pageerror", lambda error: faults.append(error.stack))
            console = Console(page)
            await console.sign_in(server.http_url, token, session)
            return console

        yield open_
    assert not faults


@pytest.fixture
def chat(asq, session_id):
    return asq.session(session_id)


@pytest.fixture
async def tools(asq, chat, session_id):
    """Runs the scripted agent, whose tools do not return until this event is set."""
    may_return = asyncio.Event()

    async def observe(activity):
        if activity.kind == "tool":
            await may_return.wait()

    await chat.configure(pool=session_id)
    agent = asyncio.create_task(work(asq, pool=session_id, tool_seconds=0, observe=observe))
    yield may_return
    agent.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await agent
