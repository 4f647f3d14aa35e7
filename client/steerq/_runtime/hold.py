"""What this process knows of one run that it holds."""

from collections import deque
from collections.abc import Callable, Iterable

import grpc

from steerq._errors import RunStopped, SteerqError, refusal
from steerq._transport import Signal
from steerq.v1 import frames_pb2, message_pb2, session_pb2


class Hold:
    def __init__(self, session_id: str, run_id: str, hold_id: str, changed: Signal) -> None:
        self.session_id = session_id
        self.run_id = run_id
        self.hold_id = hold_id
        self.changed = changed
        self.run = session_pb2.Run()
        self.ending: session_pb2.RunEnding | None = None
        self.resumed = False

        self.turn: list[message_pb2.Message] = []
        self.inbox: deque[message_pb2.Message] = deque()
        """Claimed steers that no pull has returned yet."""
        self.awaited_pull = 0
        """The frame number of the pull that a caller is waiting for, if there is one."""
        self.unsaved: dict[str, frames_pb2.Handout] = {}
        self._seen: set[tuple[str, int]] = set()
        self.steers_waiting = False
        self.preempt = False
        self.steers_received = 0
        self.preempts_received = 0

        self.pausing = False
        self.paused = False
        self.stop: tuple[str, str] | None = None
        """The message and reason of why the handler must stop."""
        self.on_stop: Callable[[], None] | None = None
        self.raises_on_stop = False
        self.told_of_stop = False
        self.abandoned = False
        """This process gave the run up, so it ends as abandoned whatever its handler does."""
        self.finished = False
        """There is nothing left to finish: the finish is on its way, or the run is not ours."""
        self.failure: SteerqError | None = None
        """The service will not have this client back, and the run's caller should know."""

    @property
    def key(self) -> tuple[str, str]:
        return self.session_id, self.run_id

    @property
    def over(self) -> bool:
        """The handler gets no more steers."""
        return self.stop is not None or self.finished

    @property
    def has_steer(self) -> bool:
        """A pull would return one."""
        return self.steers_waiting or bool(self.inbox)

    @property
    def has_preempt(self) -> bool:
        return self.preempt or any(each.preempt for each in self.inbox)

    def receive(self, messages: Iterable[message_pb2.Message], *, first: bool = False) -> None:
        """Takes in what a reply hands out. An attach repeats what is unconfirmed: skip that."""
        for message in messages:
            if (key := (message.id, message.attempt)) in self._seen:
                continue
            self._seen.add(key)
            if message.state == message_pb2.MESSAGE_STATE_INJECTED:
                index = message.index if message.HasField("index") else None
                self.unsaved[message.id] = frames_pb2.Handout(
                    message_id=message.id, attempt=message.attempt, index=index
                )
            elif first and not message.boundary:
                self.turn.append(message)
            else:
                self.inbox.append(message)
                self.steers_received += 1
                self.preempts_received += message.preempt

    def forget(self, handouts: Iterable[frames_pb2.Handout]) -> None:
        """The service has settled these, so no attach will repeat them."""
        for each in handouts:
            self._seen.discard((each.message_id, each.attempt))

    def take(self, limit: int, max_bytes: int) -> list[message_pb2.Message]:
        taken: list[message_pb2.Message] = []
        size = 0
        while self.inbox and not (limit and len(taken) == limit):
            if max_bytes:
                size += self.inbox[0].payload.ByteSize()
                if taken and size > max_bytes:
                    break
            taken.append(self.inbox.popleft())
        return taken

    def give_back(self) -> list[frames_pb2.Handout]:
        """Empties the inbox for a release, so that its steers do not overtake released ones."""
        return [
            frames_pb2.Handout(message_id=each.id, attempt=each.attempt) for each in self.take(0, 0)
        ]

    def let_go(self) -> None:
        """The run is paused, which released its claimed steers."""
        self.pausing, self.paused = False, True
        self.inbox.clear()
        self.steers_waiting = self.preempt = False

    def halt(self, message: str, reason: str) -> None:
        """Tells the handler to stop. The first cause stands."""
        if self.stop is None:
            self.stop = message, reason
            if self.on_stop:
                self.on_stop()
        self.changed.notify()

    def abandon(self, message: str, reason: str) -> None:
        if not self.finished:
            self.abandoned = True
            self.halt(message, reason)

    def may_go_on(self) -> bool:
        if self.over:
            if self.raises_on_stop:
                raise self.tell_of_stop()
            return False
        self.check_not_paused()
        return True

    def check_not_paused(self) -> None:
        if self.paused:
            raise refusal(
                "The run is paused. Resume it first.",
                "RUN_PAUSED",
                grpc.StatusCode.FAILED_PRECONDITION,
            )

    def tell_of_stop(self) -> RunStopped:
        self.told_of_stop = True
        return self.stopped_error()

    def stopped_error(self) -> RunStopped:
        message, reason = self.stop or ("The run is over.", "RUN_ENDED")
        return RunStopped(
            message, reason, grpc.StatusCode.FAILED_PRECONDITION, {"run_id": self.run_id}
        )
