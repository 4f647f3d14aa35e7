"""One runtime's stream: its frames become commands, and its sessions' changes become pushes."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from steerq.v1 import frames_pb2
from steerq.v1.frames_pb2 import OfferFrame, RuntimeFrame, ServiceFrame
from steerq.v1.session_pb2 import RUN_STATE_STOPPING
from steerq_server.engine.backlog import Result
from steerq_server.engine.committer import Committer
from steerq_server.engine.dispatch import Dispatcher, Offer
from steerq_server.engine.followers import Followers
from steerq_server.engine.leases import Leases
from steerq_server.rules import delivery, limits, runs
from steerq_server.rules.callers import Principal
from steerq_server.rules.context import Key
from steerq_server.rules.entry import Entry, changed
from steerq_server.rules.errors import Refusal, invalid, over_limit, unavailable
from steerq_server.rules.expiry import LoseRun
from steerq_server.rules.frames import Frame, signals
from steerq_server.rules.session import Change, Hold, Session
from steerq_server.rules.validation import check_count, check_id

_COMMANDS: dict[str | None, type[Frame]] = {
    "start": runs.Start,
    "pull": delivery.Pull,
    "ack": delivery.Ack,
    "release": delivery.Release,
    "reject": delivery.Reject,
    "pause": runs.PauseRun,
    "resume": runs.ResumeHere,
    "attach": runs.Attach,
    "finish": runs.Finish,
}
_TAKES_HOLD = (runs.Start, runs.ResumeHere, runs.Attach)
_LETS_GO = (runs.PauseRun, runs.Finish)

# Past these, no more frames are read until replies have gone out.
_UNANSWERED_FRAMES = 2000
_UNANSWERED_BYTES = 8 * limits.MIB
# Past this, the runtime is not reading at all, and pushes would pile up for ever.
_UNSENT_FRAMES = 50_000
_POOLS = 1000


class Outgoing(NamedTuple):
    frame: ServiceFrame
    entries: Sequence[Entry] = ()


@dataclass(slots=True)
class _Told:
    """What the runtime has last been told of a run that it holds."""

    stopping: bool
    steers_waiting: bool
    preempt: bool


class RuntimeStream:
    def __init__(
        self,
        principal: Principal,
        committer: Committer,
        dispatcher: Dispatcher,
        followers: Followers,
        leases: Leases,
    ) -> None:
        self._principal = principal
        self._committer = committer
        self._dispatcher = dispatcher
        self._followers = followers
        self._leases = leases
        self._id = leases.open(self)
        self._held: dict[Key, dict[str, _Told]] = {}
        self._offers: dict[str, Offer] = {}
        self._outbox: list[Outgoing] = []
        self._offered = False
        self._unanswered = 0
        self._bytes_since_idle = 0
        self._failure: Refusal | None = None
        self._input_ended = False
        self._closed = False
        self._has_output = asyncio.Event()
        self._has_room = asyncio.Event()
        welcome = ServiceFrame()
        welcome.welcome.lease.FromTimedelta(leases.lease)
        self._send(welcome)

    # For the transport

    async def receive(self, frames: Sequence[RuntimeFrame], size: int) -> None:
        """Returns when there is room for more."""
        try:
            check_count("frames", frames, limits.BATCH_ITEMS)
        except Refusal as refusal:
            self.fail(refusal)
        self._bytes_since_idle += size
        for frame in frames:
            if self._failure:
                return
            self._unanswered += 1
            try:
                self._submit(frame)
            except Refusal as refusal:
                self._reply(frame, error=refusal.to_proto())
        while (
            self._unanswered + len(self._outbox) > _UNANSWERED_FRAMES
            or self._bytes_since_idle > _UNANSWERED_BYTES
        ):
            self._has_room.clear()
            await self._has_room.wait()

    def end_input(self) -> None:
        self._input_ended = True
        self._withdraw_all()
        self._has_output.set()

    async def outgoing(self) -> list[Outgoing]:
        """What there is to send; nothing once the stream is over. Raises what ended it."""
        while not self._outbox:
            if self._failure:
                raise self._failure
            if self._input_ended and not self._unanswered:
                return []
            self._has_output.clear()
            await self._has_output.wait()
        outbox, self._outbox = self._outbox, []
        if not self._unanswered:
            self._bytes_since_idle = 0
        self._has_room.set()
        return outbox

    def fail(self, refusal: Refusal) -> None:
        """Ends the stream, after what has been answered so far is sent."""
        if self._failure or self._closed:
            return
        self._failure = refusal
        self._withdraw_all()
        self._has_output.set()
        # Not left to `close`, which a runtime that does not read can put off for ever.
        self._leases.close(self._id, may_hold_runs=True)

    def close(self) -> None:
        self._closed = True
        self._withdraw_all()
        for key in self._held:
            self._followers.discard(key, self)
        for frame, _ in self._outbox:
            self._drop(frame)
        if not self._failure:
            may_hold_runs = self._held or self._offered or self._unanswered or self._outbox
            self._leases.close(self._id, may_hold_runs=bool(may_hold_runs))

    def _unavailable(self, refusal: Refusal) -> None:
        """A command may or may not have taken effect, and attaching on a new stream will tell."""
        if self._committer.is_closing:
            # The shutdown ends the stream, once the turns that are being committed have been sent.
            self._withdraw_all()
        else:
            self.fail(refusal)

    # Frames

    def _submit(self, frame: RuntimeFrame) -> None:
        kind = frame.WhichOneof("kind")
        if not frame.number:
            raise invalid("number", "must not be 0")
        if kind == "offer":
            self._offer(frame, frame.offer)
        elif kind in _COMMANDS:
            command = _COMMANDS[kind](self._principal, self._id, frame)
            self._committer.submit(command, partial(self._answered, command))
        else:
            raise invalid("kind", "is missing, or is one that this server does not know")

    def _answered(self, command: Frame, result: Result) -> None:
        if isinstance(result, Refusal):
            if result.reason == "UNAVAILABLE":
                self._unavailable(result)
            else:
                self._reply(command.frame, error=result.to_proto())
            return
        assert result.reply
        key, run_id = command.key, command.run_id
        if isinstance(command, _LETS_GO):
            self._let_go(key, run_id)
        elif isinstance(command, _TAKES_HOLD) or run_id in self._held.get(key, ()):
            self._hold(key, run_id, result.reply)
        self._reply(command.frame, result.entries, reply=result.reply)

    def _offer(self, frame: RuntimeFrame, request: OfferFrame) -> None:
        pool = check_id("pool", request.pool or "default")
        offer = self._offers.get(pool)
        reply = partial(self._reply, frame, reply=frames_pb2.Reply())
        if not request.slots:
            if offer:
                self._dispatcher.withdraw(self._offers.pop(pool), reply)
            else:
                reply()
            return
        hold = Hold(check_id("hold_id", request.hold_id), self._principal.subject, self._id)
        if (slots := request.slots + (offer.slots if offer else 0)) > limits.OFFERED_SLOTS:
            raise over_limit("slots", slots, limits.OFFERED_SLOTS, "in all")
        capabilities = changed(request.capabilities)
        if offer:
            offer.hold, offer.capabilities = hold, capabilities
        else:
            check_count("pools", [*self._offers, pool], _POOLS)
            offer = self._offers[pool] = Offer(
                self, self._principal.tenant, pool, hold, capabilities
            )
            self._dispatcher.join(offer)
        self._offered = True
        reply()
        self._dispatcher.add_slots(offer, request.slots)

    def _withdraw_all(self) -> None:
        while self._offers:
            self._dispatcher.withdraw(self._offers.popitem()[1])

    # Pushes

    def dispatched(self, command: runs.Dispatch, result: Result) -> None:
        if isinstance(result, Refusal):
            if result.reason == "UNAVAILABLE":
                self._unavailable(result)
            return
        assert result.reply
        run = result.reply.run
        # A turn carries no signals, so any that there are follow as pushes.
        self._hold(command.key, run.id, frames_pb2.Reply())
        turn = frames_pb2.TurnPush(
            run=run, pool=command.pool, hold_id=command.hold.id, resumed=run.id != command.run_id
        )
        self._send(
            ServiceFrame(session_id=command.key[1], run_id=run.id, turn=turn), result.entries
        )

    def observe(self, session: Session, changes: Sequence[Change]) -> None:
        for run_id, told in list(self._held[session.key].items()):
            run = session.run
            if not run or run.id != run_id or session.hold.stream != self._id:
                self._let_go(session.key, run_id)
                outcome = session.last_outcome if session.last_run_id == run_id else None
                self._push(session, run_id, ended={"outcome": outcome})
                continue
            waiting, preempt = signals(session)
            if run.state == RUN_STATE_STOPPING and not told.stopping:
                self._push(session, run_id, stop=frames_pb2.StopPush())
                told.stopping = True
            if waiting != told.steers_waiting:
                self._push(session, run_id, steers_waiting={"waiting": waiting})
            if preempt != told.preempt:
                self._push(session, run_id, preempt={"requested": preempt})
            told.steers_waiting, told.preempt = waiting, preempt

    def _hold(self, key: Key, run_id: str, reply: frames_pb2.Reply) -> None:
        if self._closed:
            return
        if key not in self._held:
            self._held[key] = {}
            self._followers.add(key, self)
        stopping = reply.state == RUN_STATE_STOPPING
        self._held[key][run_id] = _Told(stopping, reply.steers_waiting, reply.preempt)

    def _let_go(self, key: Key, run_id: str) -> None:
        held = self._held.get(key)
        if held and held.pop(run_id, None) and not held:
            del self._held[key]
            self._followers.discard(key, self)

    def _push(self, session: Session, run_id: str, **kind: Any) -> None:
        self._send(ServiceFrame(session_id=session.key[1], run_id=run_id, **kind))

    def _reply(self, to: RuntimeFrame, entries: Sequence[Entry] = (), **kind: Any) -> None:
        self._unanswered -= 1
        session_id, run_id = to.session_id[: limits.ID_BYTES], to.run_id[: limits.ID_BYTES]
        self._send(
            ServiceFrame(number=to.number, session_id=session_id, run_id=run_id, **kind), entries
        )

    def _send(self, frame: ServiceFrame, entries: Sequence[Entry] = ()) -> None:
        if self._closed or self._failure:
            self._drop(frame)
            return
        self._outbox.append(Outgoing(frame, entries))
        self._has_output.set()
        if len(self._outbox) > _UNSENT_FRAMES:
            self.fail(unavailable("The runtime is not reading its stream."))

    def _drop(self, frame: ServiceFrame) -> None:
        """Nobody can attach to a turn that was never sent, so it need not wait out the lease."""
        if frame.HasField("turn"):
            self._committer.submit(LoseRun((self._principal.tenant, frame.session_id), self._id))
