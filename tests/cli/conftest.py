import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

from steerq_server.cli.app import app


class Cli:
    """Runs `steerq` in this process."""

    def __call__(self, *arguments, input=None):
        result = self._invoke(arguments, input)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def json(self, *arguments, input=None):
        return json.loads(self(*arguments, "--json", input=input))

    def error(self, *arguments, input=None, status=1):
        result = self._invoke(arguments, input)
        assert (result.exit_code, result.stdout) == (status, "")
        assert result.stderr.startswith("Error: ")
        return result.stderr

    def _invoke(self, arguments, input):
        return CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)


@pytest.fixture
def offline():
    """The CLI, with no server set up for it."""
    return Cli()


@pytest.fixture
def cli(steerq_server, monkeypatch):
    """The CLI, as the shared server's admin."""
    monkeypatch.setenv("STEERQ_ADDRESS", steerq_server.address)
    monkeypatch.setenv("STEERQ_TOKEN", steerq_server.token)
    return Cli()


@pytest.fixture
def chat(sq, session_id):
    return sq.session(session_id)


@pytest.fixture
def spawn():
    """Starts `steerq` as a process, which does not outlive the test."""
    processes = []

    def start(*arguments, **options):
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            [sys.executable, "-m", "steerq_server", *map(str, arguments)],
            **{"stdin": subprocess.DEVNULL, "encoding": "utf-8"} | pipes | options,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


class Screen:
    """What a process writes to its terminal."""

    def __init__(self, process, descriptor):
        self.process = process
        self._descriptor = descriptor
        self._written = b""

    def until(self, text=None):
        """All that was written, once it holds `text` or the process has gone."""
        with suppress(OSError):
            while text is None or text.encode() not in self._written:
                if not (chunk := os.read(self._descriptor, 65536)):
                    break
                self._written += chunk
        return self._written.decode(errors="replace")


@pytest.fixture
def on_terminal(spawn, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    descriptors = []

    def start(*arguments):
        ours, theirs = pty.openpty()
        descriptors.append(ours)
        process = spawn(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        return Screen(process, ours)

    yield start
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.fixture
def browser(tmp_path, monkeypatch):
    """A stand-in browser. Calling this gives its arguments and the page's mode and text."""
    seen, script = tmp_path / "seen", tmp_path / "browser"
    program = (
        "import json, os, sys, urllib.request\n"
        "page = urllib.request.url2pathname(sys.argv[1].removeprefix('file://'))\n"
        "facts = [sys.argv[1:], os.stat(page).st_mode & 0o777, open(page).read()]\n"
        f"open({str(seen)!r}, 'w').write(json.dumps(facts) + '\\n')\n"
    )
    # Through sh, since a #! line cannot name a Python whose path has a space.
    script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", program])} "$@"\n')
    script.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(script))
    os.mkfifo(seen)
    with open(os.open(seen, os.O_RDWR)) as visits:  # noqa: PTH123
        yield lambda: json.loads(visits.readline())
