"""The commands that change what waits in a session."""

from typing import Any

import click

import steerq
from steerq_server.cli import views
from steerq_server.cli.connecting import VERSION, change_command, not_empty, run_guard
from steerq_server.cli.terminal import line, report

_message = click.argument("message")


def _report(message: steerq.Message) -> None:
    report(message, views.brief(message))


@change_command
@_message
@click.option(
    "--if-version", "version", type=VERSION, metavar="N", help="Fail unless it is at this version."
)
def cancel(chat: steerq.Session, **request: Any) -> None:
    """Withdraw a waiting, parked or failed message."""
    _report(chat.cancel(**request))


@change_command
def clear(chat: steerq.Session, **request: Any) -> None:
    """Withdraw all waiting messages."""
    change = chat.clear(**request)
    report(change, f"Withdrew {views.count(len(change.message_ids), 'message')}.")


@change_command
@click.argument("messages", nargs=-1, required=True)
def reorder(chat: steerq.Session, **request: Any) -> None:
    """Put the queue in this order, naming every entry."""
    report(chat.reorder(**request), "Reordered.")


@change_command
@_message
@click.option(
    "--above", metavar="MESSAGE", callback=not_empty, help="Fail unless this is the entry above."
)
def merge(chat: steerq.Session, **request: Any) -> None:
    """Merge a queued entry into the one above it."""
    _report(chat.merge(**request))


@change_command
@_message
@click.option("--preempt", is_flag=True, help="Also ask the run to cut its model stream now.")
@run_guard
def promote(chat: steerq.Session, **request: Any) -> None:
    """Move a queued message into the live run, as a steer."""
    _report(chat.promote(**request))


@change_command
@_message
def demote(chat: steerq.Session, **request: Any) -> None:
    """Move a waiting steer to the back of the queue."""
    _report(chat.demote(**request))


@change_command
@click.argument("messages", nargs=-1)
@run_guard
def send_now(chat: steerq.Session, messages: tuple[str, ...], **request: Any) -> None:
    """Stop any run, and make these queued messages, or all, the next turn."""
    change = chat.send_now(messages or None, **request)
    stopped = f"Stopped run {change.stopped_run_id}. " if change.stopped_run_id else ""
    report(change, f"{stopped}Sending {views.count(len(change.message_ids), 'message')} now.")


@change_command
@_message
def retry(chat: steerq.Session, **request: Any) -> None:
    """Put a failed or parked message at the front of the queue."""
    _report(chat.retry(**request))


@change_command
def claim_parked(chat: steerq.Session, **request: Any) -> None:
    """Take back your parked steers, once, and print them."""
    messages = chat.claim_parked(**request)
    lines = [each for message in messages for each in (line(), *views.whole(message))]
    report(messages, lines[1:] or "None of your steers is parked.")
