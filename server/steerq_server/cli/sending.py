"""The commands that take a message's text."""

import io
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

import steerq
from steerq_server.cli import views
from steerq_server.cli.connecting import VERSION, JsonObject, change_command, options, run_guard
from steerq_server.cli.terminal import line, report, show, transfer_progress
from steerq_server.rules.limits import PAYLOAD_BYTES

_T = TypeVar("_T")

_text = click.argument("text", required=False)
_editable = options(
    click.option(
        "--attach",
        "attachments",
        multiple=True,
        metavar="FILE",
        help="Upload a file, or name a URI. Repeatable.",
    ),
    click.option(
        "--context-file",
        "context_files",
        multiple=True,
        metavar="PATH",
        help="A file in the agent's workspace. Repeatable.",
    ),
    click.option("--metadata", type=JsonObject(), help="Your own data, as a JSON object."),
    click.option("--model", metavar="NAME", help="The model for its turn."),
    click.option("--task-id", metavar="ID", help="The task that it belongs to."),
    click.option("--plan-mode/--no-plan-mode", default=None, help="Ask for a plan, or not."),
)
_message = options(
    _text,
    _editable,
    click.option(
        "--kind",
        type=click.Choice(["prompt", "clarification", "lifecycle"]),
        help="Only prompts, the default, fold.",
    ),
)
_steering = options(
    click.option("--strict", is_flag=True, help="Fail if no run can take it, rather than queue."),
    click.option("--park", is_flag=True, help="If it misses the run, keep it for claim-parked."),
    run_guard,
)


@change_command
@_message
@click.option("--coalesce-key", metavar="KEY", help="Replace your queued entry with this key.")
def enqueue(chat: steerq.Session, text: str | None, **fields: Any) -> None:
    """Queue a message for a later turn.

    It may fold into the last queued entry. Without TEXT, it is read from standard input.
    """
    _send(chat.enqueue, text, fields)


@change_command
@_message
@click.option("--preempt", is_flag=True, help="Also ask the run to cut its model stream now.")
@_steering
def steer(chat: steerq.Session, text: str | None, **fields: Any) -> None:
    """Send a message into the live run, at its next boundary.

    If no run can take it, it is queued. Without TEXT, it is read from standard input.
    """
    _send(chat.steer, text, fields)


@change_command
@_message
@_steering
def send(chat: steerq.Session, text: str | None, **fields: Any) -> None:
    """Steer or queue, as Enter does in a chat box.

    It steers a live run, unless the user prefers to queue. Without TEXT, it is read from standard
    input.
    """
    _send(chat.send, text, fields)


@change_command
@_message
@run_guard
def interrupt(chat: steerq.Session, text: str | None, **fields: Any) -> None:
    """Stop the live run, and make this message the next turn.

    Without TEXT, it is read from standard input.
    """
    _send(chat.interrupt, text, fields)


@change_command
@_text
def append(chat: steerq.Session, text: str | None, request_id: str | None) -> None:
    """Add text to your last queued entry, even in a full queue.

    Without TEXT, it is read from standard input.
    """
    _report(chat.append(_content(text), request_id=request_id))


@change_command
@click.argument("message")
@_text
@_editable
@click.option(
    "--if-version",
    "version",
    type=VERSION,
    default=1,
    metavar="N",
    help="The version that you saw; 1 by default, so an edit never erases text that folded in.",
)
def edit(
    chat: steerq.Session,
    message: str,
    text: str | None,
    version: int,
    request_id: str | None,
    **fields: Any,
) -> None:
    """Replace the text, or other fields, of your waiting message.

    Without TEXT or any field, the text is read from standard input.
    """
    fields = _given(fields)
    content = None if text is None and fields else _content(text)
    edited = _with_progress(
        chat.edit, message, content, version=version, request_id=request_id, **fields
    )
    report(edited, views.brief(edited))


def _send(method: Callable[..., steerq.Sent], text: str | None, fields: dict[str, Any]) -> None:
    if text is None and fields["attachments"] and sys.stdin and sys.stdin.isatty():
        text = ""
    _report(_with_progress(method, _content(text), **_given(fields)))


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, ())}


def _with_progress(method: Callable[..., _T], *arguments: object, **fields: Any) -> _T:
    if "attachments" not in fields:
        return method(*arguments, **fields)
    with transfer_progress() as progress:
        return method(*arguments, progress=progress, **fields)


def _report(sent: steerq.Sent) -> None:
    report(sent, [line(views.outcome(sent), ": ", (sent.message.id, "dim"))])


def _content(text: str | None) -> str:
    try:
        content = _read_input() if text is None else text
        content.encode()
    except UnicodeError:
        content = "\0"
    # No text has a NUL, and nearly all UTF-16 that happens to decode does.
    if "\0" in content:
        raise click.ClickException(
            "The text is not UTF-8, or has a NUL. Convert it with `iconv -t UTF-8 -f ENCODING`, "
            "or send the file with --attach."
        )
    return content


def _read_input() -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        show([line(("Type the message, then Enter and Ctrl-D.", "dim"))], stderr=True)
    reader = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")
    try:
        content = reader.read(PAYLOAD_BYTES + 1)
    finally:
        reader.detach()
    if len(content) > PAYLOAD_BYTES:
        raise click.ClickException(
            f"The text is over the limit of {PAYLOAD_BYTES:,} bytes. Send the file with --attach."
        )
    return content.rstrip("\n")
