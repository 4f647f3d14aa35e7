import pytest

from steerq import Agent, Attachment, ContextFile
from tests.service.queue.support import apart, contents, deliver, fail_turn, refused


def test_edit_changes_only_the_named_fields(chat):
    sent = chat.enqueue("Old", model="large", metadata={"a": 1}, context_files=["a"]).message
    edited = chat.edit(chat.edit(sent, "N\0ew"), metadata={"b": 2}, context_files=[])
    assert (edited.id, edited.version, edited.request_ids) == (sent.id, 3, sent.request_ids)
    assert (edited.content, edited.model, edited.metadata) == ("New", "large", {"b": 2})
    assert edited.context_files == []
    assert chat.status().queue == [edited]


def test_an_edit_or_a_cancel_cannot_erase_text_that_folded_in_since(chat):
    seen = chat.enqueue("One").message
    chat.enqueue("Two")
    with refused("MESSAGE_CHANGED"):
        chat.edit(seen, "Changed")
    with refused("MESSAGE_CHANGED") as caught:
        chat.cancel(seen)
    assert caught.value.metadata["version"] == "2"
    assert contents(chat) == ["One\n\nTwo"]


def test_an_edit_may_blank_the_text_only_beside_an_attachment(chat):
    message = chat.enqueue("Text", attachments=[b"bytes"]).message
    message = chat.edit(message, "")
    with refused("INVALID_ARGUMENT"):
        chat.edit(message, attachments=[])
    assert chat.get(message) == message


def test_content_is_fixed_after_its_first_hand_out(chat, operator):
    message = chat.enqueue("One").message
    with operator.run(take_turn=True) as run:
        run.release(run.messages)
    with refused("MESSAGE_NOT_EDITABLE"):
        chat.edit(message, "Changed")
    assert chat.cancel(message).state == "cancelled"


def test_a_cancelled_message_is_never_delivered_and_too_late_names_the_state(chat, operator):
    first, second = apart(chat, "One", "Two")
    chat.cancel(first)
    assert [each.id for each in deliver(operator)] == [second.id]
    for message, state in ((first, "cancelled"), (second, "delivered")):
        with refused("MESSAGE_NOT_WAITING") as caught:
            chat.cancel(message)
        assert caught.value.metadata["state"] == state
    with refused("MESSAGE_NOT_FOUND"):
        chat.cancel("msg_unknown")


def test_clear_withdraws_what_waits_and_leaves_the_run_its_turn(chat, operator):
    turn, queued = apart(chat, "Turn", "Queued")
    with operator.run(take_turn=True) as run:
        steer = chat.steer("Steer").message
        assert chat.clear().message_ids == [queued.id, steer.id]
        assert run.pull() == []
    states = [chat.get(each).state for each in (turn, queued, steer)]
    assert states == ["delivered", "cancelled", "cancelled"]


def test_reorder_takes_only_an_exact_permutation(chat, operator):
    a, b, c = apart(chat, "A", "B", "C")
    for wrong in ([a, b], [a, b, b], [a, b, c, c], [a, b, "msg_unknown"]):
        with refused("QUEUE_CHANGED"):
            chat.reorder(wrong)
    chat.reorder([c, b, a])
    chat.enqueue("More", model="A")
    assert [deliver(operator)[0].content for _ in range(3)] == ["C", "B", "A\n\nMore"]


def test_merge_keeps_the_upper_entrys_choices_and_all_that_adds_up(chat):
    upper = chat.enqueue(
        "Upper", model="small", metadata={"both": 1, "a": 1}, context_files=["a"], request_id="u"
    ).message
    lower = chat.enqueue(
        "Lower",
        model="large",
        plan_mode=True,
        task_id="task",
        metadata={"both": 2, "b": 2},
        context_files=["a", "b"],
        attachments=[b"bytes"],
        request_id="l",
    ).message
    merged = chat.merge(lower, above=upper)
    assert (merged.id, merged.content, merged.request_ids) == (
        upper.id,
        "Upper\n\nLower",
        ["u", "l"],
    )
    assert (merged.model, merged.plan_mode, merged.task_id) == ("small", False, None)
    assert merged.metadata == {"both": 1, "a": 1, "b": 2}
    assert merged.context_files == [ContextFile("a"), ContextFile("b")]
    assert chat.download(merged.attachments[0]) == b"bytes"
    assert (chat.get(lower).state, chat.get(lower).folded_into) == ("folded", upper.id)
    assert chat.status().queue == [merged]


def test_a_user_may_merge_the_entries_of_one_sender_task(sq, chat, operator, session_id):
    operator.configure(owner="alice")
    apart(sq.session(session_id, agent=Agent("task", "one")), "One")
    (lower,) = apart(sq.session(session_id, agent=Agent("task", "two")), "Two")
    assert chat.merge(lower).content == "One\n\nTwo"


LINKS = {"attachments": [Attachment(uri="s3://a")] * 6}


@pytest.mark.parametrize(
    ("cause", "upper", "lower"),
    [
        ("kind", {"kind": "clarification"}, {}),
        ("kind", {}, {"coalesce_key": "key"}),
        ("limit", LINKS, LINKS),
        ("limit", {"metadata": {"a": "x" * 40_000}}, {"metadata": {"b": "x" * 40_000}}),
    ],
)
def test_a_refused_merge_names_its_cause_and_changes_nothing(chat, cause, upper, lower):
    apart(chat, "Upper", **upper)
    (message,) = apart(chat, "Lower", **lower)
    before = chat.status()
    with refused("NOT_MERGEABLE") as caught:
        chat.merge(message)
    assert caught.value.metadata["cause"] == cause
    assert chat.status() == before


def test_merge_refuses_the_first_entry_another_senders_and_one_handed_out(chat, operator):
    first, second = apart(chat, "One", "Two")
    (third,) = apart(operator, "Three")
    with operator.run(take_turn=True) as run:
        run.release(run.messages)
    for message, cause in ((first, "first"), (second, "handed_out"), (third, "sender")):
        with refused("NOT_MERGEABLE") as caught:
            chat.merge(message)
        assert caught.value.metadata["cause"] == cause
    with refused("QUEUE_CHANGED"):
        chat.merge(third, above=first)


def test_retry_puts_a_failed_message_at_the_front_with_five_more_attempts(chat, operator):
    failed, queued = apart(chat, "Failed", "Queued")
    fail_turn(operator)
    with refused("MESSAGE_NOT_RETRYABLE"):
        chat.retry(queued)
    retried = chat.retry(failed)
    assert (retried.attempt, retried.max_attempts, retried.failure_reason) == (1, 6, None)
    assert contents(chat) == ["Failed", "Queued"]
    assert [(each.id, each.attempt) for each in deliver(operator)] == [(failed.id, 2)]


def test_a_failed_message_that_is_cancelled_cannot_be_retried(chat, operator):
    message = chat.enqueue("One").message
    fail_turn(operator)
    assert chat.cancel(message).content == "One"
    with refused("MESSAGE_NOT_RETRYABLE"):
        chat.retry(message)


def test_only_its_sender_retries_a_parked_steer(chat, operator):
    with operator.run():
        message = chat.steer("Late", park=True).message
    with refused("PERMISSION_DENIED"):
        operator.retry(message)
    assert chat.retry(message).state == "queued"


def test_pause_stops_turns_but_not_send_now_and_resume_releases_held_entries(chat, operator):
    _, urgent = apart(chat, "One", "Urgent")
    chat.pause()
    with refused("NOTHING_TO_RUN"):
        deliver(operator)
    chat.send_now(urgent)
    assert [each.id for each in deliver(operator)] == [urgent.id]
    chat.stop()
    status = chat.status()
    assert (status.paused, status.queue[0].held) == (True, True)
    chat.resume()
    assert [each.content for each in deliver(operator)] == ["One"]
