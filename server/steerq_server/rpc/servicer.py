"""What the servicers share.

A servicer has a method for each RPC, which takes the principal and the request, and raises
`Refusal`. It knows no transport, so gRPC and HTTP serve the same one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import structlog
from google.protobuf.message import Message as Proto

from steerq_server.engine import metrics
from steerq_server.engine.backlog import Result
from steerq_server.engine.committer import database_unavailable
from steerq_server.engine.engine import Engine
from steerq_server.rpc.packing import Allowance
from steerq_server.rpc.transfer import Transfer
from steerq_server.rules import limits
from steerq_server.rules.admission import Admission
from steerq_server.rules.callers import Principal
from steerq_server.rules.command import Request
from steerq_server.rules.context import Key, Outcome
from steerq_server.rules.errors import Refusal, internal
from steerq_server.rules.validation import check_count, check_id
from steerq_server.store.database import Conflict, DatabaseLost

log = structlog.get_logger()

_P = TypeVar("_P", bound=Proto)


class Servicer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    async def mutate(self, command: Request[Any], response: _P) -> _P:
        results = await self.engine.request((command,))
        if isinstance(results[0], Refusal):
            raise results[0]
        if isinstance(command, Admission):
            metrics.count_admissions(results)
        _write_outcome(results[0], response, Allowance())
        return response

    async def admit_all(
        self,
        command_type: Callable[[Principal, Any], Request[Any]],
        principal: Principal,
        requests: Sequence[Any],
        response: _P,
    ) -> _P:
        check_count("requests", requests, limits.BATCH_ITEMS)
        commands = []
        malformed: list[Result | None] = []
        for request in requests:
            try:
                commands.append(command_type(principal, request))
                malformed.append(None)
            except Refusal as refusal:
                malformed.append(refusal.with_traceback(None))
        results = await self.engine.request(commands)
        metrics.count_admissions(results)

        decided, allowance = iter(results), Allowance()
        add = response.results.add  # type: ignore[attr-defined]
        for refusal_or_none in malformed:
            result = refusal_or_none or next(decided)
            if isinstance(result, Refusal):
                add(error=result.to_proto())
            else:
                _write_outcome(result, add().response, allowance)
        return response

    @contextmanager
    def transfer(self, principal: Principal, *, counted: bool = True) -> Iterator[Transfer]:
        """`counted` is whether it is one of the streams of which a token may have only so many."""
        transfer = Transfer()
        with self.engine.authenticator.stream(principal, transfer.fail, counted=counted):
            yield transfer


def _write_outcome(outcome: Outcome, response: Any, allowance: Allowance) -> None:
    """Responses name their fields as an outcome does, and a command sets only its own."""
    response.revision = outcome.revision
    if outcome.entries:
        if hasattr(response, "message"):
            allowance.write(outcome.entries[0], response.message)
        else:
            for entry in outcome.entries:
                allowance.write(entry, response.messages.add())
    if outcome.folded:
        response.folded = True
    if outcome.coalesced:
        response.coalesced = True
    if outcome.degraded:
        response.degraded = outcome.degraded
    if outcome.message_ids:
        response.message_ids.extend(outcome.message_ids)
    if outcome.stopped_run_id:
        response.stopped_run_id = outcome.stopped_run_id
    if outcome.config:
        response.config.CopyFrom(outcome.config)


def session_key(principal: Principal, session_id: str) -> Key:
    return principal.tenant, check_id("session_id", session_id)


def as_refusal(error: Exception, method: str) -> Refusal:
    """What a caller is told of anything that a servicer raises."""
    if isinstance(error, Refusal):
        # Its frames hold both it and the request, in a cycle that would outlast the call.
        return error.with_traceback(None)
    if isinstance(error, DatabaseLost | Conflict):
        return database_unavailable()
    log.error("a call failed", method=method, exc_info=error)
    return internal()
