"""One session's life: its members talk, the queue drains, and what is stored is read back."""

import asyncio
import random
from contextlib import suppress
from itertools import count
from time import time

import steerq
from tests.faults import outsiders
from tests.faults.checkers import LONGEST_WAIT
from tests.faults.history import SENDERS, Event, History, Reading, Request, Seen, Stored

_GIVE_UP_AFTER = 3 * LONGEST_WAIT
_POLL_SECONDS = 0.3
_EDITS = {
    "edit": 4,
    "cancel": 3,
    "merge": 4,
    "promote": 3,
    "demote": 2,
    "retry": 2,
    "reorder": 2,
    "send_now": 1,
    "stop": 1,
    "clear": 0.5,
    "pause": 0.5,
}


class Conversation:
    """`clients` has a list of clients for each role. Any call may go through any of them."""

    def __init__(self, session, clients, seed, stop):
        self.history = History(session)
        self._clients = clients
        self._random = random.Random(f"{seed}/{session}")
        self._stop = stop
        self._numbers = count()
        self._sent = []

    async def flood(self):
        """Bursts from two senders, most of which fold."""
        await self._hold(lambda: [self._send_bursts(sender) for sender in SENDERS])

    async def chat(self):
        """Every way to send and to edit, among people who have no business there."""
        await self._hold(
            lambda: [
                *map(self._talk, SENDERS),
                self._edit(),
                self._visit(),
                outsiders.intrude(self.history, self._clients, self._random),
            ]
        )

    async def lone_message(self):
        await self._hold(lambda: [self._ask("alice", "enqueue", self._new_id(), text=True)])

    async def _hold(self, participants):
        history = self.history
        async with self._session("alice").watch() as watch, asyncio.TaskGroup() as group:
            watching = group.create_task(_record(watch, history.events))
            await self._session().configure(owner="alice", members=["bob", "guest"])
            await asyncio.gather(*participants())
            await self._repeat_some()
            await self._drain()
            await self._read_back()
            await _until(lambda: history.events and history.events[-1].revision >= history.revision)
            watching.cancel()
        history.events = [each for each in history.events if each.revision <= history.revision]

    def _session(self, user=None):
        client = self._random.choice(self._clients["service"])
        return client.session(self.history.session, user=user)

    def _new_id(self):
        return f"{next(self._numbers):x}"

    def _rounds(self, most):
        return (each for each in range(most) if not (each and self._stop.is_set()))

    # Sending

    async def _send_bursts(self, sender):
        for _ in self._rounds(10):
            ids = [self._new_id() for _ in range(self._random.randint(50, 150))]
            drafts = [{"content": each, "request_id": each} for each in ids]
            results = await self._session(sender).enqueue_many(drafts)
            now = time()
            for request_id, result in zip(ids, results, strict=True):
                self._note(request_id, sender, "enqueue", now, result)
            self._sent.append((sender, "enqueue", ids[0], (), {"text": True}))

    async def _talk(self, sender):
        dice = self._random
        for _ in self._rounds(25):
            await asyncio.sleep(dice.uniform(0, 0.2))
            operation = dice.choices(
                ("steer", "enqueue", "send", "append", "interrupt"), (10, 8, 2, 1, 0.5)
            )[0]
            options = {"text": True}
            if operation == "steer":
                options |= {"preempt": dice.random() < 0.2, "park": dice.random() < 0.2}
            elif operation == "enqueue" and dice.random() < 0.5:
                options["model"] = dice.choice("abc")  # Keeps it from folding.
            await self._ask_perhaps_twice(sender, operation, **options)

    async def _ask_perhaps_twice(self, user, operation, *arguments, **options):
        """A retry may race its first attempt, on another replica."""
        request_id = self._new_id()
        self._sent.append((user, operation, request_id, arguments, options))
        copies = range(2 if self._random.random() < 0.1 else 1)
        await asyncio.gather(
            *(self._ask(user, operation, request_id, *arguments, **options) for _ in copies)
        )

    async def _repeat_some(self):
        accepted = {each.id for each in self.history.requests if not each.refusal}
        sent = [each for each in self._sent if each[2] in accepted]
        for user, operation, request_id, arguments, options in sent[:: len(sent) // 3 + 1]:
            await self._ask(user, operation, request_id, *arguments, **options)

    async def _ask(self, user, operation, request_id, *arguments, text=False, **options):
        method = getattr(self._session(user), operation)
        if text:
            arguments = (request_id,)
        elif operation == "edit":  # It only adds, so no accepted text may ever go missing.
            arguments = (arguments[0], f"{arguments[0].content} {request_id}")
        try:
            result = await method(*arguments, request_id=request_id, **options)
        except steerq.SteerqError as error:
            result = error
        order = tuple(arguments[0]) if operation == "reorder" else ()
        self._note(request_id, user, operation, time(), result, order)

    def _note(self, request_id, user, operation, now, result, order=()):
        refusal = revision = message = None
        if isinstance(result, steerq.Sent):
            revision, message = result.revision, Seen.of(result.message)
        elif isinstance(result, steerq.Message):
            message = Seen.of(result)
        elif isinstance(result, steerq.Change):
            revision = result.revision
        elif isinstance(result, steerq.SteerqError):
            lost_a_race = isinstance(result, steerq.Conflict | steerq.QueueFull | steerq.NotFound)
            if not lost_a_race or result.reason == "REQUEST_ID_REUSED":
                raise result
            refusal = result.reason
        self.history.requests.append(
            Request(request_id, user, operation, now, refusal, revision, message, order)
        )

    # Editing

    async def _edit(self):
        dice = self._random
        for _ in self._rounds(20):
            await asyncio.sleep(dice.uniform(0, 0.2))
            status = await self._read()
            operation = dice.choices(list(_EDITS), _EDITS.values())[0]
            if dice.random() < 0.5:
                await self._unblock(status)
            if operation in ("stop", "clear", "pause"):
                await self._ask_perhaps_twice("bob", operation)
            elif operation == "reorder":
                order = dice.sample([each.id for each in status.queue], len(status.queue))
                await self._ask_perhaps_twice("bob", operation, order)
            elif targets := await self._targets(operation, status):
                target = dice.choice(targets)
                argument = [target] if operation == "send_now" else target
                await self._ask_perhaps_twice(target.queued_by, operation, argument)

    async def _targets(self, operation, status):
        match operation:
            case "retry":
                return await self._session().messages(state=("failed", "parked"))
            case "demote":
                return status.steers
            case "merge":
                pairs = zip(status.queue, status.queue[1:], strict=False)
                return [lower for upper, lower in pairs if upper.queued_by == lower.queued_by]
            case "send_now":
                return status.queue
        return status.queue + status.steers

    async def _unblock(self, status):
        """Does what the session is waiting for a person to do."""
        if (run := status.run) and run.state == "paused" and not run.resume_offered:
            await self._ask(None, "approve", self._new_id(), run.id)
        if status.paused or any(each.held for each in status.queue):
            await self._ask("bob", "resume", self._new_id())
        for sender in sorted({each.queued_by for each in status.parked}):
            await self._ask(sender, "claim_parked", self._new_id())

    # Watching and reading

    async def _visit(self):
        """A member joins late, watches, and is removed."""
        history, dice = self.history, self._random
        guest = dice.choice(self._clients["guest"]).session(history.session)
        await asyncio.sleep(dice.uniform(0, 1))
        async with guest.watch() as watch:
            watching = asyncio.create_task(_record(watch, history.guest_events))
            await asyncio.sleep(dice.uniform(0, 2))
            await self._session().configure(members=["bob"])
            await outsiders.pry(history, "former member", guest, dice)
            await asyncio.wait([watching], timeout=LONGEST_WAIT)
        await watching

    async def _read(self):
        began = time()
        status = await self._session().status()
        messages = tuple(map(Seen.of, status.messages))
        self.history.readings.append(Reading(began, status.revision, messages))
        return status

    async def _drain(self):
        revision = changed_at = 0
        while (status := await self._read()).run or status.messages:
            if status.revision != revision:
                revision, changed_at = status.revision, time()
            elif time() - changed_at > _GIVE_UP_AFTER:
                return
            await self._unblock(status)
            await asyncio.sleep(_POLL_SECONDS)

    async def _read_back(self):
        history, revision = self.history, self.history.readings[-1].revision
        while history.revision != revision:  # Until nothing changed during the listing.
            history.revision, history.closed_at = revision, time()
            messages = await self._session().messages()
            revision = (await self._read()).revision
        history.stored = [
            Stored(Seen.of(each), each.queued_by, each.request_ids, _words(each.content))
            for each in messages
        ]


def _words(content):
    return content.replace("---", "").split()


async def _record(watch, events):
    with suppress(steerq.PermissionDenied):
        async for event in watch:
            events.append(Event.of(event))


async def _until(condition):
    """Gives up quietly: the checkers say what is missing."""
    deadline = time() + _GIVE_UP_AFTER
    while not condition() and time() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS / 5)
