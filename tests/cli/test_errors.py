"""Each mistake is named, with no traceback (which `Cli` would raise), and changes nothing."""

import socket

import pytest


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "input", "status", "cause"),
    [
        (["enqueue", " \n"], None, 1, "blank"),
        (["enqueue"], "", 1, "blank"),
        (["enqueue"], "x" * 2_000_000, 1, "1,048,576"),
        (["enqueue"], "é" * 600_000, 1, "1,048,576"),
        (["steer"], "x" * 16_001, 1, "16,000"),
        (["enqueue", "Hi", "--attach", "no-such-file"], None, 1, "No such file"),
        (["enqueue", "Hi", "--metadata", "{'a': 1}"], None, 2, "not JSON"),
        (["enqueue", "Hi", "--metadata", "[1]"], None, 2, "JSON object"),
        (["enqueue", "Hi", "--metadata", '{"a": NaN}'], None, 1, "metadata"),
        (["enqueue", "Hi", "--user", "a", "--system", "server"], None, 1, "only one"),
        (["enqueue", "Hi", "--user", ""], None, 1, "user"),
        (["enqueue", "Hi", "--modle", "m"], None, 2, "--model"),
        (["cancel", "msg_unknown"], None, 1, "MESSAGE_NOT_FOUND"),
        (["stop", "--run-id", ""], None, 2, "empty"),
        (["get"], None, 2, "MESSAGE or --request-id"),
        (["status", "--address", "a b"], None, 1, "HOST:PORT"),
        (["status", "--ca", "no-such-file"], None, 1, "CA file"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_bad_request(cli, chat, arguments, input, status, cause):
    command, *rest = arguments
    assert cause in cli.error(command, chat.id, *rest, input=input, status=status)
    assert chat.status().revision == 0


@pytest.mark.parametrize("session", ["", "x" * 257, "a\tb", "caf\udce9"], ids=range(4))
def test_a_bad_id(cli, session):
    assert "session_id" in cli.error("enqueue", session, "Hi")


def test_a_missing_or_wrong_token(cli, chat, monkeypatch):
    monkeypatch.setenv("STEERQ_TOKEN", "sq_wrong_secret")
    error = cli.error("enqueue", chat.id, "Hi")
    assert "[UNAUTHENTICATED]" in error
    assert "secret" not in error
    monkeypatch.delenv("STEERQ_TOKEN")
    assert "STEERQ_TOKEN" in cli.error("enqueue", chat.id, "Hi")
    assert chat.status().revision == 0


@pytest.mark.parametrize("command", [["status"], ["watch"], ["enqueue", "Hi"]])
def test_no_server_is_reported_without_waiting_for_one(cli, closed_port, command):
    address = f"127.0.0.1:{closed_port}"
    error = cli.error(command[0], "s", *command[1:], "--address", address, "--timeout", 3600)
    assert f"{address}: connection refused" in error
    assert "--request-id" not in error


def test_a_request_whose_fate_is_unknown_says_how_to_settle_it(cli):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        error = cli.error("clear", "s", "--address", address, "--timeout", 0.2, "--request-id", "r")
    assert error.endswith("--request-id r\n")


def test_a_mistyped_command_gets_a_suggestion(offline):
    assert "'status'" in offline.error("stauts", status=2)


@pytest.mark.parametrize("command", [["migrate"], ["token", "list"]])
def test_an_unreachable_database(offline, closed_port, command):
    url = f"postgres://me:secret@127.0.0.1:{closed_port}/db"
    error = offline.error(*command, "--database-url", url)
    assert f"127.0.0.1:{closed_port}" in error
    assert "secret" not in error
