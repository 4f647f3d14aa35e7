from itertools import product

import pytest

from steerq import Agent, Attachment, ContextFile, EntityReference
from tests.service.queue.support import apart, contents, deliver, refused, rows


def test_two_compatible_messages_become_the_first_entry(chat):
    first = chat.enqueue("One", request_id="a").message
    sent = chat.enqueue("Two", request_id="b")
    entry = sent.message
    assert sent.folded
    assert (entry.id, entry.position, entry.queued_at, entry.queued_by) == (
        first.id, first.position, first.queued_at, "alice",
    )  # fmt: skip
    assert (entry.content, entry.version, entry.request_ids) == ("One\n\nTwo", 2, ["a", "b"])
    assert chat.status().queue == [entry]
    assert chat.get(request_id="a") == chat.get(request_id="b") == entry


@pytest.mark.parametrize(("automatic", "by_hand"), list(product([True, False], repeat=2)))
def test_the_two_switches_are_independent(chat, settings, automatic, by_hand):
    settings(auto_merge_enabled=automatic, merge_enabled=by_hand)
    chat.enqueue("One")
    chat.enqueue("Two")
    assert contents(chat) == (["One\n\nTwo"] if automatic else ["One", "Two"])
    (last,) = apart(chat, "Three")
    if by_hand:
        assert chat.merge(last).content.endswith("Two\n\nThree")
    else:
        with refused("MERGE_DISABLED"):
            chat.merge(last)


def test_switching_on_sweeps_nothing_and_switching_off_splits_nothing(chat, settings):
    settings(auto_merge_enabled=False)
    chat.enqueue_many(["One", "Two"])
    settings(auto_merge_enabled=True)
    assert contents(chat) == ["One", "Two"]
    chat.enqueue("Three")
    settings(auto_merge_enabled=False)
    assert contents(chat) == ["One", "Two\n\nThree"]


def test_only_admission_folds(chat):
    chat.enqueue("One")
    (between,) = apart(chat, "Between")
    chat.enqueue("Two")
    chat.cancel(between)
    assert contents(chat) == ["One", "Two"]


def test_agents_fold_only_with_their_own_task_and_session(sq, session_id, operator):
    senders = [("t", "s"), ("t", "s"), ("t", "other"), ("u", "other")]
    for number, sender in enumerate(senders):
        sq.session(session_id, agent=Agent(*sender)).enqueue(str(number))
    assert [
        (each.content, each.queued_by, each.sender_task_id, each.sender_session_id)
        for each in operator.status().queue
    ] == [("0\n\n1", "agent", "t", "s"), ("2", "agent", "t", "other"), ("3", "agent", "u", "other")]


def test_provenance_never_comes_from_metadata(chat):
    claims = {"queued_by": "agent", "sender_task_id": "t"}
    message = chat.enqueue("Hello", metadata=claims).message
    assert (message.queued_by, message.sender_task_id, message.metadata) == ("alice", None, claims)


def test_a_message_that_was_handed_out_takes_no_more(chat, operator):
    chat.enqueue("One")
    with operator.run(take_turn=True) as run:
        run.release(run.messages)
    assert not chat.enqueue("Two").folded
    assert contents(chat) == ["One", "Two"]


def test_the_whole_payload_is_stored_folded_and_delivered(chat, operator):
    issue = EntityReference(
        provider="git", kind="issue", id="1", title="Kept", url="https://a.test"
    )
    twin = EntityReference(provider=" git", kind="issue", id="1 ", title="Dropped")
    other = EntityReference(provider="Git", kind="issue", id="1")
    link = Attachment(name="plan", uri="s3://bucket/plan")
    same = {"task_id": "t", "model": "m", "plan_mode": True, "metadata": {"a": [1, None, "é"]}}
    chat.enqueue(
        "  Ένα\r\n\0", attachments=[link], entity_references=[issue], context_files=["a"], **same
    )
    chat.enqueue(
        "二 ", attachments=[link], entity_references=[other, twin], context_files=["b", "a"], **same
    )
    (message,) = deliver(operator)
    assert message.content == "  Ένα\r\n\n\n二 "
    assert message.attachments == [link, link]
    assert message.entity_references == [issue, other]
    assert message.context_files == [ContextFile("a"), ContextFile("b")]
    assert {name: getattr(message, name) for name in same} == same


def test_a_failed_claim_changes_no_row(steerq_server, chat, session_id):
    chat.enqueue("One")
    good = chat.upload(b"bytes")
    before = rows(steerq_server, session_id)
    with refused("ATTACHMENT_UNAVAILABLE"):
        chat.enqueue("Two", attachments=[good, Attachment(upload_id="upl_unknown")])
    assert rows(steerq_server, session_id) == before
    assert chat.enqueue("Three", attachments=[good]).message.content == "One\n\nThree"


def test_a_full_queue_refuses_a_message_that_would_fold(steerq_server, chat, session_id):
    apart(chat, *"0123456789")
    before = rows(steerq_server, session_id)
    with refused("QUEUE_FULL") as caught:
        chat.enqueue("More", model="9")
    assert caught.value.metadata == {"limit": "10", "actual": "10"}
    assert rows(steerq_server, session_id) == before


def test_held_messages_do_not_count_toward_capacity(chat, settings):
    settings(max_per_session=1)
    chat.enqueue("Held")
    chat.stop()
    chat.enqueue("New")
    assert [(each.content, each.held) for each in chat.status().queue] == [
        ("Held", True),
        ("New", False),
    ]


def test_a_fold_that_cannot_be_stored_is_admitted_apart(steerq_server, sq, operator, session_id):
    sql = steerq_server.database.sql
    sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN RAISE EXCEPTION 'no folds here'; END $$"
    )
    try:
        sql(
            "CREATE TRIGGER refuse BEFORE INSERT ON steerq.pieces FOR EACH ROW "
            f"WHEN (NOT NEW.whole AND NEW.session_id = '{session_id}') EXECUTE FUNCTION refuse()"
        )
        operator.enqueue("One")
        bystander = f"{session_id}-2"
        sent = sq.enqueue_many([(session_id, "Two"), (bystander, "A"), (bystander, "B")])
    finally:
        sql("DROP FUNCTION refuse CASCADE")
    assert [each.folded for each in sent] == [False, False, True]
    assert [each.content for each in operator.messages()] == ["One", "Two"]
    assert "no folds here" in steerq_server.log


def test_a_batch_applies_its_items_in_order_and_each_fails_alone(wire, session_id):
    results = wire.BatchEnqueue(
        requests=[
            {"session_id": session_id, "payload": {"content": text}} for text in ("A", " \n\0", "B")
        ]
    ).results
    assert [each.WhichOneof("result") for each in results] == ["response", "error", "response"]
    assert results[2].response.message.payload.content == "A\n\nB"


def test_append_adds_to_the_callers_tail_even_when_the_queue_is_full(chat, settings):
    settings(max_per_session=1, auto_merge_enabled=False)
    first = chat.enqueue("One", model="large").message
    sent = chat.append("Two")
    assert sent.folded
    assert (sent.message.id, sent.message.model) == (first.id, "large")
    assert contents(chat) == ["One\n\n---\n\nTwo"]


def test_append_admits_a_separate_entry_where_it_cannot_add(sq, chat, operator, settings):
    chat.append("First")
    assert operator.status().config.owner == "alice"
    chat.stop()
    chat.append("After a held entry")
    operator.append("After another's")
    assert contents(chat) == ["First", "After a held entry", "After another's"]
    settings(max_per_session=2)
    with refused("QUEUE_FULL"):
        chat.append("No room")


def test_a_coalesce_key_replaces_the_senders_entry_in_place(chat, operator, settings):
    first = chat.enqueue("10%", coalesce_key="progress").message
    chat.stop()
    operator.enqueue("Another's", coalesce_key="progress")
    settings(max_per_session=1)
    sent = chat.enqueue("90%", coalesce_key="progress")
    assert (sent.coalesced, sent.message.id, sent.message.held) == (True, first.id, False)
    assert contents(chat) == ["90%", "Another's"]


def test_a_coalesce_key_never_replaces_what_was_handed_out(chat, operator):
    chat.enqueue("10%", coalesce_key="progress")
    with operator.run(take_turn=True) as run:
        run.release(run.messages)
    chat.enqueue("90%", coalesce_key="progress")
    chat.enqueue("No key")
    assert contents(chat) == ["10%", "90%", "No key"]
