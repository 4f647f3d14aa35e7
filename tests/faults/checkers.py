"""One checker for each promise. Each yields the ways in which a history breaks it.

They share no code with the server. The first watcher's events give the order of things, and what
senders, workers, readers and the other watcher saw must agree with that order.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import accumulate, pairwise

from tests.faults.history import ADMISSIONS, OPEN, SENDERS
from tests.faults.lines import Lines

LONGEST_WAIT = 20.0
"""Seconds, with Postgres up, for which a ready session may go without a turn."""

_NEXT_STATES = {
    None: {"queued", "steering"},
    "queued": {"queued", "steering", "claimed", "delivered", "folded", "cancelled"},
    "steering": {"steering", "queued", "claimed", "parked", "delivered", "failed", "cancelled"},
    "claimed": OPEN | {"delivered", "failed", "cancelled"},
    "injected": OPEN - {"claimed"} | {"delivered", "failed", "cancelled"},
    "parked": {"queued", "cancelled", "returned", "expired"},
    "failed": {"queued", "cancelled"},
}
_EVENT_OF_OPERATION = {
    "edit": "message_edited",
    "cancel": "message_cancelled",
    "merge": "messages_merged",
    "promote": "message_promoted",
    "demote": "steer_demoted",
    "retry": "message_retried",
    "reorder": "queue_reordered",
    "clear": "queue_cleared",
    "pause": "queue_paused",
    "resume": "queue_resumed",
    "stop": "stop_requested",
    "approve": "run_resume_offered",
}
_WITHDRAWALS = {"message_cancelled", "queue_cleared", "steer_demoted"}


def durable(history):
    """A reply never rests on anything uncommitted."""
    replies = [each for each in history.requests if not each.refusal]
    numbered = sorted((each.answered_at, each.revision) for each in replies if each.revision)
    newest = [0, *accumulate((revision for _, revision in numbered), max)]
    if newest[-1] > history.revision:
        yield f"a reply named revision {newest[-1]}, but the session ends at {history.revision}"
    for reading in history.readings:
        known = newest[bisect_left(numbered, (reading.began,))]
        if reading.revision < known:
            yield f"revision {reading.revision} was read after {known} had been acknowledged"
    if any(each.kind == "reset" for each in history.events + history.guest_events):
        yield "a watcher was reset although nothing is past retention, so revisions were lost"

    promised, unnumbered = defaultdict(list), {}
    for reply in replies:
        if reply.message and reply.revision:
            promised[reply.revision].append(reply)
        elif reply.message:
            unnumbered[reply.message] = reply
    for revision, messages in history.states_at(promised):
        for reply in promised[revision]:
            if (stored := messages.get(reply.message.id)) != reply.message:
                yield f"{reply} was the reply, but that revision has {stored}"
    if unnumbered:
        recorded = {message for event in history.events for message in event.messages}
        for message in unnumbered.keys() - recorded:
            yield f"{unnumbered[message]} was the reply, but no revision has that"

    claimed = {(message.id, message.attempt) for _, message in history.claims()}
    for _, message in history.handouts():
        if (message.id, message.attempt) not in claimed:
            yield f"a worker was handed {message}, and no revision records that"
    outcomes = _outcomes(history)
    for step in history.steps:
        if step.kind == "finished" and outcomes.get(step.run) != step.outcome:
            yield f"{step.run} was finished as {step.outcome}, not {outcomes.get(step.run)}"


def accounted(history):
    """An accepted message is always in exactly one visible state. Nothing vanishes."""
    kept = _unmerged(history)
    words = {word for each in kept for word in each.words}
    request_ids = {request_id for each in kept for request_id in each.request_ids}
    for request in history.requests:
        admitted = request.operation in ADMISSIONS
        if not request.refusal and (admitted or request.operation == "edit"):
            if request.id not in words:
                yield f"the text of {request} is in no message"
            if admitted and request.id not in request_ids:
                yield f"{request} is in no message's request ids"

    outcomes, latest = _outcomes(history), {}
    received = {(step.run, message.id) for step, message in history.handouts()}
    for event, latest in history.replay():
        for message in event.messages:
            old = latest.get(message.id)
            if message.state not in _NEXT_STATES.get(old and old.state, ()):
                yield f"revision {event.revision} turned {old} into {message}"
            completed = message.state == "delivered" and outcomes.get(message.run) == "completed"
            if completed and (message.run, message.id) not in received:
                yield f"{message} counts as delivered, but its run's handler never got it"
    listed = Counter(each.message for each in history.stored)
    expected = Counter(latest.values())
    for message in (listed - expected) + (expected - listed):
        yield f"the events and the final listing disagree on {message}"
    yield from _disagreements(history, history.readings, "a status")


def once(history):
    """A retry takes effect once, and only an unconfirmed message is handed out again."""
    for word, count in Counter(word for each in _unmerged(history) for word in each.words).items():
        if count > 1:
            yield f"the text of request {word} is stored {count} times"
    answers, asked = {}, defaultdict(set)
    for request in history.requests:
        asked[request.operation].add(request.id)
        answer = request.revision, request.message
        if not request.refusal and answers.setdefault(request.id, answer) != answer:
            yield f"request {request.id} got both {answers[request.id]} and {answer}"
    kinds = Counter(event.kind for event in history.events)
    for operation, kind in _EVENT_OF_OPERATION.items():
        if kinds[kind] > len(asked[operation]):
            yield f"{len(asked[operation])} requests to {operation} made {kinds[kind]} events"

    confirmed = {
        each.id: event.revision
        for event in reversed(history.events)
        for each in event.messages
        if each.state == "delivered"
    }
    earlier = {}
    for event, message in history.claims():
        attempt, content = earlier.get(message.id, (0, message.digest))
        if (message.attempt, message.digest) != (attempt + 1, content):
            yield f"{message} was handed out after attempt {attempt}, with digest {content}"
        if confirmed.get(message.id, event.revision) < event.revision:
            yield f"{message} was handed out after its delivery"
        earlier[message.id] = message.attempt, content
    received = set()
    for _, message in history.handouts():
        if (message.id, message.attempt) in received:
            yield f"handlers got {message} twice"
        if message.id in earlier and message.digest != earlier[message.id][1]:
            yield f"a handler got {message} with other content than was first handed out"
        received.add((message.id, message.attempt))
    saved = {
        (step.run, each.id)
        for step in history.steps
        if step.kind == "saved"
        for each in step.messages
    }
    for step in history.steps:
        for message_id in step.came_back:
            if (step.run, message_id) in saved:
                yield f"{message_id} came back from {step.run}, which had saved it"


def ordered(history):
    """Messages are admitted in the order sent, and handed out in the order that the rules give."""
    admitted, last = {}, {}
    for request in history.requests:
        if request.operation in ADMISSIONS and not request.refusal and request.id not in admitted:
            if request.revision <= last.get(request.sender, 0):
                yield f"{request} was admitted ahead of its sender's previous message"
            admitted[request.id] = last[request.sender] = request.revision
    merged = {
        each.id
        for event in history.events
        if event.kind == "messages_merged"
        for each in event.messages
    }
    for stored in history.stored:
        revisions = [admitted[word] for word in stored.words if word in admitted]
        if stored.message.id not in merged and revisions != sorted(revisions):
            yield f"the parts of {stored.message.id} are not in the order of admission"

    lines = Lines({each.revision: each.order for each in history.requests if each.order})
    places = {}
    for event, before in history.replay():
        if claimed := lines.claimed_by(event, before):
            due = lines.due(event, before, len(claimed))
            if set(due) != claimed.keys():
                yield f"revision {event.revision} handed out {list(claimed)} when {due} were next"
            for message_id in due:
                if message_id in claimed:
                    places[message_id, claimed[message_id].attempt] = len(places)
        lines.apply(event, before)
    reached = {}
    for step, message in history.handouts():
        if (place := places.get((message.id, message.attempt))) is not None:
            if place < reached.get(step.run, 0):
                yield f"the handler of {step.run} got {message.id} after a later message"
            reached[step.run] = place


def fenced(history):
    """A session has at most one live run, and only its holder can pull, acknowledge or finish."""
    live, holders = None, Counter()
    for event in history.events:
        if event.kind == "run_started":
            if live or event.run.id in holders:
                yield f"{event.run.id} started while {live} was live, or started twice"
            live = event.run.id
        elif event.run and event.run.id != live:
            yield f"revision {event.revision} changed {event.run.id} while {live} was live"
        if event.kind in ("run_started", "run_resumed"):
            holders[event.run.id] += 1
        for message in event.messages:
            if message.state in ("claimed", "injected") and message.run != live:
                yield f"revision {event.revision} has {message} while {live} was live"
        if event.kind == "run_ended":
            live = None

    handlers = Counter(step.run for step in history.steps if step.kind in ("turn", "resumed"))
    for run in handlers - holders:
        yield f"{run} had {handlers[run]} handlers, but was given out {holders[run]} times"
    owners = {(message.id, message.attempt): message.run for _, message in history.claims()}
    for step, message in history.handouts():
        if owners.get((message.id, message.attempt), step.run) != step.run:
            yield f"the handler of {step.run} got {message.id}, which another run had claimed"
    for probe in history.probes:
        if probe.who == "impostor" and probe.result not in ("NOT_RUN_HOLDER", "RUN_ENDED"):
            yield f"a runtime that did not hold the run sent {probe.operation}: {probe.result}"


def prompt(history):
    """A steer whose reply came before a pull began is returned by that pull."""
    pulls, first_got, withdrawn = defaultdict(list), {}, defaultdict(list)
    for step in history.steps:
        if step.exhaustive:
            pulls[step.run].append((step.began, step.ended))
    for step, message in history.handouts():
        first_got.setdefault((step.run, message.id), step.began)
    for event in history.events:
        if event.kind in _WITHDRAWALS:
            for message in event.messages:
                withdrawn[message.id].append(event.time)

    for request in history.requests:
        steer = request.message
        if steer and steer.state == "steering":
            later = bisect_left(pulls[steer.run], (request.answered_at,))
            for began, ended in pulls[steer.run][later : later + 1]:
                returned = first_got.get((steer.run, steer.id), float("inf")) <= began
                if not returned and not any(time <= ended for time in withdrawn[steer.id]):
                    yield f"a pull that began at {began} missed {request}"


def unstuck(history):
    """A ready session gets a turn, and a run whose worker is gone ends."""

    def overdue(since, until):
        down = sum(max(min(end, until) - max(start, since), 0) for start, end in history.outages)
        return until - since - down > LONGEST_WAIT

    run, paused, ready_since = None, False, None
    runnable, urgent = set(), set()
    for event in history.events:
        for message in event.messages:
            queued = message.state == "queued"
            (runnable.add if queued and not message.held else runnable.discard)(message.id)
            (urgent.add if queued and message.send_now else urgent.discard)(message.id)
        if event.kind in ("queue_paused", "queue_resumed"):
            paused = event.kind == "queue_paused"
        if event.run:
            run = None if event.run.state == "ended" else event.run
        if run.resume_offered if run else urgent or (runnable and not paused):
            ready_since = ready_since or event.time
        elif ready_since:
            if overdue(ready_since, event.time):
                yield f"it was ready for {event.time - ready_since:.0f} s before {event.kind}"
            ready_since = None
    if ready_since and overdue(ready_since, history.closed_at):
        yield f"it was ready from {ready_since} and never got a turn"
    if run and overdue(history.events[-1].time, history.closed_at):
        yield f"{run} never ended"


def gapless(history):
    """A watcher sees every revision of a session once, in order, or is told of a reset."""
    for events in (history.events, history.guest_events):
        for before, after in pairwise(events):
            if after.revision != before.revision + 1 and after.kind != "reset":
                yield f"a watcher went from revision {before.revision} to {after.revision}"
    reached = history.events[-1].revision if history.events else 0
    if reached < history.revision:
        yield f"a watcher was left at revision {reached} of {history.revision}"
    if history.guest_events:
        by_revision = {event.revision: event for event in history.events}
        snapshot, *events = history.guest_events
        yield from _disagreements(history, [snapshot], "a snapshot")
        for event in events:
            if event.kind != "reset" and by_revision.get(event.revision, event) != event:
                yield f"one watcher saw {event}, and another {by_revision[event.revision]}"


def private(history):
    """Nobody reads or changes a session that is not theirs."""
    for probe in history.probes:
        if probe.who != "impostor" and probe.result not in ("PERMISSION_DENIED", "nothing"):
            yield f"the {probe.who}'s {probe.operation} gave {probe.result}"
    sent = {request.id for request in history.requests}
    for stored in history.stored:
        if stored.sender not in SENDERS or not sent.issuperset(stored.words):
            yield f"{stored.message.id} has text that no member sent to this session"
    # The first configuration lets the guest in, and the second removes it.
    configured = [each.revision for each in history.events if each.kind == "session_configured"]
    for event in history.guest_events:
        if len(configured) > 1 and event.revision >= configured[1]:
            yield f"a member removed at revision {configured[1]} saw {event.revision}"


CHECKERS = (durable, accounted, once, ordered, fenced, prompt, unstuck, gapless, private)


def _unmerged(history):
    return [each for each in history.stored if each.message.state != "folded"]


def _outcomes(history):
    return {each.run.id: each.run.outcome for each in history.events if each.kind == "run_ended"}


def _disagreements(history, views, name):
    """Each view of the open messages must be what the events add up to at its revision."""
    by_revision = defaultdict(list)
    for view in views:
        by_revision[view.revision].append(view)
    for revision, messages in history.states_at(by_revision):
        expected = sorted(each for each in messages.values() if each.state in OPEN)
        for view in by_revision[revision]:
            if sorted(view.messages) != expected:
                yield f"{name} at revision {revision} has {view.messages}, not {expected}"
