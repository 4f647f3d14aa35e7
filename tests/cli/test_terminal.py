import json
import os
import signal
import subprocess
import sys

import pytest

import steerq

MARKUP = "[blink]:smile:[/]"
CODES = ["\x1b]0;", "\x07", "\x1b[2J", "\x9b", "\x7f", "\u202e", "\u2066"]
HOSTILE = f"{MARKUP}{''.join(CODES)}end"
# Ids and names may hold no control character, but they may hold these.
HOSTILE_NAME = f"{MARKUP}\u202e".replace("/", "")


def assert_inert(output):
    assert [code for code in CODES if code in output] == []
    assert "[blink]:smile:" in output
    assert "\\u202e" in output


@pytest.fixture
def hostile(sq, session_id):
    chat = sq.session(session_id + HOSTILE_NAME, user=HOSTILE_NAME)
    file = steerq.File(b"\x1b[2J", name=HOSTILE_NAME)
    return chat.id, chat.enqueue(HOSTILE, attachments=[file], metadata={HOSTILE: HOSTILE}).message


@pytest.mark.parametrize("styled", ["0", "1"])
def test_text_from_others_does_nothing(cli, hostile, session_id, monkeypatch, styled):
    monkeypatch.setenv("TTY_COMPATIBLE", styled)
    session, message = hostile
    for command in (
        ["status", session],
        ["messages", session],
        ["get", session, message.id],
        ["sessions", "--prefix", session_id],
    ):
        assert_inert(cli(*command))
        assert_inert(cli(*command, "--json"))
    assert cli.json("get", session, message.id)["content"] == HOSTILE


def test_text_in_an_error_does_nothing(cli, offline):
    assert_inert(cli.error("status", "s", "--ca", HOSTILE))
    assert_inert(offline.error("status", "s", HOSTILE, status=2))


def test_a_message_cannot_pass_for_another_line_of_a_list(cli, chat):
    chat.enqueue("One\r\ndelivered  Two\rdelivered  Three")
    assert len(cli("messages", chat.id).splitlines()) == 2


def test_watch_on_a_terminal_keeps_the_status_in_view(cli, sq, hostile, on_terminal):
    session, message = hostile
    screen = on_terminal("watch", session)
    assert "1 of 10" in screen.until("1 of 10")
    sq.session(session).cancel(message)
    assert "message_cancelled" in screen.until("0 of 10")
    screen.process.send_signal(signal.SIGINT)
    assert_inert(written := screen.until())
    assert "Traceback" not in written
    assert screen.process.wait() == 130


def test_watch_prints_lines_and_is_quiet_when_its_pipe_closes(cli, chat, spawn):
    watch = spawn("watch", chat.id)
    assert "snapshot" in watch.stdout.readline()
    sent = chat.enqueue("Hello")
    assert watch.stdout.readline().split()[1:] == [
        *("1", "message_queued", sent.message.id, "queued:", "Hello")
    ]
    watch.stdout.close()
    chat.enqueue("Nobody reads this")
    assert watch.stderr.read() == ""


def test_watch_resumes_as_json_and_is_quiet_on_ctrl_c(cli, chat, spawn):
    chat.enqueue("One")
    chat.enqueue("Two")
    watch = spawn("watch", chat.id, "--after", 1, "--json")
    event = json.loads(watch.stdout.readline())
    assert (event["revision"], event["kind"]) == (2, "message_folded")
    watch.send_signal(signal.SIGINT)
    assert watch.stderr.read().strip() == ""
    assert watch.wait() == 130


def test_a_large_file_shows_progress(cli, chat, on_terminal, tmp_path):
    file = tmp_path / HOSTILE_NAME
    file.write_bytes(bytes(5 * 1024 * 1024))
    written = on_terminal("enqueue", chat.id, "--attach", file).until()
    assert "5.0/5.0 MiB" in written
    assert_inert(written)


def test_an_attachment_is_never_written_to_a_terminal(cli, hostile, on_terminal):
    session, message = hostile
    written = on_terminal("download", session, message.attachments[0].upload_id).until()
    assert "Name a file with --output" in written
    assert "\x1b[2J" not in written


def test_output_that_the_locale_cannot_spell_is_escaped(cli, chat, spawn):
    chat.enqueue("日本")
    status = spawn("status", chat.id, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert "\\u65e5\\u672c" in status.stdout.read()


def test_status_imports_nothing_heavy(cli, chat):
    command = [sys.executable, "-X", "importtime", "-m", "steerq_server", "status", chat.id]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {each.rpartition("|")[2].strip() for each in imports.splitlines()}
    assert "grpc" in modules
    heavy = {"sqlalchemy", "pydantic", "asyncpg", "steerq_server.rules", "steerq_server.store"}
    assert modules & heavy == set()
