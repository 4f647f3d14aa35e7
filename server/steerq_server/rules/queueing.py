"""Changing the queue as a whole: Clear, Reorder, Pause and Resume."""

from steerq.v1 import queue_pb2, session_pb2
from steerq_server.rules.access import Action
from steerq_server.rules.command import Request
from steerq_server.rules.context import Context, Outcome
from steerq_server.rules.editing import queue_changed
from steerq_server.rules.endings import clear_waiting, release_held
from steerq_server.rules.entry import QUEUED
from steerq_server.rules.session import Session


class Clear(Request[queue_pb2.ClearRequest]):
    action = Action.CONTROL

    def decide(self, session: Session, context: Context) -> Outcome:
        cleared = clear_waiting(session)
        session.record(session_pb2.EVENT_KIND_QUEUE_CLEARED, context)
        return Outcome(session.revision, message_ids=cleared)


class Reorder(Request[queue_pb2.ReorderRequest]):
    action = Action.CONTROL

    def validate(self) -> None:
        self.size = self.request.ByteSize()

    def decide(self, session: Session, context: Context) -> Outcome:
        queue = session.listed(QUEUED)
        if sorted(self.request.message_ids) != sorted(entry.id for entry in queue):
            raise queue_changed()
        for place, message_id in zip(queue, self.request.message_ids, strict=True):
            if message_id != place.id:
                session.put(session.entries[message_id].but(position=place.head.position))
        session.record(session_pb2.EVENT_KIND_QUEUE_REORDERED, context)
        return Outcome(session.revision)


class Pause(Request[queue_pb2.PauseRequest]):
    action = Action.CONTROL

    def decide(self, session: Session, context: Context) -> Outcome:
        session.paused = True
        session.record(session_pb2.EVENT_KIND_QUEUE_PAUSED, context)
        return Outcome(session.revision)


class Resume(Request[queue_pb2.ResumeRequest]):
    action = Action.CONTROL

    def decide(self, session: Session, context: Context) -> Outcome:
        session.paused = False
        release_held(session)
        session.record(session_pb2.EVENT_KIND_QUEUE_RESUMED, context)
        return Outcome(session.revision)
