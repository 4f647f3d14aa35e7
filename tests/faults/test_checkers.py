"""The checkers pass a sound history, and each fails on one that is damaged in its own way."""

import pytest

from tests.faults.checkers import CHECKERS
from tests.faults.history import (
    Event,
    History,
    Probe,
    Reading,
    Request,
    RunState,
    Seen,
    Step,
    Stored,
)

A, B, S, T = (Seen(each, "queued") for each in "ABST")


def _as(message, state, run=None, attempt=0):
    return message._replace(state=state, run=run, attempt=attempt)


@pytest.fixture
def history():
    """A and B are queued. Run r1 takes A and is lost. r2 takes A and steers S and T. r3 takes B."""
    folded = A._replace(version=2, digest=2)
    a1, a2, b1 = (
        _as(folded, "claimed", "r1", 1),
        _as(folded, "claimed", "r2", 2),
        _as(B, "claimed", "r3", 1),
    )
    s0, t0 = (_as(each, "steering", "r2") for each in (S, T))
    s1, t1 = (_as(each, "claimed", "r2", 1) for each in (S, T))
    a, b, s, t = (each._replace(state="delivered") for each in (a2, b1, s1, t1))
    events = [
        Event(0, "snapshot"),
        Event(1, "session_configured"),
        Event(2, "message_queued", (A,)),
        Event(3, "message_folded", (folded,)),
        Event(4, "message_queued", (B,)),
        Event(5, "run_started", (a1,), RunState("r1", "running")),
        Event(
            6,
            "run_ended",
            (_as(folded, "queued", None, 1),),
            RunState("r1", "ended", "lost"),
            ("A",),
        ),
        Event(7, "run_started", (a2,), RunState("r2", "running")),
        Event(8, "steer_accepted", (s0,)),
        Event(9, "steer_accepted", (t0,)),
        Event(10, "steer_claimed", (s1, t1)),
        Event(11, "steer_applied", (s, t)),
        Event(12, "session_configured"),
        Event(13, "run_ended", (a,), RunState("r2", "ended", "completed")),
        Event(14, "run_started", (b1,), RunState("r3", "running")),
        Event(15, "run_ended", (b,), RunState("r3", "ended", "completed")),
    ]
    events = [each._replace(time=each.revision) for each in events]  # One a second.
    return History(
        "chat",
        requests=[
            Request("a1", "alice", "enqueue", 2.1, revision=2, message=A),
            Request("a2", "alice", "enqueue", 3.1, revision=3, message=folded),
            Request("b", "bob", "enqueue", 4.1, revision=4, message=B),
            Request("s", "bob", "steer", 8.1, revision=8, message=s0),
            Request("t", "bob", "steer", 9.1, revision=9, message=t0),
            Request("b", "bob", "enqueue", 15.1, revision=4, message=B),
        ],
        events=events,
        guest_events=[Event(4, "snapshot", (folded, B)), *events[5:12]],
        readings=[Reading(4.5, 4, (folded, B))],
        steps=[
            Step("r1", "turn", 5.1, 5.1, (a1,)),
            Step("r2", "turn", 7.1, 7.1, (a2,)),
            Step("r2", "pull", 7.5, 8.5, exhaustive=True),
            Step("r2", "pull", 9.9, 10.1, (s1, t1), exhaustive=True),
            Step("r2", "saved", 9.9, 11.1, (s1, t1)),
            Step("r2", "finished", 13.1, 13.1, outcome="completed"),
            Step("r3", "turn", 14.1, 14.1, (b1,)),
        ],
        probes=[
            Probe("stranger", "status", "PERMISSION_DENIED"),
            Probe("foreigner", "status", "nothing"),
            Probe("impostor", "pull", "NOT_RUN_HOLDER"),
        ],
        stored=[
            Stored(a, "alice", ["a1", "a2"], ["a1", "a2"]),
            *(Stored(each, "bob", [each.id.lower()], [each.id.lower()]) for each in (b, s, t)),
        ],
        revision=15,
        closed_at=16,
    )


def change(items, index, **fields):
    items[index] = items[index]._replace(**fields)


def change_message(items, index, **fields):
    first, *rest = items[index].messages
    change(items, index, messages=(first._replace(**fields), *rest))


def delay_from(history, revision, seconds):
    for event in history.events[revision:]:
        change(history.events, event.revision, time=event.time + seconds)
    history.closed_at += seconds


def end_after(history, revision):
    del history.events[revision + 1 :]
    history.closed_at = 100


DAMAGES = {
    "durable": {
        "a reply's revision is lost": lambda h: change(h.requests, 4, revision=16),
        "a reply's revision holds something else": lambda h: change(h.requests, 1, message=A),
        "a cancel was answered but not stored": lambda h: h.requests.append(
            Request("c", "bob", "cancel", 5, message=_as(B, "cancelled"))
        ),
        "a read is older than a reply": lambda h: h.readings.append(Reading(4.5, 2, (A,))),
        "a hand-out was not stored": lambda h: change_message(h.steps, 6, attempt=2),
        "a finish was not stored": lambda h: change(h.steps, 5, run="r1"),
        "a watcher was ahead of the database": lambda h: h.guest_events.append(Event(3, "reset")),
    },
    "accounted": {
        "a message is not listed": lambda h: h.stored.pop(),
        "a fold loses text": lambda h: h.stored[0].words.pop(),
        "a fold loses a request id": lambda h: h.stored[0].request_ids.pop(),
        "a status omits a message": lambda h: change(h.readings, 0, messages=(B,)),
        "a message is in two states": lambda h: h.stored.append(Stored(B, "bob", [], [])),
        "a cancelled message is handed out": lambda h: change_message(
            h.events, 6, state="cancelled"
        ),
        "a delivery reached no handler": lambda h: h.steps.pop(),
    },
    "once": {
        "a retry is stored too": lambda h: h.stored[1].words.append("b"),
        "a retry gets another reply": lambda h: change(h.requests, 5, revision=5),
        "an effect has no request": lambda h: h.events.append(Event(16, "queue_paused")),
        "an attempt is repeated": lambda h: change_message(h.events, 7, attempt=1),
        "a second hand-out has other content": lambda h: change_message(h.events, 7, digest=9),
        "a handler gets other content": lambda h: change_message(h.steps, 1, digest=9),
        "a delivered message is handed out": lambda h: change_message(
            h.events, 6, state="delivered"
        ),
        "a handler gets a steer twice": lambda h: h.steps.append(h.steps[3]),
        "a saved steer comes back": lambda h: change(h.steps, 5, came_back=("S",)),
    },
    "ordered": {
        "a sender's messages swap": lambda h: change(h.requests, 3, revision=10),
        "a fold goes in front": lambda h: h.stored[0].words.reverse(),
        "a lost turn is overtaken": lambda h: change_message(h.events, 7, id="B"),
        "a pull skips a steer": lambda h: change(h.events, 10, messages=h.events[10].messages[1:]),
        "a handler gets steers swapped": lambda h: change(
            h.steps, 3, messages=h.steps[3].messages[::-1]
        ),
    },
    "fenced": {
        "two runs are live": lambda h: change(h.events, 6, kind="messages_released", run=None),
        "a run id is reused": lambda h: change(h.events, 14, run=RunState("r1", "running")),
        "a lost run finishes": lambda h: change(h.events, 13, run=RunState("r1", "ended")),
        "a lost run claims a steer": lambda h: change_message(h.events, 10, run="r1"),
        "a lost run's handler gets a steer": lambda h: change(h.steps, 3, run="r1"),
        "two handlers get one run": lambda h: h.steps.append(Step("r2", "resumed", 9, 9)),
        "a runtime pulls without a hold": lambda h: change(h.probes, 2, result="success"),
    },
    "prompt": {
        "a steer waits for the pull after": lambda h: change(h.steps, 2, began=8.2),
        "a pull returns only some": lambda h: change(h.steps, 3, messages=h.steps[3].messages[:1]),
    },
    "unstuck": {
        "a turn comes late": lambda h: delay_from(h, 14, 60),
        "a turn never comes": lambda h: end_after(h, 13),
        "a dead worker's run never ends": lambda h: end_after(h, 5),
    },
    "gapless": {
        "an event is skipped": lambda h: h.guest_events.pop(3),
        "an event is repeated": lambda h: h.events.insert(1, h.events[1]),
        "a watcher is left behind": lambda h: h.events.pop(),
        "watchers disagree": lambda h: change(h.guest_events, 2, messages=()),
        "a snapshot omits a message": lambda h: change(h.guest_events, 0, messages=(B,)),
    },
    "private": {
        "a stranger reads": lambda h: change(h.probes, 0, result="success"),
        "another tenant reads": lambda h: change(h.probes, 1, result="success"),
        "a stranger learns of a message": lambda h: change(
            h.probes, 0, result="MESSAGE_NOT_WAITING"
        ),
        "a refused message is stored": lambda h: h.stored[0].words.append("intrusion"),
        "a removed member goes on watching": lambda h: h.guest_events.append(h.events[12]),
    },
}


def broken(history):
    return {checker.__name__ for checker in CHECKERS if list(checker(history))}


def test_a_sound_history_breaks_no_promise(history):
    assert broken(history) == set()


@pytest.mark.parametrize(
    ("promise", "damage"),
    [(each.__name__, damage) for each in CHECKERS for damage in DAMAGES[each.__name__]],
)
def test_a_checker_notices(history, promise, damage):
    DAMAGES[promise][damage](history)
    assert promise in broken(history)


def test_time_without_a_database_is_not_counted_as_stuck(history):
    delay_from(history, 14, 60)
    history.outages.append((14, 70))
    assert "unstuck" not in broken(history)


def test_a_steer_that_was_withdrawn_need_not_be_pulled(history):
    change(history.steps, 3, messages=history.steps[3].messages[:1])
    history.events[10] = Event(10, "message_cancelled", (_as(T, "cancelled"),), time=9.5)
    assert "prompt" not in broken(history)


def test_a_reset_is_not_a_gap(history):
    history.guest_events[1:4] = [Event(7, "reset")]
    assert "gapless" not in broken(history)
