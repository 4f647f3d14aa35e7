from importlib.metadata import version

import pytest


@pytest.fixture
def queue(chat):
    """Three entries, kept apart by their models."""
    return [chat.enqueue(text, model=text).message.id for text in ("One", "Two", "Three")]


def queued(chat):
    return [each.content for each in chat.status().queue]


def test_version(offline):
    assert offline("--version") == f"steerq {version('steerq')}\n"


def test_status_lists_messages_as_the_agent_will_get_them(cli, chat, queue):
    with chat.run() as run:
        steer = chat.steer("First").message
        chat.pause()
        shown = cli("status", chat.id)
        assert cli.json("status", chat.id) == chat.status().to_dict()
    assert run.id in shown
    assert "3 of 10, paused" in shown
    places = [shown.index(each) for each in (steer.id, *queue)]
    assert places == sorted(places)


def test_status_of_an_unknown_session_says_so(cli, chat):
    assert "nothing has been sent to it" in cli("status", chat.id)


def test_messages_filters_and_orders(cli, chat, queue):
    chat.cancel(queue[0])
    found = cli.json("messages", chat.id, "--state", "queued", "--newest-first", "--limit", 5)
    assert [each["content"] for each in found] == ["Three", "Two"]
    assert cli("messages", chat.id).startswith("cancelled  One\n")
    assert cli("messages", chat.id, "--state", "failed") == "No messages.\n"


def test_get_finds_a_message_by_its_request(cli, chat):
    message = chat.enqueue("One", request_id="r").message
    assert cli.json("get", chat.id, "--request-id", "r") == message.to_dict()


def test_sessions_says_what_each_is_doing(cli, sq, session_id):
    sq.session(f"{session_id}-a", user="alice").enqueue("Hi")
    sq.session(f"{session_id}-b").pause()
    _, ready, paused = map(str.split, cli("sessions", "--prefix", session_id).splitlines())
    assert ready[:3] + ready[-2:] == [f"{session_id}-a", "ready", "1", "alice", "default"]
    assert paused[:3] == [f"{session_id}-b", "paused", "0"]
    active = cli.json("sessions", "--prefix", session_id, "--active")
    assert [each["id"] for each in active] == [f"{session_id}-a"]


def test_cancel_and_clear(cli, chat, queue):
    assert "[MESSAGE_CHANGED]" in cli.error("cancel", chat.id, queue[1], "--if-version", 2)
    assert cli("cancel", chat.id, queue[1]).startswith("cancelled  Two")
    assert queued(chat) == ["One", "Three"]
    assert cli("clear", chat.id) == "Withdrew 2 messages.\n"
    assert queued(chat) == []


def test_reorder_and_merge(cli, chat, queue):
    cli("reorder", chat.id, *reversed(queue))
    assert cli.json("merge", chat.id, queue[0], "--above", queue[1])["id"] == queue[1]
    assert queued(chat) == ["Three", "Two\n\nOne"]


def test_promote_and_demote(cli, chat, queue):
    with chat.run():
        assert cli.json("promote", chat.id, queue[0])["state"] == "steering"
        cli("demote", chat.id, queue[0])
        assert queued(chat) == ["Two", "Three", "One"]


def test_send_now_marks_those_named_or_all(cli, chat, queue):
    assert cli.json("send-now", chat.id, queue[1])["message_ids"] == [queue[1]]
    cli("send-now", chat.id)
    assert [each.send_now for each in chat.status().queue] == [True] * 3


def test_retry_revives_a_failed_message(cli, chat):
    with chat.run() as run:
        failed = chat.steer("Again").message
        run.reject(run.pull(), "guardrail")
    assert "reason: guardrail" in cli("messages", chat.id)
    cli("retry", chat.id, failed.id)
    assert queued(chat) == ["Again"]


def test_claim_parked_prints_the_whole_text_once(cli, chat):
    text = "A long steer.\n" * 50
    with chat.run():
        cli("steer", chat.id, text, "--park")
    assert text in cli("claim-parked", chat.id)
    assert cli.json("claim-parked", chat.id) == []


def test_stop_holds_the_queue_until_resume(cli, chat, queue):
    with chat.run(on_stop="signal") as run:
        assert "[RUN_REPLACED]" in cli.error("stop", chat.id, "--run-id", "another")
        assert cli("stop", chat.id).startswith(f"Stopping run {run.id}. ")
    assert "and 3 held" in cli("status", chat.id)
    assert cli("stop", chat.id, "--run-id", run.id) == "No run is live.\n"
    cli("resume", chat.id)
    assert [each.held for each in chat.status().queue] == [False] * 3


def test_stop_can_clear_the_queue(cli, chat, queue):
    with chat.run(on_stop="signal"):
        cli("stop", chat.id, "--then", "clear")
    assert queued(chat) == []


def test_a_stop_between_runs_says_what_it_did_to_the_queue(cli, chat, queue):
    assert "No run is live. Whatever was waiting is held" in cli("stop", chat.id)
    assert "is withdrawn" in cli("stop", chat.id, "--then", "clear")
    assert queued(chat) == []


def test_pause(cli, chat):
    cli("pause", chat.id)
    assert chat.status().paused


def test_approve_carries_the_answer(cli, chat):
    with chat.run() as run:
        run.pause("May I push?")
    assert "May I push?" in cli("status", chat.id)
    cli("approve", chat.id, run.id, "--payload", '{"ok": true}')
    assert chat.status().run.resume_payload == {"ok": True}


def test_configure_changes_only_what_is_named(cli, chat):
    cli("configure", chat.id, "--owner", "alice", "--member", "bob", "--member", "carol")
    config = cli.json("configure", chat.id, "--pool", "coders")
    assert (config["owner"], config["members"]) == ("alice", ["bob", "carol"])
    cli("configure", chat.id, "--member", "")
    config = chat.status().config
    assert (config.members, config.pool) == ([], "coders")


def test_delete_must_be_meant(cli, chat, queue):
    assert "--yes" in cli.error("delete", chat.id, status=2)
    assert len(queued(chat)) == 3
    cli("delete", chat.id, "--yes")
    assert "[SESSION_DELETED]" in cli.error("enqueue", chat.id, "Hi")


def test_settings_changes_only_what_is_named(cli, settings):
    cli("settings", "--no-auto-merge")
    cli("settings", "--max-per-session", 0)
    assert cli.json("settings")["settings"] == {
        "max_per_session": 0,
        "merge_enabled": True,
        "auto_merge_enabled": False,
    }
    assert "auto_merge_enabled  false" in cli("settings")


def test_preferences(cli, session_id):
    assert cli.json("preferences", "--user", session_id) == {"during_run": "steer"}
    cli("preferences", "--user", session_id, "--during-run", "queue")
    assert cli("preferences", "--user", session_id).split() == ["during_run", "queue"]
