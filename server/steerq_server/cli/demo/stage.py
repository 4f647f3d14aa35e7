"""The demo's picture: a transcript and, on a terminal, the live session below it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.spinner import Spinner
from rich.text import Text

import steerq
from steerq_server.cli import terminal, views
from steerq_server.cli.demo.agent import Activity
from steerq_server.cli.terminal import Part, line

_WIDTH = 80
_MESSAGES_IN_VIEW = 5
_VOICES = {"agent": "bold green", "steerq": "bold magenta"}


def _spoken(voice: str, *parts: Part) -> Text:
    return line((f"{voice:>8}  ", _VOICES.get(voice, "bold cyan")), *parts)


class Stage:
    def __init__(self, on_closed_pipe: Callable[[], object]) -> None:
        self.out = terminal.console()
        self._on_closed_pipe = on_closed_pipe
        self.typing: tuple[str, str] | None = None
        """Who is typing, and the text so far."""
        self._tool: str | None = None
        self._status: steerq.Status | None = None
        self._spinner = Spinner("dots")

    def print(self, *parts: Part) -> None:
        if self.out.is_terminal:
            self.out.print(line(*parts), soft_wrap=True)
            return
        try:
            terminal.show([line(*parts)])
        except BrokenPipeError:
            # Raised here, it would be logged as a failure of the agent's run.
            self._on_closed_pipe()

    def heading(self, title: str) -> None:
        self.print()
        self.print((title, "bold"))

    def say(self, voice: str, *parts: Part) -> None:
        self.print(_spoken(voice, *parts))

    async def observe(self, activity: Activity) -> None:
        tool, text = self._tool, views.preview(activity.text)
        self._tool = text if activity.kind == "tool" else None
        match activity.kind:
            case "turn":
                self.say("agent", "▶ Starts a turn: ", (text, "cyan"))
            case "tool_done":
                self.say("agent", ("✓ ", "green"), text)
            case "steered":
                self.say("agent", ("↳ Takes the steer: ", "bold"), (text, "cyan"))
            case "answer":
                self.say("agent", "■ ", text)
            case "stopped":
                self.say("agent", ("✗ ", "red"), f"Stopped during: {tool}" if tool else "Stopped")

    @asynccontextmanager
    async def showing(self, chat: steerq.AsyncSession) -> AsyncIterator[None]:
        """Keeps the session in view, as a watch of it reports it."""
        if not self.out.is_terminal:
            yield
            return

        async def follow() -> None:
            async with chat.watch() as events:
                async for event in events:
                    self._status = event.status

        following = asyncio.create_task(follow())
        try:
            with Live(
                console=self.out, get_renderable=self._draw, refresh_per_second=20, transient=True
            ):
                yield
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)

    def _draw(self) -> RenderableType:
        tool, typing, status = self._tool, self.typing, self._status
        rows: list[RenderableType] = []
        if tool:
            frame = str(self._spinner.render(self.out.get_time()))
            rows.append(_spoken("agent", (f"{frame} ", "yellow"), (tool, "yellow")))
        if typing:
            rows.append(_spoken(typing[0], (typing[1], "cyan"), "▌"))
        rows += [line()] * (3 - len(rows))
        if status:
            rows.append(self._panel(status))
        return Group(*rows)

    def _panel(self, status: steerq.Status) -> Panel:
        waiting = [*status.steers, *status.queue]
        rows = [
            line(
                views.styled("held" if each.held else each.state, 10),
                views.preview(each.content),
                (f"  ({each.parts} folded into one)" if each.parts > 1 else "", "dim"),
            )
            for each in waiting[:_MESSAGES_IN_VIEW]
        ]
        return Panel(
            Text("\n", no_wrap=True, overflow="ellipsis").join(
                rows or [line(("nothing is waiting", "dim"))]
            ),
            title=line(f"{status.id}: ", views.styled(status.run.state if status.run else "idle")),
            title_align="left",
            subtitle=line((f"revision {status.revision}", "dim")),
            subtitle_align="right",
            border_style="bright_black",
            width=min(_WIDTH, self.out.width),
        )
