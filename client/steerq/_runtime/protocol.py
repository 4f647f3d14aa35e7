"""The Connect stream's rules, without I/O: what to send, and what each frame means."""

import itertools
import logging
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from steerq._errors import SteerqError, Unavailable, from_proto, too_large
from steerq._runtime.hold import Hold
from steerq._transport import Signal
from steerq.v1 import frames_pb2 as pb
from steerq.v1 import message_pb2, session_pb2, steering_pb2

logger = logging.getLogger("steerq")

_MAX_FRAMES = 500
_MAX_BYTES = 4 * 1024 * 1024
_MAX_SLOTS = 10_000
_NOT_RESENT = {"pull", "offer", "attach"}
_RUN_IS_GONE = {"RUN_ENDED", "NOT_RUN_HOLDER", "SESSION_DELETED"}


def new_hold_id() -> str:
    return secrets.token_urlsafe(16)


@dataclass(eq=False)
class Pool:
    """One `serve` call's slots, and the turns that it has yet to start."""

    name: str
    concurrency: int
    capabilities: session_pb2.Capabilities
    changed: Signal
    hold_id: str = field(default_factory=new_hold_id)
    offered: int = 0
    turns: deque[Hold] = field(default_factory=deque)
    busy: set[Hold] = field(default_factory=set)
    """The runs that take up a slot: their handlers have yet to return."""
    withdrawn: bool = False
    failure: SteerqError | None = None


@dataclass(eq=False, slots=True)
class Request:
    kind: str
    frame: pb.RuntimeFrame
    size: int
    owner: Hold | Pool
    done: bool = False
    answered: bool = False
    """False if it is done only because its stream ended."""
    error: SteerqError | None = None
    unwanted: bool = False
    """Whoever sent this start or resume has given up waiting."""


class Protocol:
    def __init__(self, new_signal: Callable[[], Signal]) -> None:
        self._new_signal = new_signal
        self.changed = new_signal()
        self.writable = new_signal()
        self.holds: dict[tuple[str, str], Hold] = {}
        self.pools: dict[str, Pool] = {}
        self.pending: dict[int, Request] = {}
        self.outbox: deque[Request] = deque()
        self.open = False
        """The stream's welcome has come, so frames may be written."""
        self.in_contact = False
        """The service is answering too, so the runs' leases are being renewed."""
        self.contacts = 0
        self.lapsed = False
        self.lease = 0.0
        self.generation = 0
        self._leaving = False
        self._unsent_offers: dict[Pool, Request] = {}
        self._numbers = itertools.count(1)
        self._parts: list[message_pb2.Message] = []

    @property
    def idle(self) -> bool:
        return not (self.holds or self.pools or self.pending)

    def send(self, owner: Hold | Pool, kind: str, body: Any) -> Request:
        frame = pb.RuntimeFrame()
        number = frame.number = next(self._numbers)
        getattr(frame, kind).CopyFrom(body)
        if isinstance(owner, Hold):
            frame.session_id, frame.run_id = owner.session_id, owner.run_id
        if (size := frame.ByteSize()) > _MAX_BYTES:
            raise too_large(kind, _MAX_BYTES, size, "bytes")
        request = self.pending[number] = Request(kind, frame, size, owner)
        if self.open:
            self.outbox.append(request)
            if len(self.outbox) == 1:
                self.writable.notify()
        return request

    def take_frames(self) -> steering_pb2.ConnectRequest:
        self._unsent_offers.clear()
        message = steering_pb2.ConnectRequest()
        add, size = message.frames.add, 0
        for _ in range(min(len(self.outbox), _MAX_FRAMES)):
            request = self.outbox.popleft()
            add().CopyFrom(request.frame)
            if (size := size + request.size) >= _MAX_BYTES // 2:
                break
        return message

    def finish(self, hold: Hold, frame: pb.FinishFrame | None = None) -> Request | None:
        """Ends the run, as abandoned unless told otherwise, if there is anything to end."""
        if hold.finished or hold.paused:
            return None
        hold.finished = True
        if frame is None or hold.abandoned:
            frame = pb.FinishFrame(outcome=session_pb2.RUN_OUTCOME_ABANDONED)
        hold.changed.notify()
        return self.send(hold, "finish", frame)

    def offer(self, pool: Pool) -> None:
        """Offers the pool's free slots, in one frame however many come free before it is sent."""
        slots = min(pool.concurrency - len(pool.busy), _MAX_SLOTS) - pool.offered
        if slots > 0 and self.open and not pool.withdrawn:
            pool.offered += slots
            if unsent := self._unsent_offers.get(pool):
                unsent.frame.offer.slots += slots
                return
            frame = pb.OfferFrame(
                pool=pool.name, slots=slots, capabilities=pool.capabilities, hold_id=pool.hold_id
            )
            self._unsent_offers[pool] = self.send(pool, "offer", frame)

    def withdraw(self, pool: Pool) -> Request | None:
        """Takes the pool's slots back. Turns may still come until that is answered."""
        pool.withdrawn = True
        return self.send(pool, "offer", pb.OfferFrame(pool=pool.name)) if self.open else None

    def leave(self) -> None:
        """Abandons every run, now and as it comes. Slots go first, or the turns would return."""
        self._leaving = True
        for pool in self.pools.values():
            self.withdraw(pool)
        for hold in self.holds.values():
            self._abandon(hold)

    def _abandon(self, hold: Hold) -> None:
        hold.abandon("The client has given the run up.", "RUN_ENDED")
        self.finish(hold)

    def receive(self, frame: pb.ServiceFrame) -> None:
        """Applies one frame. Raises Unavailable if the stream should be opened afresh."""
        if frame.more:
            self._parts.extend(frame.messages)
            return
        messages = frame.messages[:]
        if self._parts:
            messages, self._parts = self._parts + messages, []
        if number := frame.number:
            if request := self.pending.get(number):
                self._on_answer(request, frame, messages)
        elif (kind := frame.WhichOneof("kind")) == "welcome":
            self._on_welcome(frame.welcome)
        elif kind == "turn":
            self._on_turn(frame, messages)
        elif hold := self.holds.get((frame.session_id, frame.run_id)):
            if kind == "steers_waiting":
                hold.steers_waiting = frame.steers_waiting.waiting
            elif kind == "preempt":
                hold.preempt = frame.preempt.requested
            elif kind == "stop":
                _stop(hold)
            elif kind == "ended":
                hold.run.outcome = frame.ended.outcome
                self._lose(hold, "The run was ended, or has moved elsewhere.", "RUN_ENDED")
            hold.changed.notify()

    def _on_welcome(self, welcome: pb.WelcomePush) -> None:
        self.lease = welcome.lease.ToTimedelta().total_seconds()
        self.generation += 1
        self.open = True
        unanswered = list(self.pending.values())
        for hold in self.holds.values():
            self.send(hold, "attach", self._attach_frame(hold))
        for request in unanswered:
            if request.unwanted and isinstance(request.owner, Hold):
                # It must not begin a run now, but may have begun one that needs abandoning.
                request.frame.attach.CopyFrom(self._attach_frame(request.owner))
            elif request.kind in ("start", "resume"):
                getattr(request.frame, request.kind).generation = self.generation
            self.outbox.append(request)
        for hold in self.holds.values():
            if hold.abandoned:
                self.finish(hold)
        for pool in self.pools.values():
            self.offer(pool)
        self.writable.notify()
        if not self.holds:
            self._regain_contact()

    def _attach_frame(self, hold: Hold) -> pb.AttachFrame:
        return pb.AttachFrame(hold_id=hold.hold_id, generation=self.generation)

    def _on_turn(self, frame: pb.ServiceFrame, messages: list[message_pb2.Message]) -> None:
        turn = frame.turn
        hold = Hold(frame.session_id, frame.run_id, turn.hold_id, self._new_signal())
        hold.run, hold.resumed = turn.run, turn.resumed
        hold.receive(messages, first=True)
        self.holds[hold.key] = hold
        pool = self.pools.get(turn.pool)
        if self._leaving or pool is None or pool.hold_id != turn.hold_id:
            self._abandon(hold)
            return
        pool.offered -= 1
        pool.busy.add(hold)
        pool.turns.append(hold)
        pool.changed.notify()

    def _on_answer(
        self, request: Request, frame: pb.ServiceFrame, messages: list[message_pb2.Message]
    ) -> None:
        error = from_proto(frame.error) if frame.HasField("error") else None
        if isinstance(error, Unavailable):
            # Sending this frame again by itself would put it behind later ones.
            raise error
        if not self.in_contact:
            self._regain_contact()
        del self.pending[frame.number]
        request.done = request.answered = True
        request.error = error
        owner = request.owner
        if isinstance(owner, Pool):
            owner.failure = owner.failure or error
        elif error:
            self._on_refusal(request, owner, error)
        else:
            self._on_reply(request, owner, frame.reply, messages)
        owner.changed.notify()
        if not self.pending:
            self.changed.notify()

    def _on_reply(
        self, request: Request, hold: Hold, reply: pb.Reply, messages: list[message_pb2.Message]
    ) -> None:
        if reply.HasField("run"):
            hold.run = reply.run
        hold.steers_waiting, hold.preempt = reply.steers_waiting, reply.preempt
        match request.kind:
            case "pull" | "attach":
                hold.receive(messages)
            case "ack" if request.frame.ack.saved:
                hold.forget(request.frame.ack.messages)
            case "reject":
                hold.forget(request.frame.reject.messages)
            case "release":
                hold.forget(request.frame.release.messages)
                self._release_latecomers(hold)
            case "start" | "resume":
                hold.receive(messages, first=not hold.paused)
                hold.paused = False
                self.holds[hold.key] = hold
                if request.unwanted or self._leaving:
                    self._abandon(hold)
            case "pause":
                hold.let_go()
                self._drop(hold)
            case "finish":
                hold.ending = reply.ending
                self._drop(hold)
        if reply.state == session_pb2.RUN_STATE_STOPPING:
            _stop(hold)

    def _release_latecomers(self, hold: Hold) -> None:
        """A cancelled or lost pull may have been answered while the release was on its way."""
        being_returned = hold.awaited_pull and hold.awaited_pull not in self.pending
        if hold.inbox and not (being_returned or hold.finished or hold.pausing):
            self.send(hold, "release", pb.ReleaseFrame(messages=hold.give_back()))

    def _on_refusal(self, request: Request, hold: Hold, error: SteerqError) -> None:
        if request.kind in ("start", "resume"):
            return
        if error.reason == "NOT_RUN_HOLDER" and request.kind != "pause" and hold.pausing:
            pass  # The pause took effect and only its reply was lost. Its repeat will say so.
        elif error.reason == "RUN_STOPPING":
            _stop(hold)
        elif error.reason in _RUN_IS_GONE or request.kind == "attach":
            if outcome := error.metadata.get("outcome"):
                name = f"RUN_OUTCOME_{outcome.upper()}"
                hold.run.outcome = dict(session_pb2.RunOutcome.items()).get(name, hold.run.outcome)
            self._lose(hold, error.message, error.reason)
        elif request.kind == "finish":
            logger.error("Could not finish run %r: %s", hold.run_id, error)
            self._drop(hold)
        else:
            return
        request.error = None  # The hold now says what happened.

    def _lose(self, hold: Hold, message: str, reason: str) -> None:
        self._drop(hold)
        if not hold.finished:
            hold.finished = True
            hold.halt(message, reason)

    def _drop(self, hold: Hold) -> None:
        if self.holds.get(hold.key) is hold:
            del self.holds[hold.key]

    def _regain_contact(self) -> None:
        self.in_contact, self.lapsed = True, False
        self.contacts += 1
        self._notify_all()

    def disconnected(self) -> None:
        self.open = self.in_contact = False
        self.outbox.clear()
        self._unsent_offers.clear()
        self._parts = []
        for pool in self.pools.values():
            pool.offered = 0
        self._notify_all()
        for number, request in list(self.pending.items()):
            if request.kind in _NOT_RESENT:
                del self.pending[number]
                request.done = True
                request.owner.changed.notify()

    def lapse(self) -> None:
        """A whole lease has passed without contact, so the turns may be running elsewhere."""
        self.lapsed = True
        for hold in self.holds.values():
            hold.abandon("steerq has been out of reach for a whole lease.", "UNAVAILABLE")
        self._notify_all()

    def fail(self, error: SteerqError) -> None:
        """No stream will be opened again for anything that is under way."""
        for hold in list(self.holds.values()):
            if not hold.abandoned:
                hold.failure = error
            self._lose(hold, error.message, error.reason)
        for pool in self.pools.values():
            pool.failure = error
        for request in self.pending.values():
            request.done, request.error = True, error
        self._notify_all()
        self.pending.clear()
        self.pools.clear()

    def _notify_all(self) -> None:
        owners = {request.owner for request in self.pending.values()}
        owners.update(self.holds.values(), self.pools.values())
        for owner in owners:
            owner.changed.notify()
        self.changed.notify()
        self.writable.notify()


def _stop(hold: Hold) -> None:
    hold.halt("The run was stopped.", "RUN_STOPPING")
