import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = ROOT / ".tools/uv/bin/uv"

pytestmark = pytest.mark.timeout(300)  # With a cold cache, these download packages.


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(project, folder):
    """The wheel, made from the source distribution so that both are known to be whole."""
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, project, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def install(folder, *requirements):
    run(UV, "venv", "--python", sys.executable, folder / "venv", cwd=folder)
    python = folder / "venv/bin/python"
    run(UV, "pip", "install", "--python", python, *requirements, cwd=folder)
    return python


def project_of(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def client_wheel(tmp_path_factory):
    return build(ROOT / "client", tmp_path_factory.mktemp("client"))


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_the_client_alone_makes_a_round_trip(
    age, client_wheel, steerq_server, session_id, tmp_path
):
    floors = [
        f"{each.replace('>=', '==')}.*" for each in project_of(ROOT / "client")["dependencies"]
    ]
    python = install(tmp_path, client_wheel, *(floors if age == "oldest" else []))

    listing = run(UV, "pip", "list", "--python", python, "--format=json", cwd=tmp_path)
    versions = {each["name"]: each["version"] for each in json.loads(listing)}
    assert versions["protobuf"].startswith("5.29.") == (age == "oldest")
    assert versions.keys() - {"typing-extensions"} == {
        "googleapis-common-protos",
        "grpcio",
        "grpcio-status",
        "protobuf",
        "steerq-client",
        "tenacity",
    }
    assert not list(tmp_path.glob("venv/lib/*/site-packages/steerq_server"))

    script = Path(__file__).with_name("round_trip.py")
    server = {"STEERQ_ADDRESS": steerq_server.address, "STEERQ_TOKEN": steerq_server.token}
    printed = run(python, "-I", "-Werror", script, session_id, cwd=tmp_path, **server)
    assert json.loads(printed) == {
        "turn": ["héllo", "delivered", {"n": [1, None]}],
        "file": "bytes",
        "steer": [{"role": "user", "content": "世界"}],
        "refusal": "NO_ACTIVE_RUN",
    }


def test_importing_the_sdk_loads_no_framework_and_no_server(tmp_path):
    code = "import sys, steerq, steerq.transcript; print(*sys.modules)"
    loaded = {name.split(".")[0] for name in run(sys.executable, "-c", code, cwd=tmp_path).split()}
    frameworks = {"agents", "langchain", "langchain_core", "langgraph", "openai", "pydantic_ai"}
    assert "grpc" in loaded
    assert loaded & {*frameworks, "asyncpg", "pydantic", "steerq_server"} == set()


def test_both_distributions_agree_on_the_sdk():
    whole, client = project_of(ROOT), project_of(ROOT / "client")
    assert set(client["dependencies"]) <= set(whole["dependencies"])
    for field in ("version", "requires-python", "optional-dependencies"):
        assert client[field] == whole[field]


def test_a_users_project_runs_the_documented_test_on_the_installed_wheel(tmp_path):
    python = install(tmp_path, build(ROOT, tmp_path), "pytest")
    project = tmp_path / "project"
    project.mkdir()
    files = re.findall(
        r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL
    )
    for name, code in files:
        (project / name).write_text(code)
    assert "1 passed" in run(python, "-m", "pytest", cwd=project)
