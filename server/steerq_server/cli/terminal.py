"""All output passes through here, so that no text from elsewhere can act on the terminal."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.text import Text

Part = str | tuple[str, str] | Text
"""Plain text, text and its style, or a line made earlier."""

# Beyond C0: DEL and C1, line separators, bidi overrides and isolates, and undecodable bytes.
_UNSAFE = "\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE_IN_TEXT = re.compile(f"[\x00-\x08\x0a-\x1f{_UNSAFE}]")
_UNSAFE_IN_JSON = re.compile(f"[{_UNSAFE}]")
_LARGE_FILE_BYTES = 4 * 1024 * 1024


def inert(text: str) -> str:
    """The text on one line, with each control character spelled out."""
    return _UNSAFE_IN_TEXT.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def line(*parts: Part) -> Text:
    text = Text()
    for part in parts:
        if isinstance(part, tuple):
            text.append(inert(part[0]), part[1])
        else:
            text.append(inert(part) if isinstance(part, str) else part)
    return text


def lines_of(text: str) -> list[str]:
    return re.split(r"\r?\n", text)


def table(header: Sequence[str], rows: Iterable[Sequence[Part]]) -> Iterator[Text]:
    """Columns that never cut or wrap a cell, so an id can always be copied."""
    cells = [[line((name, "bold")) for name in header], *(list(map(line, row)) for row in rows)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    for row in cells:
        for cell, width in zip(row, widths, strict=True):
            cell.pad_right(width + 2 - cell.cell_len)
        joined = Text().join(row)
        joined.rstrip()
        yield joined


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(lines: Iterable[Text], *, stderr: bool = False) -> None:
    out = console(stderr=stderr)
    if out.is_terminal:
        out.print(Text("\n").join(lines), soft_wrap=True)
    else:
        click.echo("\n".join(each.plain for each in lines), err=stderr)


def show_json(value: object) -> None:
    """One line of JSON, in UTF-8 whatever the locale."""
    text = json.dumps(value, ensure_ascii=False, default=lambda view: view.to_dict())
    click.echo(_UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode())


json_option = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, value: context.meta.update(json=value),
    help="Print the result as JSON.",
)


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("json"))


def report(result: Any, lines: str | Iterable[Text]) -> None:
    """Prints a command's result: as JSON if that was asked for, or else as `lines`."""
    if wants_json():
        show_json(result)
    else:
        show([line(lines)] if isinstance(lines, str) else lines)


@contextmanager
def transfer_progress() -> Iterator[Callable[[str, int, int], None] | None]:
    """Yields the SDK's `progress` callback. It draws a bar for each large file, on a terminal."""
    out = console(stderr=True)
    if not out.is_terminal:
        yield None
        return

    from rich import progress

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        console=out,
        redirect_stdout=False,
    )
    tasks: dict[tuple[str, int], progress.TaskID] = {}

    def advance(name: str, done: int, size: int) -> None:
        if size >= _LARGE_FILE_BYTES:
            if (name, size) not in tasks:
                tasks[name, size] = bars.add_task(inert(name), total=size)
                bars.start()
            bars.update(tasks[name, size], completed=done)

    try:
        yield advance
    finally:
        if tasks:
            bars.stop()
