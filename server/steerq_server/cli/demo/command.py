"""The `demo` command."""

import asyncio
import signal
import sys
import threading
import webbrowser

import click

import steerq
from steerq.profile import Profile
from steerq_server.cli.console import sign_in_page
from steerq_server.cli.demo.agent import work
from steerq_server.cli.demo.server import throwaway_server
from steerq_server.cli.demo.stage import Stage
from steerq_server.cli.demo.story import Story

_WEB_TOOL_SECONDS = 3.0


@click.command()
@click.option("--web", is_flag=True, help="Steer the agent yourself, from the console.")
@click.option(
    "--speed",
    type=click.FloatRange(0.1, 1000),
    default=1,
    metavar="FACTOR",
    help="Run this many times as fast.",
)
def demo(web: bool, speed: float) -> None:
    """Watch a scripted agent being steered; it needs no API key.

    It runs a real server of its own, and leaves nothing behind.
    """
    try:
        asyncio.run(_run(web, speed))
    except asyncio.CancelledError:
        sys.stdout.flush()  # If the pipe was closed, this says so to click, which exits quietly.
        raise click.Abort from None
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _run(web: bool, speed: float) -> None:
    task = asyncio.current_task()
    assert task

    def stop() -> None:
        if not task.cancelling():  # A second cancellation would cut the cleaning up short.
            task.cancel()

    stage = Stage(on_closed_pipe=stop)
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(each, stop)
    stage.print(
        ("steerq demo", "bold"), "  The agent is scripted; the server and the SDK are real."
    )
    stage.print(("Starting a throwaway server on an embedded Postgres...", "dim"))
    async with (
        throwaway_server() as server,
        steerq.AsyncClient(server.address, token=server.token, plaintext=True) as client,
    ):
        if web:
            await _steer_by_hand(client, server, stage, speed)
        else:
            await Story(client, stage, speed).play()


async def _steer_by_hand(
    client: steerq.AsyncClient, server: Profile, stage: Stage, speed: float
) -> None:
    assert server.http_url
    chat = client.session("demo")
    await chat.configure(owner=(await client.whoami()).subject)
    with sign_in_page(server.http_url, server.token, chat.id) as page:
        stage.heading(f"The console is at {server.http_url}")
        stage.print(f"If no browser opens, this page signs you in: {page}")
        stage.print('Ask for anything, then say "use Rust" while the agent works. Ctrl-C ends it.')
        stage.print()
        # Opening returns only when some browsers exit, so it must hold nothing up.
        threading.Thread(target=webbrowser.open, args=[page], daemon=True).start()
        async with stage.showing(chat):
            await work(client, tool_seconds=_WEB_TOOL_SECONDS / speed, observe=stage.observe)
