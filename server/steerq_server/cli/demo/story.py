"""What the scripted user says, and when. All that steerq says is the server's real reply."""

import asyncio
from collections.abc import Awaitable, Callable

import steerq
from steerq_server.cli import views
from steerq_server.cli.demo.agent import Activity, work
from steerq_server.cli.demo.stage import Stage

_USER = "alice"
_TOOL_SECONDS = 1.5
_KEYSTROKE_SECONDS = 0.03
_BEAT_SECONDS = 0.6


class Story:
    def __init__(self, client: steerq.AsyncClient, stage: Stage, speed: float) -> None:
        self._client = client
        self._chat = client.session("demo", user=_USER)
        self._stage = stage
        self._speed = speed
        # The user speaks during these tools, which last until the user is done.
        self._cues = {
            "write app.py": self._steer,
            "run the linter": self._follow_up,
            "write README.md": self._interrupt,
        }
        self._speaking: asyncio.Task[None] | None = None
        self._interrupted = False
        self._last_answer = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    async def play(self) -> None:
        async with self._stage.showing(self._chat), self._tasks:
            self._stage.heading("1. A message starts a run")
            await self._say(self._chat.enqueue, "Build a URL shortener in Python")
            seconds = _TOOL_SECONDS / self._speed
            agent = work(self._client, tool_seconds=seconds, observe=self._observe)
            working = self._tasks.create_task(agent)
            await self._last_answer.wait()
            async with self._chat.watch() as events:
                while events.status.run:
                    await anext(events)
            working.cancel()
        await self._sum_up()

    async def _observe(self, activity: Activity) -> None:
        if self._speaking:
            await asyncio.shield(self._speaking)
        if activity == ("tool_done", "write README.md"):
            await asyncio.Event().wait()  # Only the interrupt ends this one.
        await self._stage.observe(activity)
        if activity.kind == "tool" and (cue := self._cues.pop(activity.text, None)):
            self._speaking = self._tasks.create_task(cue())
        elif activity.kind == "answer" and self._interrupted:
            self._last_answer.set()

    async def _steer(self) -> None:
        self._stage.heading("2. A steer joins the live run, between two tools")
        await self._say(self._chat.steer, "Actually, use TypeScript")

    async def _follow_up(self) -> None:
        self._stage.heading("3. Follow-ups wait, fold into one, and run as the next turn")
        await self._say(self._chat.enqueue, "Then add tests")
        await self._say(self._chat.enqueue, "And a README")

    async def _interrupt(self) -> None:
        self._stage.heading("4. An interrupt stops the run, and starts the next")
        self._interrupted = True
        await self._say(self._chat.interrupt, "Stop! Fix the broken build first")

    async def _say(self, send: Callable[[str], Awaitable[steerq.Sent]], text: str) -> None:
        for length in range(len(text) + 1):
            self._stage.typing = (_USER, text[:length])
            await asyncio.sleep(_KEYSTROKE_SECONDS / self._speed)
        self._stage.typing = None
        self._stage.say(_USER, (text, "cyan"))
        self._stage.say("steerq", (views.outcome(await send(text)), "magenta"))
        await asyncio.sleep(_BEAT_SECONDS / self._speed)

    async def _sum_up(self) -> None:
        self._stage.heading("What the server recorded")
        runs: dict[str | None, int] = {}
        for message in await self._chat.messages():
            run = runs.setdefault(message.run_id, len(runs) + 1)
            place = f"as a steer at index {message.index}" if message.steered else "as its turn"
            self._stage.print(
                "  ",
                views.styled(message.state, 11),
                f"{views.preview(message.content):<35}",
                (f"run {run}, {place}", "dim"),
            )
        self._stage.print()
        self._stage.print("Steer it yourself with ", ("steerq demo --web", "bold"), ".")
