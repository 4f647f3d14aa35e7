"""Asks an OpenAI-compatible moderator about users' text, outside any transaction."""

import asyncio
from collections.abc import Sequence
from typing import Any

import httpx
import structlog
from pydantic import BaseModel, Field, ValidationError

from steerq_server.engine.committer import Committer
from steerq_server.rules.command import Precheck, Request
from steerq_server.rules.context import Key
from steerq_server.rules.errors import Refusal, unavailable

log = structlog.get_logger()

_TIMEOUT = 10.0


class _Verdict(BaseModel):
    flagged: bool
    categories: dict[str, bool | None] = {}


class _Answer(BaseModel):
    results: list[_Verdict] = Field(min_length=1)


class Moderator:
    def __init__(self, url: str, key: str | None, model: str | None) -> None:
        endpoint = httpx.URL(url)
        path = endpoint.path.rstrip("/").removesuffix("/moderations")
        self._url = endpoint.copy_with(path=f"{path}/moderations")
        self._options = {"model": model} if model else {}
        headers = {"authorization": f"Bearer {key.strip()}"} if key else {}
        self._http = httpx.AsyncClient(headers=headers, timeout=None)

    async def review(self, requests: Sequence[Request[Any]], committer: Committer) -> None:
        """Gives a verdict to each that must not go ahead."""
        with_text = [each for each in requests if each.moderated_text.strip()]
        prechecks = await committer.execute_all([Precheck(each) for each in with_text])
        unseen: list[Request[Any]] = []
        replays: list[Request[Any]] = []
        for request, result in zip(with_text, prechecks, strict=True):
            if isinstance(result, Refusal):
                request.verdict = result
            else:
                (replays if result.replayed else unseen).append(request)
        verdicts = await asyncio.gather(*(self._ask(each.moderated_text) for each in unseen))
        for request, verdict in zip(unseen, verdicts, strict=True):
            request.verdict = verdict
        _keep_order(requests)
        for request in replays:  # A replay never reaches its verdict.
            request.verdict = unavailable("The request's first reply has just expired.")

    async def close(self) -> None:
        await self._http.aclose()

    async def _ask(self, text: str) -> Refusal | None:
        try:
            async with asyncio.timeout(_TIMEOUT):  # httpx's own limit is for each read.
                response = await self._http.post(self._url, json={"input": text, **self._options})
            answer = _Answer.model_validate_json(response.raise_for_status().content)
        except (httpx.HTTPError, TimeoutError, ValidationError) as error:
            # Neither the error's text nor the reply is logged, since they may quote the message.
            status = (
                error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
            )
            log.warning("the moderator gave no verdict", cause=type(error).__name__, status=status)
            problem = f"answered with status {status}" if status else "cannot be reached"
            return unavailable(f"The moderator {problem}, so the text was not accepted.")
        flagged = [each for each in answer.results if each.flagged]
        if not flagged:
            return None
        names = {name for each in flagged for name, hit in each.categories.items() if hit}
        return Refusal(
            "CONTENT_REJECTED",
            "The moderator flagged this text. Reword it.",
            categories=",".join(sorted(names))[:500],
        )


def _keep_order(requests: Sequence[Request[Any]]) -> None:
    """A request that will be sent again holds back those behind it in its session."""
    waiting: dict[Key, Refusal] = {}
    for request in requests:
        if not request.verdict:
            request.verdict = waiting.get(request.key)
        elif request.verdict.reason == "UNAVAILABLE":
            waiting[request.key] = request.verdict
