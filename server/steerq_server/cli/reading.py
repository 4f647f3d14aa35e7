"""The commands that change nothing."""

import sys
from typing import Any, get_args

import click
from rich.text import Text

import steerq
from steerq_server.cli import terminal, views
from steerq_server.cli.connecting import client_command, session_command
from steerq_server.cli.terminal import line, report

_limit = click.option("--limit", type=click.IntRange(1), metavar="N", help="At most this many.")


@session_command
def status(chat: steerq.Session) -> None:
    """Show a session's run and its open messages."""
    session = chat.status()
    report(session, views.status(session))


@session_command
@click.option(
    "--after", type=click.IntRange(0), metavar="REVISION", help="Begin with the events after this."
)
def watch(chat: steerq.Session, after: int | None) -> None:
    """Follow a session until Ctrl-C.

    On a terminal its status stays in view below the events. Elsewhere, and with --json, each event
    is one line.
    """
    with chat.watch(after) as events:
        if terminal.wants_json() or not terminal.console().is_terminal:
            for event in events:
                report(event, [views.event(event)])
        else:
            _watch_live(events)


def _watch_live(events: steerq.Watch) -> None:
    from rich.live import Live

    out, first = terminal.console(), events.status
    latest: steerq.Event | None = None

    def draw() -> Text:
        room = max((out.height - 12) // 2, 1)
        lines = [line(), *views.status(latest.status if latest else first, room)]
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)

    with Live(console=out, get_renderable=draw, refresh_per_second=5):
        for latest in events:
            out.print(views.event(latest), no_wrap=True, overflow="ellipsis")


@session_command
@click.option(
    "--state",
    type=click.Choice(get_args(steerq.MessageState)),
    multiple=True,
    metavar="STATE",
    help="Only those in this state, such as delivered or failed. Repeatable.",
)
@click.option("--run-id", metavar="ID", help="Only those of this run.")
@click.option("--newest-first", is_flag=True, help="Begin with the latest.")
@_limit
def messages(chat: steerq.Session, **request: Any) -> None:
    """List a session's messages, past ones included."""
    found = chat.messages(**request)
    report(found, views.listing(found, "No messages."))


@session_command
@click.argument("message", required=False)
@click.option("--request-id", metavar="ID", help="Find it by the request that sent it.")
def get(chat: steerq.Session, message: str | None, request_id: str | None) -> None:
    """Show one message in full."""
    if (message is None) == (request_id is None):
        raise click.UsageError("Give either MESSAGE or --request-id.")
    found = chat.get(message, request_id=request_id)
    report(found, views.whole(found))


@session_command
@click.argument("upload_id")
@click.option("-o", "--output", metavar="FILE", help="Where to save it. Else standard output.")
def download(chat: steerq.Session, upload_id: str, output: str | None) -> None:
    """Fetch an attachment, by the id that `get` shows."""
    # The sender chose its name and its bytes: neither may pick a path or reach a terminal.
    if not output and (sys.stdout.isatty() or terminal.wants_json()):
        raise click.UsageError("Name a file with --output.")
    with terminal.transfer_progress() as progress:
        try:
            chat.download_to(upload_id, output or sys.stdout.buffer, progress=progress)
        except OSError as error:
            error.filename = output  # Not the draft that is written beside it.
            raise
    if output:
        report({"path": output}, f"Saved {output}")
    sys.stdout.flush()


@client_command
@click.option("--user", metavar="ID", help="Only this user's.")
@click.option("--prefix", metavar="TEXT", help="Only those whose id begins with this.")
@click.option(
    "--active", "active_only", is_flag=True, help="Only those with a run or an open message."
)
@_limit
def sessions(client: steerq.Client, **request: Any) -> None:
    """List the sessions, and what each is doing."""
    found = client.sessions(**request)
    report(found, views.sessions(found))
