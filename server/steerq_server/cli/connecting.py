"""What the commands that call a server share: where it is, which session, and who is asking."""

import functools
import json
from collections.abc import Callable
from typing import Any

import click

import steerq
from steerq_server.cli.terminal import json_option

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]


def options(*decorators: Decorator) -> Decorator:
    """Several of click's options as one, listed in this order."""
    return lambda callback: functools.reduce(lambda f, add: add(f), reversed(decorators), callback)


def not_empty(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    """For an option that would be ignored if an unset shell variable left it empty."""
    if value == "":
        raise click.BadParameter("it is empty.")
    return value


def _parameters(*decorators: Decorator) -> list[click.Parameter]:
    return click.command()(options(*decorators)(lambda: None)).params


# There is no option for the token, since any user of a machine can read a command line.
CONNECTION = _parameters(
    json_option,
    click.option(
        "--address",
        metavar="HOST:PORT",
        help="The server. Else STEERQ_ADDRESS, else the profile's.",
    ),
    click.option("--ca", metavar="FILE", help="A PEM file to trust. It turns TLS on."),
    click.option("--plaintext", is_flag=True, help="Do without TLS off loopback."),
    click.option(
        "--timeout",
        type=click.FloatRange(0, 86400, min_open=True),
        default=30,
        metavar="SECONDS",
        help="How long to keep trying a server that is busy or silent; 30 by default.",
    ),
)
ACTOR = _parameters(
    click.option("--user", metavar="ID", help="Act as this user, not as the token itself."),
    click.option("--agent-task", metavar="ID", help="Act as the agent of this task."),
    click.option("--agent-session", metavar="ID", help="The session in which that agent runs."),
    click.option(
        "--system", type=click.Choice(["workflow", "server"]), help="Act as one of these."
    ),
)
REQUEST = _parameters(
    click.option(
        "--request-id",
        metavar="ID",
        callback=not_empty,
        help="Repeated with this id, it takes effect once.",
    )
)


def client_command(callback: Callback) -> click.Command:
    """A command whose first argument is a Client."""

    @functools.wraps(callback)
    def connected(
        address: str | None, ca: str | None, plaintext: bool, timeout: float, **rest: Any
    ) -> None:
        with steerq.Client(
            address, ca=ca, plaintext=plaintext or None, timeout=timeout, fail_fast=True
        ) as client:
            callback(client, **rest)

    command = click.command(callback.__name__.replace("_", "-"))(connected)
    command.params += CONNECTION
    return command


def session_command(callback: Callback) -> click.Command:
    """A command whose first argument is the Session that SESSION names."""

    @functools.wraps(callback)
    def in_session(
        client: steerq.Client,
        session: str,
        user: str | None,
        agent_task: str | None,
        agent_session: str | None,
        system: Any,
        **rest: Any,
    ) -> None:
        agent = None
        if (agent_task, agent_session) != (None, None):
            agent = steerq.Agent(agent_task or "", agent_session or "")
        callback(client.session(session, user=user, agent=agent, system=system), **rest)

    command = client_command(in_session)
    command.params = [click.Argument(["session"]), *command.params, *ACTOR]
    return command


def change_command(callback: Callback) -> click.Command:
    """A session command that also takes a `request_id`."""
    command = session_command(callback)
    command.params += REQUEST
    return command


class JsonObject(click.ParamType[dict[str, Any]]):
    name = "JSON"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> dict[str, Any]:
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError) as error:
            self.fail(f"it is not JSON ({error}).", param, ctx)
        if not isinstance(parsed, dict):
            self.fail('it must be a JSON object, such as {"key": 1}.', param, ctx)
        return parsed


run_guard = click.option(
    "--run-id", metavar="ID", callback=not_empty, help="Touch no run but this one."
)
VERSION = click.IntRange(1, 2**32 - 1)
