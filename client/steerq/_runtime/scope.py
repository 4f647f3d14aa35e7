"""A run from its beginning to its finish, around the code that handles it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from steerq._errors import RunFailed, RunStopped
from steerq._runtime.hold import Hold
from steerq._runtime.link import Link
from steerq._runtime.protocol import logger
from steerq._runtime.run import AsyncRun
from steerq._values import check_choice
from steerq._views.session import Capabilities
from steerq.v1 import frames_pb2 as pb
from steerq.v1 import session_pb2

OnStop = Literal["cancel", "signal"]
OnError = Literal["hold", "continue", "retry"]
AsyncHandler = Callable[[AsyncRun], Awaitable[object]]

_MAX_REASON_BYTES = 4096


class RunOptions(TypedDict, total=False):
    """The keyword arguments that `run`, `drain`, `serve` and `resume_run` share."""

    steerable: bool
    """The handler pulls steers. If not, they are queued instead. True by default."""
    attachments: bool
    """It can inject steers that have attachments. True by default."""
    preemption: bool
    """It can cut a model stream short. False by default."""
    on_stop: OnStop
    """By default a stop cancels the handler. With "signal" it watches `run.stopped` itself."""
    on_error: OnError
    """After an exception the run fails and the queue is held, or with "continue" runs on. With
    "retry" the run is abandoned instead, so its turn runs again, up to five times in all."""


@dataclass(frozen=True)
class Policy:
    capabilities: session_pb2.Capabilities
    on_stop: OnStop
    on_error: OnError


def check_handler(handler: object) -> None:
    """Checked before a turn is taken, since every turn that it was given would fail."""
    if not callable(handler):
        raise TypeError(f"The handler is a {type(handler).__name__}, not a function.")


def make_policy(
    handler: object = None,
    *,
    steerable: bool | None = None,
    attachments: bool | None = None,
    preemption: bool | None = None,
    on_stop: OnStop = "cancel",
    on_error: OnError = "hold",
) -> Policy:
    check_choice("on_stop", on_stop, get_args(OnStop))
    check_choice("on_error", on_error, get_args(OnError))
    default: Capabilities = getattr(handler, "steerq_capabilities", None) or Capabilities()
    capabilities = session_pb2.Capabilities(
        steers=default.steerable if steerable is None else steerable,
        attachments=default.attachments if attachments is None else attachments,
        preemption=default.preemption if preemption is None else preemption,
    )
    return Policy(capabilities, on_stop, on_error)


class RunScope:
    """Acknowledges the turn on entry, relays a stop, and finishes the run on exit."""

    def __init__(
        self,
        link: Link,
        hold: Hold,
        policy: Policy,
        opening: pb.StartFrame | pb.ResumeFrame | None = None,
        on_finishing: Callable[[Hold], None] = lambda _: None,
    ) -> None:
        self._link = link
        self._hold = hold
        self._policy = policy
        self._opening = opening
        self._on_finishing = on_finishing
        self._task: asyncio.Task[object] | None = None
        self._earlier_cancellations = 0
        self._cancelled = False

    @property
    def cut_off(self) -> bool:
        """The run was given up, because the service is out of reach or the client closed."""
        return self._hold.abandoned

    async def acquire(self) -> None:
        if opening := self._opening:
            self._opening = None
            kind = "start" if isinstance(opening, pb.StartFrame) else "resume"
            with self._link.lock:
                await self._link.acquire(self._hold, kind, opening)

    async def handle(self, handler: AsyncHandler) -> None:
        if self._hold.stop:
            # The turn was never acknowledged, so it goes back.
            await self._finish(None)
            return
        async with self as run:
            # A stop that raced the acknowledgement still lets the handler record its turn.
            if not (self._hold.finished or self._hold.abandoned):
                if not inspect.isawaitable(work := handler(run)):
                    raise TypeError(
                        "AsyncClient takes an async handler. For a plain one, use Client."
                    )
                await work

    async def __aenter__(self) -> AsyncRun:
        await self.acquire()
        link, hold = self._link, self._hold
        with link.lock:
            run = AsyncRun(link, hold)
            try:
                await run.ack(run.messages)
            except BaseException:
                link.protocol.finish(hold)
                raise
            hold.raises_on_stop = self._policy.on_stop == "cancel"
            if not link.transport.blocking and (task := asyncio.current_task()):
                self._task, self._earlier_cancellations = task, task.cancelling()
                if hold.raises_on_stop:
                    hold.on_stop = self.cancel
                    if hold.stop:
                        task.get_loop().call_soon(self.cancel)
        return run

    def cancel(self) -> None:
        """Cancels an async handler, once."""
        if self._task and not self._cancelled:
            self._cancelled = self._hold.told_of_stop = True
            self._task.cancel()

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> bool:
        task, self._task, self._hold.on_stop = self._task, None, None
        # As in asyncio.timeout: swallow our own cancellation, and nobody else's.
        only_ours = (
            task is not None and self._cancelled and task.uncancel() <= self._earlier_cancellations
        )
        if isinstance(error, asyncio.CancelledError):
            is_stop = only_ours
        else:
            is_stop = self._hold.stop is not None and _is_run_stopped(error)
        await self._finish(None if is_stop else error)
        if self._hold.failure and (is_stop or error is None):
            raise self._hold.failure
        return is_stop

    async def _finish(self, error: BaseException | None) -> None:
        link, hold, protocol = self._link, self._hold, self._link.protocol
        with link.lock:
            self._on_finishing(hold)
            if request := protocol.finish(hold, self._finish_frame(error)):
                # A process that is on its way out should not linger for an absent service.
                leaving = error is not None and not isinstance(error, Exception)
                await hold.changed.wait(
                    lambda: request.done or protocol.lapsed or (leaving and not protocol.open),
                    link.caller.timeout,
                )
                if not request.done:
                    logger.warning("Run %r will be finished when steerq is back.", hold.run_id)

    def _finish_frame(self, error: BaseException | None) -> pb.FinishFrame | None:
        if error is None:
            stopped = self._hold.stop is not None
            return pb.FinishFrame(
                outcome=session_pb2.RUN_OUTCOME_ABORTED
                if stopped
                else session_pb2.RUN_OUTCOME_COMPLETED
            )
        if self._policy.on_error == "retry" or not isinstance(error, Exception):
            return None
        reason = str(error) if isinstance(error, RunFailed) else type(error).__name__
        return pb.FinishFrame(
            outcome=session_pb2.RUN_OUTCOME_FAILED,
            reason=reason.encode(errors="replace")[:_MAX_REASON_BYTES].decode(errors="ignore"),
            continue_queue=self._policy.on_error == "continue",
        )


def _is_run_stopped(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(_is_run_stopped(each) for each in error.exceptions)
    return isinstance(error, RunStopped)
