"""Messages into and out of the live run: Steer, Promote, Demote and ClaimParked."""

from steerq.v1 import queue_pb2, session_pb2, steering_pb2
from steerq.v1.steering_pb2 import URGENCY_INTERRUPT, URGENCY_PREEMPT, URGENCY_PREFERRED
from steerq_server.rules import limits
from steerq_server.rules.access import Action
from steerq_server.rules.admission import Admission, check_capacity
from steerq_server.rules.command import Request, wrong_state
from steerq_server.rules.context import Context, Outcome
from steerq_server.rules.editing import MessageRequest
from steerq_server.rules.entry import PARKED, QUEUED, RETURNED, STEERING, WAITING
from steerq_server.rules.session import Session
from steerq_server.rules.steerability import (
    check_steer_length,
    is_too_long,
    obstacle,
    replaced,
    steer_queue_full,
)
from steerq_server.rules.stopping import stop_for_send_now
from steerq_server.rules.validation import check_enum, check_optional_id


class Steer(Admission[steering_pb2.SteerRequest]):
    action = Action.STEER

    def validate(self) -> None:
        request = self.request
        check_enum("urgency", request.urgency, steering_pb2.Urgency.DESCRIPTOR)
        check_optional_id("run_id", request.run_id)
        self.accept(request.payload)
        if request.urgency == URGENCY_INTERRUPT:
            self.action = Action.INTERRUPT
        elif request.urgency != URGENCY_PREFERRED:
            check_steer_length(self.payload)
        elif self.caller.is_person:
            self.preference_of = self.caller.name

    def decide(self, session: Session, context: Context) -> Outcome:
        request = self.request
        if request.urgency == URGENCY_INTERRUPT:
            return self._interrupt(session, context)
        if request.urgency == URGENCY_PREFERRED and self._would_rather_queue(session, context):
            return self.enqueue(session, context)
        if refusal := obstacle(session, self.payload, request.run_id):
            if request.strict:
                raise refusal
            outcome = self.enqueue(session, context)
            outcome.degraded = refusal.number
            return outcome

        assert session.run
        config = self.adopt(session)
        entry = self.admit(
            session,
            context,
            self.claimed_payload(context),
            STEERING,
            steered=True,
            run_id=session.run.id,
            park=request.park,
            preempt=request.urgency == URGENCY_PREEMPT and session.run.capabilities.preemption,
        )
        session.record(session_pb2.EVENT_KIND_STEER_ACCEPTED, context, config=config)
        return Outcome(session.revision, (entry,))

    def _would_rather_queue(self, session: Session, context: Context) -> bool:
        prefers_queue = (self.key[0], self.preference_of) in context.prefer_queue
        return not session.run or prefers_queue or is_too_long(self.payload)

    def _interrupt(self, session: Session, context: Context) -> Outcome:
        if refusal := replaced(session, self.request.run_id):
            raise refusal
        waiting = sum(each.head.interrupt and each.head.send_now for each in session.scan(QUEUED))
        if waiting >= limits.WAITING_INTERRUPTS:
            raise steer_queue_full(limits.WAITING_INTERRUPTS, "interrupts")
        config = self.adopt(session)
        payload = self.claimed_payload(context)
        entry = self.admit(session, context, payload, QUEUED, send_now=True, interrupt=True)
        stopped_run_id = stop_for_send_now(session, context, config)
        return Outcome(session.revision, (entry,), stopped_run_id=stopped_run_id)


class Promote(MessageRequest[queue_pb2.PromoteRequest]):
    action = Action.CONTROL

    def validate(self) -> None:
        super().validate()
        check_optional_id("run_id", self.request.run_id)

    def decide(self, session: Session, context: Context) -> Outcome:
        entry = self.target(session, context)
        if entry.head.state not in WAITING:
            raise wrong_state(entry, "waiting")
        queued = entry.head.state == QUEUED
        check_steer_length(entry.payload)
        if refusal := obstacle(session, entry.payload, self.request.run_id, new=queued):
            raise refusal
        assert session.run
        if queued:
            entry = entry.but(
                state=STEERING,
                position=session.back(),
                steered=True,
                run_id=session.run.id,
                held=False,
                send_now=False,
            )
        if self.request.preempt and session.run.capabilities.preemption:
            entry = entry.but(preempt=True)
        session.put(entry)
        session.record(session_pb2.EVENT_KIND_MESSAGE_PROMOTED, context)
        return Outcome(session.revision, (entry,))


class Demote(MessageRequest[queue_pb2.DemoteRequest]):
    action = Action.CONTROL

    def decide(self, session: Session, context: Context) -> Outcome:
        entry = self.target(session, context)
        if entry.head.state != STEERING:
            raise wrong_state(entry, "steering")
        check_capacity(session, context)
        entry = session.put(entry.requeued(session.back()))
        session.record(session_pb2.EVENT_KIND_STEER_DEMOTED, context)
        return Outcome(session.revision, (entry,))


class ClaimParked(Request[steering_pb2.ClaimParkedRequest]):
    action = Action.REWORK

    def decide(self, session: Session, context: Context) -> Outcome:
        own = [entry for entry in session.scan(PARKED) if self.caller.sent(entry.head)]
        returned = [session.put(entry.closed(RETURNED)) for entry in own]
        if returned:
            session.record(session_pb2.EVENT_KIND_PARKED_RETURNED, context)
        return Outcome(session.revision, returned)
