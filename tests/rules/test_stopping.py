import pytest

from steerq.v1 import queue_pb2
from steerq_server.rules import editing, queueing
from tests.rules.driver import Driver, refused, texts


@pytest.fixture
def chat():
    """A run with an unacknowledged turn, a waiting steer and a queued follow-up."""
    chat = Driver(auto_merge_enabled=True)
    chat.enqueue("turn")
    chat.take_turn()
    chat.enqueue("queued")
    chat.steer("steer")
    return chat


@pytest.mark.parametrize(
    ("then", "queue"),
    [
        ("unspecified", ["turn (held)", "steer (held)", "queued (held)"]),
        ("hold", ["turn (held)", "steer (held)", "queued (held)"]),
        ("continue", ["turn", "steer", "queued"]),
        ("clear", []),
    ],
)
@pytest.mark.parametrize("paused", [False, True])
def test_a_stop_chooses_what_happens_to_the_open_messages(chat, then, queue, paused):
    if paused:
        chat.frame("pause")
    assert chat.stop(then).stopped_run_id == chat.run_id
    if not paused:
        assert not chat.pull()
        chat.finish("aborted")
    assert (chat.run_state, chat.queue) == (None, queue)
    assert chat.state("steer") == ("queued" if queue else "cancelled")


@pytest.mark.parametrize("then", ["hold", "clear"])
@pytest.mark.parametrize("while_stopping", [True, False])
def test_what_is_typed_after_a_stop_runs_next_and_alone(chat, then, while_stopping):
    chat.stop(then)
    if while_stopping:
        chat.steer("typed", "preferred")
    chat.finish("aborted")
    if not while_stopping:
        chat.steer("typed", "preferred")
    chat.ack(turn := chat.take_turn())
    assert texts(turn) == ["typed"]
    chat.finish()
    assert chat.queue == (["turn", "steer", "queued"] if then == "hold" else [])


def test_a_steer_released_after_a_stop_that_clears_is_withdrawn(chat):
    steers = chat.pull()
    chat.stop("clear")
    chat.release(steers)
    assert chat.state("steer") == "cancelled"


def test_a_stop_drops_earlier_send_now_marks(chat):
    chat.steer("interrupt", "interrupt")
    chat.stop()
    chat.finish("aborted")
    assert chat.queue == ["turn (held)", "steer (held)", "queued (held)", "interrupt (held)"]
    assert not chat.session.is_ready


def test_a_stop_between_runs_holds_the_queue_unless_it_names_a_run_that_is_over(chat):
    chat.finish()
    assert not chat.stop(run_id=chat.run_id).stopped_run_id
    assert chat.queue == ["steer", "queued"]
    chat.stop()
    assert chat.queue == ["steer (held)", "queued (held)"]


def test_resume_releases_what_a_stop_held_even_before_the_run_has_ended(chat):
    chat.stop()
    chat.request(queueing.Resume, queue_pb2.ResumeRequest)
    chat.finish("aborted")
    assert chat.queue == ["turn", "steer", "queued"]


@pytest.mark.parametrize(
    "late",
    [
        lambda chat: chat.stop("clear", run_id="earlier"),
        lambda chat: chat.send_now(run_id="earlier"),
        lambda chat: chat.steer("now", "interrupt", run_id="earlier"),
    ],
    ids=["stop", "send now", "interrupt"],
)
def test_naming_another_run_changes_nothing(chat, late):
    revision = chat.session.revision
    with refused("RUN_REPLACED"):
        late(chat)
    assert (chat.session.revision, chat.run_state, chat.queue) == (revision, "running", ["queued"])


def test_an_older_steer_never_follows_a_newer_interrupt(chat):
    assert chat.steer("interrupt", "interrupt").stopped_run_id == chat.run_id
    chat.finish("aborted")
    assert texts(chat.take_turn()) == ["turn", "steer", "interrupt"]
    assert chat.queue == ["queued (held)"]
    chat.finish()
    assert chat.queue == ["queued"]


def test_an_interrupt_ignores_capacity_length_and_a_paused_queue_but_not_its_own_limit():
    chat = Driver(max_per_session=1, auto_merge_enabled=True)
    chat.enqueue("queued")
    chat.request(queueing.Pause, queue_pb2.PauseRequest)
    sent = ["x" * 16_001, *map(str, range(9))]
    for text in sent:
        assert not chat.steer(text, "interrupt").folded
    with refused("STEER_QUEUE_FULL"):
        chat.steer("eleventh", "interrupt")
    assert texts(chat.take_turn()) == sent
    chat.finish()
    assert not chat.session.is_ready


@pytest.mark.parametrize("state", ["paused", "closing", "stopping"])
def test_an_interrupt_stops_a_run_in_any_state(state):
    chat = Driver()
    chat.start()
    {
        "paused": lambda: chat.frame("pause"),
        "closing": lambda: chat.pull(final=True),
        "stopping": chat.stop,
    }[state]()
    assert chat.steer("now", "interrupt", strict=True).stopped_run_id == chat.run_id
    assert chat.run_state == (None if state == "paused" else "stopping")
    assert chat.queue == ["now (now)"]


def test_a_send_now_turn_keeps_together_when_its_worker_dies():
    chat = Driver()
    chat.enqueue("older")
    chat.steer("first", "interrupt")
    chat.steer("second", "interrupt")
    chat.ack(chat.take_turn())
    chat.lose()
    assert texts(chat.take_turn()) == ["first", "second"]


def test_a_stopped_send_now_turn_does_not_run_again_by_itself():
    chat = Driver()
    chat.steer("first", "interrupt")
    chat.take_turn()
    (second,) = chat.steer("second", "interrupt").entries
    chat.request(editing.Cancel, queue_pb2.CancelRequest, message_id=second.id)
    chat.finish("aborted")
    assert chat.queue == ["first (held)"]


def test_a_send_now_turn_that_is_released_for_an_interrupt_still_precedes_it():
    chat = Driver()
    chat.steer("first", "interrupt")
    turn = chat.take_turn()
    chat.steer("second", "interrupt")
    chat.release(turn)
    assert chat.queue == ["first (now)", "second (now)"]


def test_send_now_takes_the_named_messages_in_the_order_sent_and_releases_the_held():
    chat = Driver()
    first, _, third = map(chat.enqueue, ["first", "second", "third"])
    chat.stop()
    assert not chat.send_now(third, first).stopped_run_id
    assert chat.queue == ["first (now)", "second", "third (now)"]
    assert texts(chat.take_turn()) == ["first", "third"]


def test_send_now_refuses_what_is_not_queued_and_leaves_the_run_alone(chat):
    queued = chat.session.tail
    with refused("MESSAGE_NOT_WAITING"):
        chat.send_now(queued, chat.head("steer"))
    assert chat.queue == ["queued"]
    chat.request(queueing.Clear, queue_pb2.ClearRequest)
    with refused("NOTHING_TO_RUN"):
        chat.send_now()
    assert chat.run_state == "running"
