import pytest

from steerq.v1 import queue_pb2, steering_pb2
from steerq.v1.message_pb2 import Actor
from steerq_server.rules import editing, limits, steering
from steerq_server.rules.frames import outcome_name
from tests.rules.driver import Driver, refused, texts


def expire_approval(chat):
    chat.frame("pause")
    chat.wait(limits.DAY)


END = {
    "completed": lambda chat: chat.finish("completed"),
    "aborted": lambda chat: chat.finish("aborted"),
    "replaced": lambda chat: chat.start(replace=True),
    "approval_expired": expire_approval,
    "failed": lambda chat: chat.finish("failed"),
    "abandoned": lambda chat: chat.finish("abandoned"),
    "lost": Driver.lose,
}
# For each outcome: an injected message, an unacknowledged turn, and whether the queue is held.
TABLE = {
    "completed": ("delivered", "delivered", False),
    "aborted": ("delivered", "sent_back", True),
    "replaced": ("delivered", "sent_back", True),
    "approval_expired": ("delivered", "sent_back", True),
    "failed": ("failed", "sent_back", True),
    "abandoned": ("sent_back", "sent_back", False),
    "lost": ("sent_back", "sent_back", False),
}


def busy(*, turn_acknowledged=True, park=False, **settings):
    """A run with a message in every state."""
    chat = Driver(**settings)
    chat.enqueue("turn")
    turn = chat.take_turn()
    chat.enqueue("queued")
    if turn_acknowledged:
        chat.ack(turn)
    chat.steer("injected", park=park)
    chat.ack(chat.pull())
    chat.steer("claimed", park=park)
    chat.pull()
    chat.steer("waiting", park=park)
    return chat


def last_ending(chat):
    """The outcome, and the list in which each text was reported."""
    event = next(each.event for each in reversed(chat.changes) if each.event.HasField("ending"))
    fates = {
        chat.messages[message_id].payload.content: field.name.removesuffix("_ids")
        for field, ids in event.ending.ListFields()
        for message_id in ids
    }
    return outcome_name(event.run.outcome), fates


@pytest.mark.parametrize("turn_acknowledged", [True, False])
@pytest.mark.parametrize("outcome", TABLE)
def test_each_ending_gives_each_message_its_fate(outcome, turn_acknowledged):
    injected, unacknowledged, held = TABLE[outcome]
    fates = {
        "turn": injected if turn_acknowledged else unacknowledged,
        "injected": injected,
        "claimed": "left_over",
        "waiting": "left_over",
    }
    chat = busy(turn_acknowledged=turn_acknowledged, max_per_session=1, auto_merge_enabled=True)
    END[outcome](chat)

    assert last_ending(chat) == (outcome, fates)
    back = [text for text, fate in fates.items() if fate in ("sent_back", "left_over")]
    assert chat.queue == [text + " (held)" * held for text in [*back, "queued"]]
    for text in fates.keys() - back:
        assert chat.state(text) == fates[text]
    assert chat.session.is_ready is not held


@pytest.mark.parametrize("outcome", TABLE)
def test_only_a_completed_run_releases_what_was_held_before_it(outcome):
    chat = Driver()
    chat.enqueue("old")
    chat.stop()
    chat.start()
    END[outcome](chat)
    assert chat.queue == ["old" if outcome == "completed" else "old (held)"]


@pytest.mark.parametrize("outcome", TABLE)
def test_a_saved_message_stays_delivered(outcome):
    chat = Driver()
    chat.enqueue("turn")
    chat.ack(chat.take_turn(), saved=True)
    END[outcome](chat)
    assert (chat.state("turn"), chat.queue) == ("delivered", [])


def test_a_failure_gives_its_reason_and_may_let_the_queue_run_on():
    chat = busy()
    chat.finish("failed", reason="Over quota", continue_queue=True)
    assert chat.queue == ["claimed", "waiting", "queued"]
    assert chat.head("turn").failure_reason == chat.last_event.run.failure_reason == "Over quota"


def test_what_goes_back_precedes_an_older_steer_that_is_left_over():
    chat = Driver()
    chat.start()
    chat.steer("skipped")
    chat.steer("injected")
    chat.ack(chat.pull()[1:])
    chat.lose()
    assert chat.queue == ["injected", "skipped"]


@pytest.mark.parametrize("reported", ["completed", "aborted", "failed", "abandoned"])
def test_a_stopping_run_ends_as_aborted_whatever_is_reported(reported):
    chat = busy()
    chat.stop()
    chat.finish(reported)
    assert last_ending(chat)[0] == "aborted"
    assert [chat.state("turn"), chat.state("injected")] == ["delivered", "delivered"]
    assert chat.queue == ["claimed (held)", "waiting (held)", "queued (held)"]


@pytest.mark.parametrize(
    "end",
    [
        lambda chat: chat.start(replace=True),
        lambda chat: (chat.stop(), chat.wait(limits.STOP_GRACE)),
        lambda chat: (chat.stop(), chat.lose()),
    ],
    ids=["replaced", "stop ran out", "lost while stopping"],
)
def test_steers_injected_by_a_holder_that_is_gone_are_left_over(end):
    chat = busy()
    chat.gone_streams.add("stream")
    end(chat)
    assert chat.state("turn") == "delivered"
    assert chat.queue == ["injected (held)", "claimed (held)", "waiting (held)", "queued (held)"]


def test_the_service_ends_a_stopping_run_ten_seconds_after_the_first_stop():
    chat = busy()
    chat.stop()
    chat.wait(10 * limits.SECOND - 1)
    chat.stop()
    assert chat.run_state == "stopping"
    chat.wait(1)
    assert last_ending(chat)[0] == "aborted"
    assert chat.state("injected") == "delivered"


def test_a_lapsed_stream_does_not_end_a_run_that_has_moved():
    chat = busy()
    chat.frame("attach", stream="new", hold_id="hold", generation=1)
    chat.lose()
    assert chat.run_state == "running"


# Attempts


def test_a_message_fails_when_it_comes_back_from_its_fifth_hand_out_and_retry_gives_five_more():
    chat = Driver()
    poison = chat.enqueue("poison")
    chat.enqueue("next")
    for attempts in (range(1, 6), range(6, 11)):
        for attempt in attempts:
            assert [(each.id, each.head.attempt) for each in chat.take_turn()] == [
                (poison.id, attempt)
            ]
            chat.lose()
        assert last_ending(chat) == ("lost", {"poison": "failed"})
        assert chat.queue == ["next"]
        chat.request(editing.Retry, queue_pb2.RetryRequest, message_id=poison.id)


def test_releases_do_not_count_as_attempts():
    chat = Driver()
    chat.start()
    chat.steer("steer")
    for _ in range(7):
        chat.release(chat.pull())
    chat.finish()
    for _ in range(5):
        assert chat.state("steer") == "queued"
        chat.take_turn()
        chat.lose()
    assert chat.state("steer") == "failed"


# Parking


def claim_parked(chat, **fields):
    request_type = steering_pb2.ClaimParkedRequest
    return texts(chat.request(steering.ClaimParked, request_type, **fields).entries)


@pytest.mark.parametrize("outcome", TABLE)
def test_steers_sent_with_park_are_parked_only_if_they_are_left_over(outcome):
    chat = busy(park=True)
    END[outcome](chat)
    fates = last_ending(chat)[1]
    assert (fates["claimed"], fates["waiting"]) == ("parked", "parked")
    assert fates["injected"] == TABLE[outcome][0]


def test_parked_steers_return_once_and_only_to_their_sender():
    chat = busy(park=True)
    chat.finish()
    revision = chat.session.revision
    assert claim_parked(chat, actor=None) == []
    with refused("PERMISSION_DENIED"):
        claim_parked(chat, actor=Actor(user="mallory"))
    assert chat.session.revision == revision

    assert claim_parked(chat, request_id="claim") == ["claimed", "waiting"]
    assert claim_parked(chat, request_id="claim") == ["claimed", "waiting"]
    assert claim_parked(chat) == []
    assert chat.state("waiting") == "returned"


def test_a_parked_steer_expires_after_a_day():
    chat = busy(park=True)
    chat.finish()
    chat.wait(limits.DAY - 1)
    assert chat.state("waiting") == "parked"
    chat.now += 1
    assert claim_parked(chat) == []
    assert (chat.state("waiting"), chat.last_cause) == ("expired", "parked_expired")
    assert chat.session.due_at == 0
