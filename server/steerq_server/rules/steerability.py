"""Whether the live run can take a steer."""

from steerq.v1 import session_pb2
from steerq.v1.message_pb2 import Payload
from steerq.v1.session_pb2 import Run
from steerq_server.rules import limits
from steerq_server.rules.entry import STEERING
from steerq_server.rules.errors import Refusal
from steerq_server.rules.session import Session


def is_too_long(payload: Payload) -> bool:
    return len(payload.content) > limits.STEER_CODE_POINTS


def check_steer_length(payload: Payload) -> None:
    if is_too_long(payload):
        length, limit = len(payload.content), limits.STEER_CODE_POINTS
        raise Refusal(
            "STEER_TOO_LONG",
            f"The steer has {length:,} characters; the limit is {limit:,}. Enqueue it instead.",
            limit=limit,
            actual=length,
        )


def obstacle(
    session: Session, payload: Payload, run_id: str, *, new: bool = True
) -> Refusal | None:
    """The first reason why the steer cannot go to the live run, in the documented order."""
    run = session.run
    if not run or run.state in (session_pb2.RUN_STATE_CLOSING, session_pb2.RUN_STATE_STOPPING):
        return Refusal("NO_ACTIVE_RUN", "No run is taking steers. Enqueue the message instead.")
    if refusal := replaced(session, run_id):
        return refusal
    if run.state == session_pb2.RUN_STATE_PAUSED:
        return Refusal("RUN_PAUSED", "The run is waiting for a person. Answer it first.")
    if refusal := unsupported(run, payload):
        return refusal
    if new and session.count(STEERING) >= limits.WAITING_STEERS:
        return steer_queue_full(limits.WAITING_STEERS, "steers")
    return None


def replaced(session: Session, run_id: str) -> Refusal | None:
    if run_id and session.run and session.run.id != run_id:
        return Refusal("RUN_REPLACED", "Another run is live now.", run_id=session.run.id)
    return None


def unsupported(run: Run, payload: Payload) -> Refusal | None:
    if not run.capabilities.steers:
        return Refusal("STEER_UNSUPPORTED", "The run does not take steers.")
    if payload.attachments and not run.capabilities.attachments:
        return Refusal("STEER_UNSUPPORTED", "The run does not take steers with attachments.")
    return None


def steer_queue_full(limit: int, what: str) -> Refusal:
    return Refusal("STEER_QUEUE_FULL", f"{limit} {what} are waiting already.", limit=limit)
