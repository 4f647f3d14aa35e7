"""What time and DeleteSession remove, on a server whose clock the tests move."""

from datetime import timedelta
from uuid import uuid4

import pytest

from tests.service.queue.support import apart, contents, deliver, eventually, refused, rows

CONTENT = ["messages", "pieces", "receipts", "claims", "uploads", "chunks"]


@pytest.fixture(scope="module")
def steerq_server(lasting_server):
    with lasting_server(poll_interval="10ms") as server:
        yield server
        assert '"error"' not in server.log


@pytest.fixture
def wait(steerq_server):
    """Moves the clock, and returns once whole sweeps have been made at the new time."""
    database = steerq_server.database

    def wait(**duration):
        database.advance_clock(timedelta(**duration))
        for _ in range(3):
            marker = uuid4().hex
            database.sql("INSERT INTO steerq.events VALUES ('', $1, 1, 0, 0, 0, '')", marker)
            eventually(lambda marker=marker: not rows(steerq_server, marker, ["events"]))

    return wait


def test_final_messages_events_and_receipts_last_seven_days(
    steerq_server, chat, operator, session_id, wait
):
    sent = chat.enqueue("One", attachments=[b"bytes"], request_id="a")
    deliver(operator)
    wait(days=6, hours=23, minutes=50)
    assert chat.get(request_id="a").state == "delivered"
    assert chat.enqueue("One", attachments=[b"bytes"], request_id="a") == sent
    assert chat.download(sent.message.attachments[0]) == b"bytes"

    wait(days=2)
    assert rows(steerq_server, session_id, [*CONTENT, "events"]) == []
    with refused("MESSAGE_NOT_FOUND"):
        chat.get(sent.message)
    with chat.watch(after=1) as events:
        assert next(events).reset
    assert chat.enqueue("Two", request_id="a").message.id > sent.message.id


def test_an_open_message_keeps_its_receipts_and_its_bytes(chat, operator, wait):
    first = chat.enqueue("One", attachments=[b"bytes"], request_id="a")
    second = chat.enqueue("Two", request_id="b")
    wait(days=30)
    assert chat.enqueue("One", attachments=first.message.attachments, request_id="a") == first
    assert chat.enqueue("Two", request_id="b") == second
    assert contents(chat) == ["One\n\nTwo"]

    deliver(operator)
    wait(days=6, hours=23, minutes=50)
    assert chat.get(request_id="a").state == "delivered"
    assert chat.download(first.message.attachments[0]) == b"bytes"


def test_merged_messages_keep_their_receipts_while_the_entry_is_open(
    steerq_server, chat, session_id, wait
):
    def send_lowest():
        return chat.enqueue("Three", request_id="lowest")

    _, middle = apart(chat, "One", "Two")
    lowest = send_lowest()
    wait(minutes=10)
    chat.merge(lowest.message)
    wait(minutes=10)
    chat.merge(middle)
    for step in ({"days": 6, "hours": 23, "minutes": 45}, {"minutes": 10}, {"days": 30}):
        wait(**step)
        assert send_lowest() == lowest
    assert contents(chat) == ["One\n\nTwo\n\nThree"]
    chat.clear()
    wait(days=8)
    eventually(lambda: not rows(steerq_server, session_id, CONTENT))


def test_an_unclaimed_upload_lapses_after_a_day(steerq_server, chat, session_id, wait):
    claimed, lapsed = chat.upload(b"claimed"), chat.upload(b"lapsed")
    wait(hours=23, minutes=50)
    chat.enqueue(attachments=[claimed])
    wait(minutes=20)
    with refused("ATTACHMENT_UNAVAILABLE"):
        chat.enqueue(attachments=[lapsed])
    assert len(rows(steerq_server, session_id, ["chunks"])) == 1
    assert chat.download(claimed) == b"claimed"


def test_an_upload_that_lapses_under_way_is_refused(steerq_server, wire, session_id, wait):
    def chunks():
        eventually(lambda: rows(steerq_server, session_id, ["uploads"]))
        wait(hours=25)
        yield b"late"

    with refused("ATTACHMENT_UNAVAILABLE"):
        wire.upload(chunks(), session_id=session_id, size_bytes=4)


def test_bytes_live_as_long_as_any_message_names_them(chat, operator, wait):
    file = chat.upload(b"bytes")
    first, _ = apart(chat, "One", "Two", attachments=[file])
    deliver(operator)
    wait(days=8)
    with refused("MESSAGE_NOT_FOUND"):
        chat.get(first)
    assert chat.download(file) == b"bytes"


def test_deleting_ends_the_run_and_hides_then_erases_everything(
    steerq_server, sq, chat, operator, session_id
):
    message = chat.enqueue("Private", attachments=[b"bytes"], request_id="a").message
    with operator.run(take_turn=True, on_stop="signal") as run:
        operator.delete()
        assert (operator.status().messages, operator.messages()) == ([], [])
        assert sq.sessions(prefix=session_id) == []
        with refused("MESSAGE_NOT_FOUND"):
            operator.get(message)
        with refused("ATTACHMENT_UNAVAILABLE"):
            operator.download(message.attachments[0])
        assert run.wait_for_stop(30)
    for write in (lambda: chat.enqueue("New"), lambda: chat.upload(b"new"), operator.configure):
        with refused("SESSION_DELETED"):
            write()
    operator.delete()
    eventually(lambda: not rows(steerq_server, session_id, CONTENT))
    assert b"alice".hex() not in str(rows(steerq_server, session_id))


def test_a_deleted_sessions_id_is_free_after_retention(sq, chat, operator, session_id, wait):
    old = chat.enqueue("Old", request_id="a")
    operator.delete()
    wait(days=6)
    with refused("SESSION_DELETED"):
        chat.enqueue("Too soon")
    wait(days=2)
    assert sq.sessions(prefix=session_id) == []

    bob = sq.session(session_id, user="bob")
    new = bob.enqueue("New", request_id="a")
    assert (new.message.id != old.message.id, new.revision > old.revision) == (True, True)
    assert [each.config.owner for each in sq.sessions(prefix=session_id)] == ["bob"]
    wait(minutes=1)
    assert bob.messages() == [new.message]
    with operator.watch(after=old.revision) as events:
        assert next(events).reset
