"""A model of who is next, worked out from what happened and not from the server's positions."""

from collections import defaultdict
from itertools import count


class Lines:
    def __init__(self, reorders):
        self._reorders = reorders  # The order that was asked for, by the revision that made it.
        self._queue = []
        self._steers = set()
        self._joined = defaultdict(int)  # When each message joined the live run.
        self._clock = count()

    @staticmethod
    def claimed_by(event, before):
        if event.kind not in ("run_started", "steer_claimed"):
            return {}
        return {each.id: each for each in event.messages if each.id in before}

    def due(self, event, before, wanted):
        """The ids that this start or pull should hand out, in order."""
        runnable = [each for each in self._queue if not before[each].held]
        if event.kind == "run_started":
            # Ids sort in the order of admission.
            return sorted(each for each in self._queue if before[each].send_now) or runnable[:1]
        return [*sorted(self._steers, key=lambda each: self._joined[each]), *runnable][:wanted]

    def apply(self, event, before):
        if event.kind == "queue_reordered":
            self._reorder(event, before)
        if claimed := self.claimed_by(event, before):
            for message_id in self.due(event, before, len(claimed)):
                if message_id not in self._steers:
                    self._joined[message_id] = next(self._clock)
        returning = []
        for message in event.messages:
            old = before.get(message.id)
            was = old and old.state
            if was == message.state:
                continue
            if was == "queued":
                self._queue.remove(message.id)
            self._steers.discard(message.id)
            if message.state == "steering":
                self._steers.add(message.id)
                if was in (None, "queued"):  # A released steer keeps its place.
                    self._joined[message.id] = next(self._clock)
            elif message.state == "queued" and (not was or event.kind == "steer_demoted"):
                self._queue.append(message.id)
            elif message.state == "queued":
                returning.append(message.id)
        if returning:
            returning.sort(key=lambda each: (each not in event.sent_back, self._joined[each]))
            self._queue[:0] = returning

    def _reorder(self, event, before):
        asked = self._reorders.get(event.revision, ())
        if sorted(asked) == sorted(self._queue):
            self._queue = list(asked)
        else:  # An attempt that was held up took effect after its retry was refused.
            now = before | {each.id: each for each in event.messages}
            self._queue.sort(key=lambda each: now[each].position)
