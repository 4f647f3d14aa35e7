"""The commands that act on a session's run, or on the session as a whole."""

import sys
from typing import Any

import click

import steerq
from steerq_server.cli import views
from steerq_server.cli.connecting import JsonObject, change_command, run_guard
from steerq_server.cli.terminal import inert, report

_AFTER_STOP = {
    "hold": "is held; `steerq resume` releases it",
    "continue": "runs on",
    "clear": "is withdrawn",
}


@change_command
@run_guard
@click.option(
    "--then",
    type=click.Choice(list(_AFTER_STOP)),
    default="hold",
    help="What becomes of the messages that wait; hold by default.",
)
def stop(chat: steerq.Session, **request: Any) -> None:
    """Stop the live run."""
    change = chat.stop(**request)
    run_id = change.stopped_run_id
    said = f"Stopping run {run_id}." if run_id else "No run is live."
    # A stop between runs acts on the queue too, unless it names a run.
    if run_id or not request["run_id"]:
        said += f" Whatever was waiting {_AFTER_STOP[request['then']]}."
    report(change, said)


@change_command
def pause(chat: steerq.Session, **request: Any) -> None:
    """Start no more turns, but let the live run go on."""
    report(chat.pause(**request), "Paused.")


@change_command
def resume(chat: steerq.Session, **request: Any) -> None:
    """Let turns start again, and release held entries."""
    report(chat.resume(**request), "Resumed.")


@change_command
@click.argument("run_id")
@click.option("--payload", type=JsonObject(), help="The answer, as a JSON object.")
def approve(chat: steerq.Session, **request: Any) -> None:
    """Offer a paused run to its pool, with an answer."""
    report(chat.approve(**request), "The run is offered to its pool.")


@change_command
@click.option("--owner", metavar="USER", help="The user whose session it is.")
@click.option(
    "--member",
    "members",
    multiple=True,
    metavar="USER",
    help="Another user who may use it, or * for all. Repeatable; replaces the list.",
)
@click.option("--task-id", metavar="ID", help="The task that it belongs to.")
@click.option("--parent-task-id", metavar="ID", help="That task's agent may do all a user may.")
@click.option("--pool", metavar="NAME", help="The workers that take its turns.")
def configure(chat: steerq.Session, members: tuple[str, ...], **request: Any) -> None:
    """Create a session, or change whose it is and where it runs.

    An empty value, as in --owner '', clears a field.
    """
    config = chat.configure(members=list(filter(None, members)) if members else None, **request)
    report(config, views.fields((name, value or "-") for name, value in config.to_dict().items()))


@change_command
@click.option("--yes", is_flag=True, help="Do not ask first.")
def delete(chat: steerq.Session, yes: bool, **request: Any) -> None:
    """End a session's run, and erase all that it holds."""
    if not yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise click.UsageError("This cannot be undone. Give --yes to go ahead.")
        if not click.confirm(f"Erase {inert(chat.id)} for good?", err=True):
            raise click.ClickException("Nothing was deleted.")
    report(chat.delete(**request), "Deleted.")
