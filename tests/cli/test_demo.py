import json
import re
import signal

import psutil
import pytest

import steerq
from steerq import profile


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The demo's temporary folder. The user's own settings must not reach its server."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("STEERQ_DATABASE_URL", "not a database")
    return folder


def test_the_demo_tells_its_story_and_leaves_nothing(spawn, scratch):
    demo = spawn("demo", "--speed", 1000)
    said, error = demo.communicate()
    assert (demo.returncode, error) == (0, "")
    story = [
        "Starts a turn: Build a URL shortener in Python",
        "Steering",
        "✓ write app.py",
        "Takes the steer: Actually, use TypeScript",
        "✓ write app.ts",
        "Folded into the last queued entry",
        "Done, in TypeScript",
        "Starts a turn: Then add tests / And a README",
        "Stopped the run",
        "Stopped during: write README.md",
        "Starts a turn: Stop! Fix the broken build first",
        "What the server recorded",
    ]
    assert re.search(".*".join(map(re.escape, story)), said, re.DOTALL), said
    assert re.findall(r"delivered .* run (\d)", said) == ["1", "1", "2", "3"]
    assert "\x1b" not in said
    assert list(scratch.iterdir()) == []
    assert profile.load() is None


def test_the_demo_is_quiet_when_its_pipe_closes(spawn, scratch, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    demo = spawn("demo", "--speed", 5)
    assert any("Starts a turn" in each for each in demo.stdout)
    demo.stdout.close()
    assert demo.stderr.read() == ""
    assert demo.wait() != 0
    assert list(scratch.iterdir()) == []


def test_the_web_demo_is_steered_by_hand_until_ctrl_c(on_terminal, browser, scratch):
    screen = on_terminal("demo", "--web", "--speed", 1000)
    _, _, page = browser()
    server = json.loads(next(scratch.glob("*/profile.json")).read_text())
    assert f"{server['http_url']}/#token={server['token']}&amp;session=demo" in page

    with steerq.Client(server["address"], token=server["token"]) as client:
        chat = client.session("demo")
        assert chat.status().config.owner == client.whoami().subject
        chat.enqueue("Write it in Rust \x1b[2J")
        assert "cargo test" in screen.until("Done, in Rust")

    children = psutil.Process(screen.process.pid).children(recursive=True)
    screen.process.send_signal(signal.SIGINT)
    written = screen.until()
    assert screen.process.wait() == 130
    assert [each for each in (server["token"], "\x1b[2J", "Traceback") if each in written] == []
    assert "postgres" not in [each.name() for each in children if each.is_running()]
    assert list(scratch.iterdir()) == []
