from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import pytest

from tests.service.queue.support import apart, contents, refused

DEFAULTS = (10, True, True)


def store(server, record):
    server.database.sql("DELETE FROM steerq.settings")
    server.database.sql("INSERT INTO steerq.settings VALUES ('message_queue', $1)", record)


def stored(server):
    return [row[0] for row in server.database.sql("SELECT value::text FROM steerq.settings")]


def test_an_update_changes_what_it_names_and_saves_the_whole_record(steerq_server, sq, settings):
    assert astuple(sq.settings.get()) == (DEFAULTS, (*DEFAULTS, "default", False))
    settings(merge_enabled=False)
    updated = settings(max_per_session=0)
    assert updated == sq.settings.get()
    assert astuple(updated) == ((0, False, True), (0, False, True, "setting", False))
    assert stored(steerq_server) == [
        '{"merge_enabled": false, "max_per_session": 0, "auto_merge_enabled": true}'
    ]
    with refused("INVALID_ARGUMENT"):
        settings(max_per_session=-1, merge_enabled=True)
    assert sq.settings.get() == updated


def test_a_repeated_update_does_not_undo_a_later_one(sq, settings, session_id):
    first = settings(max_per_session=1, request_id=session_id)
    settings(max_per_session=2)
    assert settings(max_per_session=1, request_id=session_id) == first
    with refused("REQUEST_ID_REUSED"):
        settings(max_per_session=3, request_id=session_id)
    assert sq.settings.get().effective.max_per_session == 2


def test_concurrent_updates_of_different_fields_all_last(sq, settings):
    changes = [{"max_per_session": 3}, {"merge_enabled": False}, {"auto_merge_enabled": False}]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda change: settings(**change), changes))
    assert astuple(sq.settings.get().settings) == (3, False, False)


@pytest.mark.usefixtures("settings")
def test_an_old_record_takes_defaults_for_what_it_lacks(steerq_server, sq):
    store(steerq_server, '{"merge_enabled": false, "retired": 1}')
    assert astuple(sq.settings.get().effective) == (10, False, True, "setting", False)


@pytest.mark.usefixtures("settings")
@pytest.mark.parametrize(
    "record",
    [
        '{"max_per_session": -1, "auto_merge_enabled": false}',
        '{"max_per_session": true}',
        '{"max_per_session": 1e5000}',
        '{"auto_merge_enabled": 0}',
        "[]",
    ],
)
def test_an_invalid_record_gives_the_defaults_and_a_warning(steerq_server, sq, chat, record):
    warnings = steerq_server.log.count("settings are invalid")
    store(steerq_server, record)
    assert astuple(sq.settings.get().effective) == (*DEFAULTS, "default", False)
    assert chat.enqueue_many(["One", "Two"])[1].folded
    assert steerq_server.log.count("settings are invalid") == warnings + 1
    assert astuple(sq.settings.update(merge_enabled=False).settings) == (10, False, True)


def test_lowering_the_capacity_removes_nothing_and_zero_lifts_it(chat, settings):
    settings(max_per_session=0)
    apart(chat, *"abcdefghijkl")
    settings(max_per_session=1)
    assert (len(contents(chat)), chat.status().capacity) == (12, 1)


def test_the_environment_locks_the_capacity_and_is_never_saved(start_server):
    server = start_server(max_per_session=1)
    with server.client() as sq:
        with refused("SETTING_LOCKED"):
            sq.settings.update(max_per_session=1, merge_enabled=False)
        assert stored(server) == []
        updated = sq.settings.update(auto_merge_enabled=False)
        assert astuple(updated) == ((10, True, False), (1, True, False, "environment", True))
        assert '"max_per_session": 10' in stored(server)[0]
        sq.session("chat").enqueue("One")
        with refused("QUEUE_FULL"):
            sq.session("chat").enqueue("Two")


def test_preferences_are_each_users_own_within_a_tenant(steerq_server, sq, session_id):
    user = session_id
    assert sq.preferences(user).update(during_run="queue").during_run == "queue"
    assert sq.preferences(user).get().during_run == "queue"
    assert sq.preferences(f"{user}-2").get().during_run == "steer"
    with steerq_server.client(steerq_server.create_token(user, "user", "other")) as namesake:
        assert namesake.preferences().get().during_run == "steer"
