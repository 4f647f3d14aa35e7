import subprocess
import sys

import pytest


@pytest.fixture
def run_example(example_environment, pytestconfig):
    def run(name):
        script = pytestconfig.rootpath / "client/examples" / name
        done = subprocess.run(
            [sys.executable, script], capture_output=True, text=True, timeout=50, check=False
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


def test_the_tool_loop_takes_a_steer_after_the_whole_batch(run_example):
    assert run_example("tool_loop.py") == [
        "user: Write a parser",
        "assistant: Looking.",
        "tool: read_files finished",
        "tool: run_tests finished",
        "user: Use TypeScript",
        "assistant: Done: Write a parser + Use TypeScript",
        "The steer was delivered.",
    ]


def test_the_parent_passes_a_steer_to_its_children_and_collects_their_reports(run_example):
    assert run_example("coordinator.py") == [
        "Done: Review the release: the api + Be brief",
        "Done: Review the release: the docs + Be brief",
        "Done: Review the release: the tests + Be brief",
        "The parent's run completed.",
    ]
