"""One runtime's stream: its frames become commands, and its sessions' changes become pushes."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from steerq.v1.frames_pb2 import OfferFrame, Reply, RuntimeFrame, ServiceFrame
from steerq.v1.session_pb2 import RUN_STATE_STOPPING
from steerq.v1.steering_pb2 import ConnectResponse
from steerq_server.engine.backlog import Result
from steerq_server.engine.committer import Committer
from steerq_server.engine.dispatch import Dispatcher, Offer
from steerq_server.engine.followers import Followers
from steerq_server.engine.leases import Leases
from steerq_server.rules import limits, runs
from steerq_server.rules.callers import Principal
from steerq_server.rules.context import Key
from steerq_server.rules.entry import Entry, copied
from steerq_server.rules.errors import Refusal, invalid, over_limit, unavailable
from steerq_server.rules.expiry import LoseRun
from steerq_server.rules.frames import Frame, signals
from steerq_server.rules.protocol import command_for
from steerq_server.rules.session import Change, Hold, Session
from steerq_server.rules.validation import check_count, check_id

# Past these, no more frames are read until replies have gone out.
_UNANSWERED_FRAMES = 2000
_UNANSWERED_BYTES = 8 * limits.MIB
# Past this, the runtime is not reading at all, and pushes would pile up for ever.
_UNSENT_FRAMES = 50_000
_POOLS = 1000


class Outgoing(NamedTuple):
    """Frames that have yet to be given their messages."""

    response: ConnectResponse
    entries: list[Sequence[Entry]]  # For each frame.


@dataclass(slots=True)
class _Told:
    """What the runtime has last been told of a run that it holds."""

    revision: int = 0
    stopping: bool = False
    steers_waiting: bool = False
    preempt: bool = False

    def hear(self, reply: Reply) -> None:
        self.revision, self.stopping = reply.revision, reply.state == RUN_STATE_STOPPING
        self.steers_waiting, self.preempt = reply.steers_waiting, reply.preempt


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
        self._new_outbox()
        self._offered = False
        self._unanswered = 0
        self._bytes_since_idle = 0
        self._failure: Refusal | None = None
        self._input_ended = False
        self._closed = False
        self._has_output = asyncio.Event()
        self._has_room = asyncio.Event()
        self._send().welcome.lease.FromTimedelta(leases.lease)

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
                self._reply(frame).error.CopyFrom(refusal.to_proto())
        while (
            self._unanswered + len(self._unsent) > _UNANSWERED_FRAMES
            or self._bytes_since_idle > _UNANSWERED_BYTES
        ):
            self._has_room.clear()
            await self._has_room.wait()

    def end_input(self) -> None:
        self._input_ended = True
        self._withdraw_all()
        self._has_output.set()

    async def outgoing(self) -> Outgoing | None:
        """What there is to send; None once the stream is over. Raises what ended it."""
        while not self._unsent:
            if self._failure:
                raise self._failure
            if self._input_ended and not self._unanswered:
                return None
            self._has_output.clear()
            await self._has_output.wait()
        outbox = Outgoing(self._response, self._unsent)
        self._new_outbox()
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
        for frame in self._response.frames:
            if frame.HasField("turn"):
                self._drop_turn(frame.session_id)
        if not self._failure:
            may_hold_runs = self._held or self._offered or self._unanswered or self._unsent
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
        if not frame.number:
            raise invalid("number", "must not be 0")
        if frame.HasField("offer"):
            self._offer(frame, frame.offer)
        else:
            command = command_for(self._principal, self._id, frame)
            self._committer.submit(command, partial(self._answered, command))

    def _answered(self, command: Frame, result: Result) -> None:
        if isinstance(result, Refusal):
            if result.reason == "UNAVAILABLE":
                self._unavailable(result)
            else:
                self._reply(command.frame).error.CopyFrom(result.to_proto())
            return
        key, run_id, reply = command.key, command.run_id, result.reply
        assert reply
        if command.lets_go:
            self._let_go(key, run_id)
        elif command.takes_hold:
            self._hold(key, run_id).hear(reply)
        elif (held := self._held.get(key)) and (told := held.get(run_id)):
            told.hear(reply)
        frame = self._send(command.key[1], run_id, result.entries)
        frame.number = command.frame.number
        frame.reply.CopyFrom(reply)
        self._unanswered -= 1

    def _offer(self, frame: RuntimeFrame, request: OfferFrame) -> None:
        pool = check_id("pool", request.pool or "default")
        offer = self._offers.get(pool)

        def reply() -> None:
            self._reply(frame).reply.SetInParent()

        if not request.slots:
            if offer:
                self._dispatcher.withdraw(self._offers.pop(pool), reply)
            else:
                reply()
            return
        hold = Hold(check_id("hold_id", request.hold_id), self._principal.subject, self._id)
        if (slots := request.slots + (offer.slots if offer else 0)) > limits.OFFERED_SLOTS:
            raise over_limit("slots", slots, limits.OFFERED_SLOTS, "in all")
        capabilities = copied(request.capabilities)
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
        run, session_id = result.reply.run, command.key[1]
        if self._closed or self._failure:
            self._drop_turn(session_id)
            return
        # A turn carries no signals, so any that there are follow as pushes.
        self._hold(command.key, run.id)
        turn = self._send(session_id, run.id, result.entries).turn
        turn.run.CopyFrom(run)
        turn.pool, turn.hold_id = command.pool, command.hold.id
        turn.resumed = run.id != command.run_id

    def observe(self, session: Session, changes: Sequence[Change]) -> None:
        session_id, run = session.key[1], session.run
        for run_id, told in list(self._held[session.key].items()):
            if not run or run.id != run_id or session.hold.stream != self._id:
                self._let_go(session.key, run_id)
                ended = self._send(session_id, run_id).ended
                ended.SetInParent()
                if session.last_run_id == run_id:
                    ended.outcome = session.last_outcome
                continue
            if told.revision == session.revision:
                continue
            waiting, preempt = signals(session)
            if run.state == RUN_STATE_STOPPING and not told.stopping:
                self._send(session_id, run_id).stop.SetInParent()
                told.stopping = True
            if waiting != told.steers_waiting:
                self._send(session_id, run_id).steers_waiting.waiting = waiting
            if preempt != told.preempt:
                self._send(session_id, run_id).preempt.requested = preempt
            told.revision, told.steers_waiting, told.preempt = session.revision, waiting, preempt

    def _hold(self, key: Key, run_id: str) -> _Told:
        told = _Told()
        if not self._closed:
            if key not in self._held:
                self._held[key] = {}
                self._followers.add(key, self)
            self._held[key][run_id] = told
        return told

    def _let_go(self, key: Key, run_id: str) -> None:
        held = self._held.get(key)
        if held and held.pop(run_id, None) and not held:
            del self._held[key]
            self._followers.discard(key, self)

    def _drop_turn(self, session_id: str) -> None:
        """Nobody can attach to a turn that was never sent, so it need not wait out the lease."""
        self._committer.submit(LoseRun((self._principal.tenant, session_id), self._id))

    # The outbox

    def _new_outbox(self) -> None:
        self._response = ConnectResponse()
        self._add_frame = self._response.frames.add
        self._unsent: list[Sequence[Entry]] = []

    def _reply(self, to: RuntimeFrame) -> ServiceFrame:
        """For a frame whose ids may not have been checked."""
        self._unanswered -= 1
        frame = self._send(to.session_id[: limits.ID_BYTES], to.run_id[: limits.ID_BYTES])
        frame.number = to.number
        return frame

    def _send(
        self, session_id: str = "", run_id: str = "", entries: Sequence[Entry] = ()
    ) -> ServiceFrame:
        """The next frame, for the caller to give its kind."""
        if self._closed or self._failure:
            return ServiceFrame()
        if not self._unsent:
            self._has_output.set()
        elif len(self._unsent) >= _UNSENT_FRAMES:
            self.fail(unavailable("The runtime is not reading its stream."))
        self._unsent.append(entries)
        frame: ServiceFrame = self._add_frame()
        frame.session_id, frame.run_id = session_id, run_id
        return frame
