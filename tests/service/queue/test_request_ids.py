import pytest

from steerq import File
from tests.service.queue.support import apart, contents, deliver, fail_turn, refused


def test_a_repeat_gets_the_first_success_even_after_delivery(chat, operator):
    first = chat.enqueue("One", request_id="a")
    folded = chat.enqueue("Two", request_id="b")
    deliver(operator)
    before = chat.status()
    assert chat.enqueue("One", request_id="a") == first
    assert chat.enqueue("Two", request_id="b") == folded
    assert chat.status() == before


def test_a_repeat_within_one_batch_takes_effect_once(chat):
    first, again = chat.enqueue_many([{"content": "One", "request_id": "a"}] * 2)
    assert first == again
    assert contents(chat) == ["One"]


MUTATIONS = {
    "append": lambda chat, queue, **id_: chat.append("More", **id_),
    "edit": lambda chat, queue, **id_: chat.edit(queue[1], "Changed", **id_),
    "cancel": lambda chat, queue, **id_: chat.cancel(queue[1], **id_),
    "merge": lambda chat, queue, **id_: chat.merge(queue[2], **id_),
    "retry": lambda chat, queue, **id_: chat.retry(queue[0], **id_),
    "reorder": lambda chat, queue, **id_: chat.reorder([queue[2], queue[1]], **id_),
    "clear": lambda chat, queue, **id_: chat.clear(**id_),
    "pause": lambda chat, queue, **id_: chat.pause(**id_),
    "resume": lambda chat, queue, **id_: chat.resume(**id_),
    "send_now": lambda chat, queue, **id_: chat.send_now(**id_),
    "configure": lambda chat, queue, **id_: chat.configure(owner="alice", **id_),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_repeated_mutation_leaves_later_changes_alone(operator, name):
    queue = apart(operator, "Failed", "One", "Two")
    fail_turn(operator)
    first = MUTATIONS[name](operator, queue, request_id="once")
    operator.enqueue("Later")
    before = operator.status()
    assert MUTATIONS[name](operator, queue, request_id="once") == first
    assert operator.status() == before


def test_payloads_are_compared_by_value(chat):
    keys = [f"key{number}" for number in range(30)]
    first = chat.enqueue("One", metadata=dict.fromkeys(keys, 1), request_id="a")
    again = chat.enqueue(
        "One", metadata=dict.fromkeys(keys[::-1], 1.0), kind="prompt", request_id="a"
    )
    assert (again.revision, again.message.id) == (first.revision, first.message.id)
    with refused("REQUEST_ID_REUSED"):
        chat.enqueue("One", metadata=dict.fromkeys(keys, True), request_id="a")


def test_uploads_are_compared_by_digest(chat):
    first = chat.enqueue(attachments=[File(b"same", name="a")], request_id="a")
    assert chat.enqueue(attachments=[File(b"same", name="a")], request_id="a") == first
    with refused("REQUEST_ID_REUSED"):
        chat.enqueue(attachments=[File(b"else", name="a")], request_id="a")


def test_an_id_cannot_be_reused_for_another_payload_or_another_call(chat):
    chat.enqueue("One", request_id="a")
    chat.pause(request_id="b")
    for reuse in (
        lambda: chat.enqueue("Two", request_id="a"),
        lambda: chat.enqueue("One", coalesce_key="key", request_id="a"),
        lambda: chat.steer("One", request_id="a"),
        lambda: chat.resume(request_id="b"),
    ):
        with refused("REQUEST_ID_REUSED"):
            reuse()
    assert chat.status().revision == 2


def test_ids_are_scoped_by_session_and_actor(sq, chat, operator, session_id):
    chat.enqueue("Alice's", request_id="a")
    operator.enqueue("The operator's", request_id="a")
    sq.session(f"{session_id}-2", user="alice").enqueue("Elsewhere", request_id="a")
    assert chat.get(request_id="a").content == "Alice's"
    assert operator.get(request_id="a").content == "The operator's"


def test_a_refusal_does_not_use_up_its_id_and_a_repeat_needs_no_room(chat, settings):
    settings(max_per_session=1)
    chat.enqueue("One")
    with refused("QUEUE_FULL"):
        chat.enqueue("Two", request_id="a")
    chat.clear()
    assert chat.enqueue("Two", request_id="a") == chat.enqueue("Two", request_id="a")


def test_a_repeat_gives_nothing_to_one_who_has_lost_access(chat, operator):
    chat.enqueue("One", request_id="a")
    operator.configure(owner="bob")
    with refused("PERMISSION_DENIED"):
        chat.enqueue("One", request_id="a")
