"""A coding agent with a script in place of a model. Its loop is the one that a real agent has."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

import steerq


class Activity(NamedTuple):
    kind: Literal["turn", "tool", "tool_done", "steered", "answer", "stopped"]
    text: str


Observer = Callable[[Activity], Awaitable[None]]


class _Language(NamedTuple):
    name: str
    suffix: str
    test_command: str


_LANGUAGES = (
    _Language("Python", "py", "pytest"),
    _Language("TypeScript", "ts", "npm test"),
    _Language("JavaScript", "js", "npm test"),
    _Language("Rust", "rs", "cargo test"),
    _Language("Ruby", "rb", "rspec"),
)
# What a prompt is about, and the tools that it takes. The first that matches is used.
_PLANS = (
    (r"\btests\b", ("read {code}", "write {tests}", "write README.md", "run {test_command}")),
    (r"\bfix\b", ("read build.log", "read {code}", "edit {code}", "run {test_command}")),
    (r"", ("search the project", "write {code}", "run the linter", "run {test_command}")),
)


async def _unobserved(_: Activity) -> None:
    pass


async def work(
    client: steerq.AsyncClient,
    *,
    pool: str = "default",
    tool_seconds: float = 2.0,
    observe: Observer = _unobserved,
) -> None:
    """Takes the pool's turns until it is cancelled. Each is at least four slow tools."""
    languages: dict[str, _Language] = {}

    async def handler(run: steerq.AsyncRun) -> None:
        try:
            await _Turn(run, languages, tool_seconds, observe).work()
        except asyncio.CancelledError:
            await observe(Activity("stopped", ""))
            raise

    await client.serve(handler, pool=pool, grace=0)


class _Turn:
    def __init__(
        self,
        run: steerq.AsyncRun,
        languages: dict[str, _Language],
        tool_seconds: float,
        observe: Observer,
    ) -> None:
        self._run = run
        self._languages = languages
        self._tool_seconds = tool_seconds
        self._observe = observe
        self._history: list[str] = []

    @property
    def _language(self) -> _Language:
        return self._languages.get(self._run.session_id, _LANGUAGES[0])

    async def work(self) -> None:
        await self._read(self._run.messages, "turn")
        prompt = " ".join(self._history).lower()
        tools = list(next(plan for topic, plan in _PLANS if re.search(topic, prompt)))
        while tools:
            await self._call(tools.pop(0))
            # The boundary. The last pull is final, so no steer can slip in behind the answer.
            if steers := await self._run.pull(final=not tools):
                index, language = len(self._history), self._language
                await self._read(steers, "steered")
                await self._run.ack(steers, index=index)
                if self._language != language:
                    tools = ["write {code}", *(each for each in tools if each != "write {code}")]
                tools = tools or ["edit {code}"]
        await self._observe(Activity("answer", f"Done, in {self._language.name}."))

    async def _read(self, messages: list[steerq.Message], kind: Literal["turn", "steered"]) -> None:
        for message in messages:
            self._history.append(message.content)
            named = {each.name.lower(): each for each in _LANGUAGES}
            for word in re.findall(r"\w+", message.content.lower()):
                if word in named:
                    self._languages[self._run.session_id] = named[word]
                    break
            await self._observe(Activity(kind, message.content))

    async def _call(self, tool: str) -> None:
        language = self._language
        call = tool.format(
            code=f"app.{language.suffix}",
            tests=f"app_test.{language.suffix}",
            test_command=language.test_command,
        )
        await self._observe(Activity("tool", call))
        await asyncio.sleep(self._tool_seconds)
        self._history.append(call)
        await self._observe(Activity("tool_done", call))
