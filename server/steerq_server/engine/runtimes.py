"""One runtime's stream: its frames become commands, and its sessions' changes become pushes."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from steerq.v1.frames_pb2 import OfferFrame, Reply, RuntimeFrame, ServiceFrame
from steerq.v1.steering_pb2 import ConnectResponse
from steerq_server.engine.backlog import Job, Result
from steerq_server.engine.committer import Committer
from steerq_server.engine.dispatch import Dispatcher, Offer
from steerq_server.engine.followers import Followers
from steerq_server.engine.held_run import HeldRun
from steerq_server.engine.leases import Leases
from steerq_server.rules import limits, runs
from steerq_server.rules.callers import Principal
from steerq_server.rules.context import Key
from steerq_server.rules.entry import Entry, copied
from steerq_server.rules.errors import Refusal, invalid, over_limit, unavailable
from steerq_server.rules.expiry import LoseRun
from steerq_server.rules.frames import Frame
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
        self.id = leases.open(self)
        self._held: dict[Key, dict[str, HeldRun]] = {}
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
        for held in self._held.values():
            for run in held.values():
                self._end_wait(run)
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
        self._leases.close(self.id, may_hold_runs=True)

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
            self._leases.close(self.id, may_hold_runs=bool(may_hold_runs))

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
            return
        command = command_for(self._principal, self.id, frame)
        if run := self._held_run(command.key, command.run_id):
            if run.waiting_pull:
                self._end_wait(run)
            if command.waits and run.is_quiet:
                # A copy, or it would keep all of its request in memory.
                frame.DiscardUnknownFields()
                command.frame, run.waiting_pull = copied(frame), command
                self._unanswered -= 1  # Any number may wait without holding up the stream.
                return
        self._committer.submit(command, partial(self._answered, command))

    def pull_for(self, session: Session) -> Job | None:
        """The pull that waits for the steers of a batch, for that batch to carry out too."""
        assert session.run
        run = self._held_run(session.key, session.run.id)
        return self._take_waiting_pull(run) if run else None

    def _end_wait(self, run: HeldRun) -> None:
        if job := self._take_waiting_pull(run):
            self._committer.submit(job.command, job.done)

    def _take_waiting_pull(self, run: HeldRun) -> Job | None:
        pull, run.waiting_pull = run.waiting_pull, None
        if not pull or self._failure or self._closed:
            return None
        self._unanswered += 1
        return Job(pull, partial(self._answered, pull))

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
            self._hold(key, run_id).note(reply)
        elif run := self._held_run(key, run_id):
            run.note(reply)
        self._reply(command.frame, result.entries).reply.CopyFrom(reply)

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
        hold = Hold(check_id("hold_id", request.hold_id), self._principal.subject, self.id)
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
        self._hold(command.key, run.id).note(Reply())
        turn = self._send(session_id, run.id, result.entries).turn
        turn.run.CopyFrom(run)
        turn.pool, turn.hold_id = command.pool, command.hold.id
        turn.resumed = run.id != command.run_id

    def observe(self, session: Session, changes: Sequence[Change]) -> None:
        for run_id, run in list(self._held[session.key].items()):
            if session.run and session.run.id == run_id and session.hold.stream == self.id:
                run.push_news(session, self._send)
                if run.waiting_pull and not run.is_quiet:
                    self._end_wait(run)
            else:
                ended = self._send(session.key[1], run_id).ended
                ended.SetInParent()
                if session.last_run_id == run_id:
                    ended.outcome = session.last_outcome
                self._let_go(session.key, run_id)

    def _held_run(self, key: Key, run_id: str) -> HeldRun | None:
        held = self._held.get(key)
        return held.get(run_id) if held else None

    def _hold(self, key: Key, run_id: str) -> HeldRun:
        if self._closed:
            return HeldRun()
        if key not in self._held:
            self._held[key] = {}
            self._followers.add(key, self)
        return self._held[key].setdefault(run_id, HeldRun())

    def _let_go(self, key: Key, run_id: str) -> None:
        if (held := self._held.get(key)) and (run := held.pop(run_id, None)):
            self._end_wait(run)
            if not held:
                del self._held[key]
                self._followers.discard(key, self)

    def _drop_turn(self, session_id: str) -> None:
        """Nobody can attach to a turn that was never sent, so it need not wait out the lease."""
        self._committer.submit(LoseRun((self._principal.tenant, session_id), self.id))

    # The outbox

    def _new_outbox(self) -> None:
        self._response = ConnectResponse()
        self._add_frame = self._response.frames.add
        self._unsent: list[Sequence[Entry]] = []

    def _reply(self, to: RuntimeFrame, entries: Sequence[Entry] = ()) -> ServiceFrame:
        self._unanswered -= 1
        frame = self._send(to.session_id[: limits.ID_BYTES], to.run_id[: limits.ID_BYTES], entries)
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
