from itertools import islice

import pytest

from tests.service.queue.support import MIB, apart, refused


def updates(stream):
    return (update for response in stream for update in response.updates)


def test_a_watch_gives_a_snapshot_and_then_each_change_with_its_cause(chat):
    first = chat.enqueue("One").message
    with chat.watch() as events:
        snapshot = next(events)
        assert (snapshot.kind, snapshot.reset, snapshot.messages) == ("snapshot", False, [first])
        chat.enqueue("Two")
        chat.edit(chat.append("Three").message, "Edited")
        chat.merge(*apart(chat, "Four"))
        chat.pause()
        chat.clear()
        assert [(event.revision, event.kind) for event in islice(events, 7)] == [
            (2, "message_folded"),
            (3, "message_appended"),
            (4, "message_edited"),
            (5, "message_queued"),
            (6, "messages_merged"),
            (7, "queue_paused"),
            (8, "queue_cleared"),
        ]


def test_events_after_a_cursor_carry_each_message_as_it_was_then(chat):
    sent = chat.enqueue_many(["One", "Two", "Three"])
    edited = chat.edit(sent[-1].message, "Edited")
    with chat.watch(after=1) as events:
        assert [event.messages for event in islice(events, 3)] == [
            [sent[1].message],
            [sent[2].message],
            [edited],
        ]


@pytest.mark.parametrize("cursor", [2, 2**64 - 1])
def test_a_cursor_that_is_ahead_gets_a_reset(chat, wire, session_id, cursor):
    chat.enqueue("One")
    stream = updates(wire.Watch(cursors=[{"session_id": session_id, "after_revision": cursor}]))
    snapshot = next(stream).snapshot
    assert (snapshot.reset, snapshot.session.revision) == (True, 1)
    chat.enqueue("Two")
    assert next(stream).event.revision == 2


def test_a_gap_in_the_stored_events_gets_a_reset(steerq_server, chat, session_id):
    chat.enqueue_many(["One", "Two", "Three"])
    steerq_server.database.sql(
        "DELETE FROM steerq.events WHERE session_id = $1 AND revision = 2", session_id
    )
    with chat.watch(after=0) as events:
        seen = [(event.revision, event.reset) for event in islice(events, 2)]
    assert seen == [(1, False), (3, True)]


def test_a_user_watches_a_session_before_its_first_message(sq, chat, session_id):
    with chat.watch() as own, sq.session(session_id, user="eve").watch() as strangers:
        assert next(own).revision == next(strangers).revision == 0
        chat.enqueue("Private")
        assert next(own).status.config.owner == "alice"
        with refused("PERMISSION_DENIED"):
            next(strangers)


def test_each_session_of_a_watch_has_its_own_cursor_and_ends_alone(sq, session_id):
    fresh, resumed, doomed = ids = [f"{session_id}-{name}" for name in "abc"]
    sq.enqueue_many([(each, text) for each in ids for text in ("One", "Two")])
    with sq.watch(ids, after={resumed: 1}) as events:
        assert {(each.session_id, each.kind, each.revision) for each in islice(events, 3)} == {
            (fresh, "snapshot", 2),
            (resumed, "message_folded", 2),
            (doomed, "snapshot", 2),
        }
        sq.session(doomed).delete()
        ended = next(events)
        assert (ended.session_id, ended.error.reason) == (doomed, "SESSION_DELETED")
        sq.session(fresh).pause()
        assert next(events).kind == "queue_paused"


def test_a_watch_names_at_least_one_session_and_none_twice(wire):
    for cursors in ([], [{"session_id": "twice"}] * 2):
        with refused("INVALID_ARGUMENT"):
            next(wire.Watch(cursors=cursors))


def test_large_messages_reach_a_client_with_default_limits(chat, wire, session_id):
    texts = [letter * (MIB - 100) for letter in "abcdefg"]
    sent = apart(chat, *texts)

    def whole(stream):
        messages = []
        for update in stream:
            messages += update.messages
            if not update.more:
                return update, [message.payload.content for message in messages]
        return None

    stream = updates(wire.Watch(cursors=[{"session_id": session_id}]))
    assert whole(stream)[1] == texts
    page = wire.GetSession(session_id=session_id)
    token, read = page.next_page_token, list(page.messages)
    while page.next_page_token:
        page = wire.GetSession(session_id=session_id, page_token=page.next_page_token)
        read += page.messages
    assert [message.payload.content for message in read] == texts
    assert chat.messages() == chat.status().queue == sent
    assert len(wire.ListMessages(session_id=session_id).messages) < len(texts)

    chat.clear()
    with refused("QUEUE_CHANGED"):
        wire.GetSession(session_id=session_id, page_token=token)
    stored = updates(wire.Watch(cursors=[{"session_id": session_id, "after_revision": 7}]))
    for each in (stream, stored):
        update, cleared = whole(each)
        assert (update.event.revision, cleared) == (8, texts)


def test_a_batch_reply_that_would_not_fit_carries_ids(wire, session_id):
    payload = {"content": "x" * (MIB - 100)}
    results = wire.BatchEnqueue(
        requests=[{"session_id": session_id, "payload": payload}] * 6
    ).results
    last = results[-1].response.message
    assert (results[0].response.message.payload_omitted, last.payload_omitted) == (False, True)
    message = wire.GetMessage(session_id=session_id, message_id=last.id).message
    assert message.payload.content == payload["content"]
