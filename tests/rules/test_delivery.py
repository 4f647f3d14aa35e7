import pytest

from steerq.v1 import queue_pb2, session_pb2, steering_pb2
from steerq.v1.message_pb2 import Attachment
from steerq.v1.session_pb2 import Capabilities
from steerq_server.rules import limits, queueing, runs
from steerq_server.rules.entry import STEERING
from tests.rules.driver import Driver, handouts, refused, texts


@pytest.fixture
def chat():
    chat = Driver()
    chat.start(Capabilities(steers=True))
    return chat


def test_a_pull_keeps_to_its_limits_but_returns_at_least_one(chat):
    (first, *_) = [chat.steer(text).entries[0] for text in "abcdef"]
    assert texts(chat.pull(max_bytes=1)) == ["a"]
    assert texts(chat.pull(max_bytes=2 * first.body.size)) == ["b", "c"]
    assert texts(chat.pull(limit=2)) == ["d", "e"]
    assert not chat.frame("pull").reply.steers_waiting
    assert [chat.head(text).boundary for text in "abcdef"] == [1, 2, 2, 3, 3, 4]


def test_an_empty_pull_writes_nothing(chat):
    revision = chat.session.revision
    assert not chat.pull()
    assert chat.session.revision == revision


def test_only_an_empty_final_pull_closes_the_run_and_another_pull_reopens_it(chat):
    chat.steer("steer")
    assert chat.pull(final=True)
    assert chat.run_state == "running"
    chat.pull(final=True)
    assert (chat.run_state, chat.last_cause) == ("closing", "run_closing")
    chat.pull()
    assert (chat.run_state, chat.last_cause) == ("running", "run_reopened")


@pytest.mark.parametrize(
    "obstacle",
    [{"attachments": [Attachment(uri="s3://photo")]}, {"kind": "MESSAGE_KIND_LIFECYCLE"}],
    ids=["attachment", "not a prompt"],
)
def test_include_queued_takes_prompts_after_the_steers_up_to_the_first_it_cannot(obstacle):
    chat = Driver()
    chat.enqueue("old")
    chat.stop()
    chat.start(Capabilities(steers=True))
    chat.enqueue("prompt")
    chat.enqueue("obstacle", **obstacle)
    chat.enqueue("behind")
    chat.steer("steer")
    assert texts(chat.pull(include_queued=True)) == ["steer", "prompt"]
    assert len(chat.finish().ending.left_over_ids) == 2
    assert chat.queue == ["steer", "prompt", "old", "obstacle", "behind"]


@pytest.mark.parametrize(("paused", "pulled"), [(False, ["now", "older"]), (True, ["now"])])
def test_include_queued_puts_send_now_first_as_a_turn_would(paused, pulled):
    chat = Driver()
    chat.enqueue("older")
    chat.steer("now", "interrupt")
    if paused:
        chat.request(queueing.Pause, queue_pb2.PauseRequest)
    chat.start()
    assert texts(chat.pull(include_queued=True)) == pulled


def test_released_steers_come_first_again_and_an_ack_of_the_old_attempt_is_skipped(chat):
    chat.steer("a")
    chat.steer("b")
    pulled = chat.pull()
    chat.steer("c")
    chat.release(pulled[::-1])
    assert texts(chat.pull()) == ["a", "b", "c"]
    assert chat.ack(pulled, saved=True).skipped_ids == [each.id for each in pulled]
    assert (chat.state("a"), chat.head("a").attempt) == ("claimed", 2)


def test_a_released_turn_goes_to_the_front_of_the_queue():
    chat = Driver()
    chat.enqueue("turn")
    chat.enqueue("next")
    chat.release(chat.take_turn())
    chat.finish()
    assert chat.queue == ["turn", "next"]


def test_an_ack_applies_a_steer_once_and_saving_keeps_its_index(chat):
    chat.steer("steer")
    (handout,) = handouts(pulled := chat.pull())
    handout.index = 0
    chat.frame("ack", messages=[handout])
    assert chat.last_cause == "steer_applied"
    chat.ack(pulled, saved=True)
    assert chat.last_cause == "messages_saved"
    assert chat.head("steer").HasField("index")


def test_a_saved_ack_cannot_deliver_what_was_never_handed_out(chat):
    entry = chat.enqueue("queued")
    assert chat.ack([entry], saved=True).skipped_ids == [entry.id]
    chat.finish()
    with refused("RUN_ENDED"):
        chat.ack([entry], saved=True)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_steer_saved_after_a_pause_released_it_is_not_handed_out_again(chat, resumed):
    chat.steer("steer")
    pulled = chat.pull()
    chat.frame("pause")
    if resumed:
        chat.frame("resume", hold_id="second")
    reply = chat.ack(pulled, saved=True)
    assert chat.state("steer") == "delivered"
    assert reply.state == chat.session.run.state


def test_a_pause_keeps_steers_for_after_the_resume_and_hands_out_nothing(chat):
    chat.steer("claimed")
    chat.pull()
    chat.steer("waiting")
    chat.frame("pause")
    assert texts(chat.session.scan(STEERING)) == ["claimed", "waiting"]
    with refused("NOT_RUN_HOLDER"):
        chat.pull()
    chat.frame("resume", stream="other", hold_id="second")
    assert texts(chat.pull(stream="other")) == ["claimed", "waiting"]


def test_a_pause_sent_again_does_not_undo_the_resume(chat):
    chat.frame("pause", hold_id="hold")
    chat.frame("resume", hold_id="second")
    with refused("NOT_RUN_HOLDER"):
        chat.frame("pause", hold_id="hold")
    assert chat.run_state == "running"


def test_a_pause_lasts_until_its_deadline_and_a_resume_lifts_that(chat):
    chat.frame("pause", timeout={"seconds": 60})
    chat.wait(60 * limits.SECOND - 1)
    chat.frame("resume", hold_id="second")
    chat.wait(limits.DAY)
    chat.frame("pause", timeout={"seconds": 60})
    chat.now += 60 * limits.SECOND
    with refused("RUN_ENDED") as caught:
        chat.frame("resume", hold_id="third")
    assert caught.value.metadata == {"outcome": "approval_expired"}


def test_an_approval_is_offered_once_and_its_payload_lasts_until_the_next_pause(chat):
    def approve():
        chat.request(
            runs.ResumeRun,
            steering_pb2.ResumeRunRequest,
            actor=None,
            run_id=chat.run_id,
            payload={"allow": True},
        )

    with refused("RUN_NOT_PAUSED"):
        approve()
    chat.frame("pause")
    assert not chat.session.is_ready
    approve()
    with refused("RUN_NOT_PAUSED"):
        approve()
    chat.take_turn()
    assert chat.session.run.resume_payload["allow"] is True
    assert not chat.frame("pause").reply.run.HasField("resume_payload")


def test_a_stopping_run_cannot_pause(chat):
    chat.stop()
    with refused("RUN_STOPPING"):
        chat.frame("pause")
    assert chat.session.run.state == session_pb2.RUN_STATE_STOPPING


def test_a_replace_that_finds_no_turn_leaves_the_old_run_live(chat):
    with refused("NOTHING_TO_RUN"):
        chat.start(replace=True, take_turn=True)
    assert chat.session.run.id == "run-1"
