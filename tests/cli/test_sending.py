import codecs
import os

import pytest


def test_enqueue_says_what_became_of_the_message(cli, chat):
    first, second = cli("enqueue", chat.id, "One"), cli("enqueue", chat.id, "Two")
    (entry,) = chat.status().queue
    assert entry.content == "One\n\nTwo"
    assert first == f"Queued: {entry.id}\n"
    assert second == f"Folded into the last queued entry: {entry.id}\n"


def test_options_reach_the_message(cli, chat):
    sent = cli.json(
        *("enqueue", chat.id, "Hi", "--user", "zoë", "--model", "large", "--task-id", "t1"),
        *("--metadata", '{"k": [1, "é"]}', "--plan-mode", "--context-file", "src/app.py"),
        *("--kind", "clarification", "--coalesce-key", "key", "--request-id", "r1"),
    )
    message = chat.get(request_id="r1")
    assert sent["message"] == message.to_dict()
    assert (message.queued_by, message.model, message.task_id) == ("zoë", "large", "t1")
    assert (message.metadata, message.plan_mode) == ({"k": [1, "é"]}, True)
    assert (message.kind, message.coalesce_key) == ("clarification", "key")
    assert [each.path for each in message.context_files] == ["src/app.py"]


def test_it_acts_as_an_agent_or_a_workflow(cli, chat):
    cli("enqueue", chat.id, "One", "--agent-task", "t", "--agent-session", "s")
    cli("enqueue", chat.id, "Two", "--system", "workflow")
    agent, workflow = chat.status().queue
    assert (agent.sender_task_id, agent.sender_session_id) == ("t", "s")
    assert workflow.queued_by == "workflow"


def test_a_repeated_request_id_takes_effect_once(cli, chat):
    for _ in range(2):
        cli("enqueue", chat.id, "Once", "--request-id", "r")
    assert [each.content for each in chat.status().queue] == ["Once"]


def test_steer_and_send_reach_a_live_run(cli, chat):
    with chat.run(preemption=True) as run:
        assert cli("steer", chat.id, "One", "--preempt").startswith("Steering")
        assert cli("send", chat.id, "Two", "--run-id", run.id).startswith("Steering")
        assert [(each.content, each.preempt) for each in run.pull()] == [
            ("One", True),
            ("Two", False),
        ]


def test_a_steer_with_no_run_says_why_it_was_queued(cli, chat):
    assert "[NO_ACTIVE_RUN]" in cli.error("steer", chat.id, "Strictly", "--strict")
    assert cli("steer", chat.id, "Hi").startswith("Queued, since no run is live")
    assert [each.content for each in chat.status().queue] == ["Hi"]


def test_interrupt_stops_the_run(cli, chat):
    with chat.run(on_stop="signal") as run:
        assert cli("interrupt", chat.id, "Wrong repo").startswith("Stopped the run")
        assert run.wait_for_stop(30)
    assert [(each.content, each.send_now) for each in chat.status().queue] == [("Wrong repo", True)]


def test_append_adds_to_the_last_entry(cli, chat):
    chat.enqueue("One")
    cli("append", chat.id, input="Two\n")
    assert chat.status().queue[0].content == "One\n\n---\n\nTwo"


def test_an_edit_never_erases_text_that_folded_in(cli, chat):
    entry = chat.enqueue("One").message
    chat.enqueue("Two")
    assert "--if-version" in cli.error("edit", chat.id, entry.id, "Three")
    assert chat.get(entry).content == "One\n\nTwo"
    cli("edit", chat.id, entry.id, "--if-version", 2, input="Three\n")
    assert chat.get(entry).content == "Three"


def test_an_edit_of_a_field_keeps_the_text(cli, chat):
    entry = chat.enqueue("One", plan_mode=True).message
    edited = cli.json("edit", chat.id, entry.id, "--no-plan-mode", input="Not for steerq")
    assert (edited["content"], edited["plan_mode"]) == ("One", False)


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_input_in_any_script_arrives_as_it_was_written(cli, chat, start, ending):
    lines = ["  日本語 العربية", "", "Привет 👩‍👩‍👧 e\u0301"]
    cli("enqueue", chat.id, input=start + "".join(each + ending for each in lines).encode())
    (message,) = chat.status().queue
    assert message.content == "\n".join(lines)
    assert cli("get", chat.id, message.id).endswith(f"\n{message.content}\n")


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le"])
def test_input_that_is_not_utf8_is_refused(cli, chat, encoding):
    assert "not UTF-8" in cli.error("enqueue", chat.id, input="привет мир".encode(encoding))
    assert chat.status().revision == 0


def test_an_argument_that_is_not_utf8_is_refused(cli, chat):
    assert "not UTF-8" in cli.error("enqueue", chat.id, os.fsdecode(b"caf\xe9"))


def test_an_attachment_goes_up_and_comes_down(cli, chat, tmp_path):
    file, copy = tmp_path / "план.txt", tmp_path / "copy"
    file.write_text("The plan\n")
    sent = cli.json("enqueue", chat.id, "--attach", file, "--attach", "https://example.com/a.png")
    upload, link = sent["message"]["attachments"]
    assert (upload["name"], link["uri"]) == ("план.txt", "https://example.com/a.png")
    assert upload["upload_id"] in cli("get", chat.id, sent["message"]["id"])
    assert cli("download", chat.id, upload["upload_id"]) == "The plan\n"
    assert cli.json("download", chat.id, upload["upload_id"], "-o", copy) == {"path": str(copy)}
    assert copy.read_text() == "The plan\n"

    nowhere = tmp_path / "missing" / "copy"
    error = cli.error("download", chat.id, upload["upload_id"], "-o", nowhere)
    assert f"No such file or directory: '{nowhere}'" in error
