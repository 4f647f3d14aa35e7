"""The install's settings, and each user's preferences."""

from typing import Any, Literal

import click

import steerq
from steerq_server.cli import views
from steerq_server.cli.connecting import client_command
from steerq_server.cli.terminal import report


@client_command
@click.option(
    "--max-per-session",
    type=click.IntRange(0),
    metavar="N",
    help="How many messages a session may queue; 0 is no limit.",
)
@click.option(
    "--merge/--no-merge", "merge_enabled", default=None, help="Allow merging by hand, or not."
)
@click.option(
    "--auto-merge/--no-auto-merge",
    "auto_merge_enabled",
    default=None,
    help="Fold consecutive messages, or not.",
)
def settings(client: steerq.Client, **changes: Any) -> None:
    """Show the settings in force, or change those that are named."""
    changing = any(value is not None for value in changes.values())
    result = client.settings.update(**changes) if changing else client.settings.get()
    report(result, views.fields(result.effective.to_dict().items()))


@client_command
@click.option("--user", metavar="ID", help="Whose they are. Else the token's own.")
@click.option(
    "--during-run",
    type=click.Choice(["steer", "queue"]),
    help="What `send` does while a run is live.",
)
def preferences(
    client: steerq.Client, user: str | None, during_run: Literal["steer", "queue"] | None
) -> None:
    """Show a user's preferences, or change them."""
    theirs = client.preferences(user)
    result = theirs.update(during_run=during_run) if during_run else theirs.get()
    report(result, views.fields(result.to_dict().items()))
