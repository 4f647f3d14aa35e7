"""A replica skips the read for a session that only it writes. Each assumption is then broken."""

from datetime import timedelta

import pytest

import steerq


@pytest.fixture
def warm(start_server):
    """A session whose next command is decided from memory."""
    server = start_server(poll_interval="1h")
    with server.client() as client:
        chat = client.session("chat")
        chat.enqueue("one", request_id="first")
        chat.enqueue("two")
        yield server, chat


def test_settings_changed_elsewhere_are_obeyed(warm):
    server, chat = warm
    server.database.sql(
        """INSERT INTO steerq.settings VALUES ('message_queue', '{"auto_merge_enabled": false}')"""
    )
    assert not chat.enqueue("three").folded


def test_the_database_still_tells_the_time(warm):
    server, chat = warm
    before = chat.enqueue("three", model="a").message.queued_at
    server.database.advance_clock(timedelta(days=1))
    assert chat.enqueue("four", model="b").message.queued_at - before > timedelta(days=1)


def test_a_replay_is_noticed(warm):
    _, chat = warm
    assert chat.enqueue("one", request_id="first").message.content == "one"
    with pytest.raises(steerq.SteerqError, match="different request"):
        chat.enqueue("other", request_id="first")
    assert [each.content for each in chat.status().queue] == ["one\n\ntwo"]


def test_a_replay_is_not_refused_beside_a_command_that_writes(warm):
    server, chat = warm
    with server.client() as client:
        client.settings.update(max_per_session=2)
    chat.enqueue("keyed", coalesce_key="k")
    replay, replaced = chat.enqueue_many(
        [{"content": "one", "request_id": "first"}, {"content": "new", "coalesce_key": "k"}]
    )
    assert (replay.message.content, replaced.coalesced) == ("one", True)


def test_a_session_that_the_database_has_lost_is_not_written_from_memory(warm):
    """As after a failover to a lagging standby, behind a proxy that keeps connections open."""
    server, chat = warm
    for table in ("sessions", "messages", "pieces", "events", "receipts"):
        server.database.sql(f"DELETE FROM steerq.{table}")
    assert chat.enqueue("three").message.content == "three"
    assert [each.content for each in chat.status().queue] == ["three"]
