"""The list of commands, and how their failures are told."""

import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from steerq import SteerqError
from steerq_server.cli.terminal import inert, line, lines_of, show
from steerq_server.failures import StartupError

# A command's module is imported only when it is used, so `status` never pays for the server's.
SECTIONS = {
    "Run the service": {
        "operating": "serve token migrate dump",
        "console": "console",
        "demo": "demo",
    },
    "Send a message": {"sending": "enqueue steer send interrupt append"},
    "Look": {"reading": "status watch messages get download sessions"},
    "Change what waits": {
        "sending": "edit",
        "editing": "cancel clear reorder merge promote demote send-now retry claim-parked",
    },
    "Control a session": {"controlling": "stop pause resume approve configure delete"},
    "Choose": {"settings": "settings preferences"},
}
_MODULES = {
    name: "demo.command" if module == "demo" else module
    for section in SECTIONS.values()
    for module, names in section.items()
    for name in names.split()
}
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"steerq_server.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:
            raise click.NoSuchCommand(args[0], possibilities=_MODULES, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (name.ljust(12), command.get_short_help_str(80))
                        for name in " ".join(section.values()).split()
                        if (command := self.get_command(ctx, name))
                    ]
                )

    def main(self, *args: Any, **options: Any) -> NoReturn:
        options["standalone_mode"] = False
        try:
            sys.exit(super().main(*args, **options))
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except click.UsageError as error:
            hint = f"See `{error.ctx.command_path if error.ctx else 'steerq'} --help`."
            _fail(f"{error.format_message()}\n{hint}", error.exit_code)
        except (click.ClickException, StartupError) as error:
            _fail(str(error))
        except SteerqError as error:
            _fail(f"{inert(error.message)} [{error.reason}]{_advice(error)}")
        except OSError as error:
            _fail(f"{error.strerror}: {error.filename!r}" if error.filename else str(error))
        except UnicodeEncodeError:
            _fail("An argument is not UTF-8.")
        except click.Abort:
            sys.exit(_INTERRUPTED)


def _advice(error: SteerqError) -> str:
    if error.reason == "MESSAGE_CHANGED":
        return "\nRead it with `steerq get`, then give its version with --if-version."
    if (request_id := error.metadata.get("request_id")) and "refused" not in error.message:
        return f"\nIt may have taken effect. To settle it, repeat it with --request-id {request_id}"
    return ""


def _fail(message: str, status: int = 1) -> NoReturn:
    first, *rest = lines_of(message)
    show([line(("Error: ", "bold red"), first), *map(line, rest)], stderr=True)
    sys.exit(status)


@click.group(
    "steerq",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="steerq", message="steerq %(version)s")
def app() -> None:
    """An ordered, durable message queue for agent sessions, with mid-run steering.

    To see it work, run `steerq demo`.
    """
