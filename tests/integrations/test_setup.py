"""Installing an adapter, and following its example and its page."""

import importlib
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FRAMEWORKS = {"pydantic_ai": "pydantic_ai", "openai_agents": "agents", "langchain": "langchain"}

each_adapter = pytest.mark.parametrize("adapter", FRAMEWORKS)


def example(adapter):
    return ROOT / "client" / "examples" / f"{adapter}_agent.py"


def test_importing_steerq_loads_no_framework():
    code = "import sys, steerq, steerq.integrations; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "steerq" in loaded
    assert not {*FRAMEWORKS.values(), "langchain_core", "langgraph", "openai"}.intersection(loaded)


@each_adapter
def test_a_missing_framework_says_what_to_install(adapter, monkeypatch):
    framework = FRAMEWORKS[adapter]
    for name in list(sys.modules):
        if name.startswith((f"steerq.integrations.{adapter}", f"{framework}.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, framework, None)
    extra = adapter.replace("_", "-")
    with pytest.raises(ImportError, match=rf"extra \[{extra}\].*pip install --upgrade {extra}"):
        importlib.import_module(f"steerq.integrations.{adapter}")


@each_adapter
def test_the_example_is_steered_and_approved(adapter, steerq_server, monkeypatch, capsys):
    monkeypatch.setenv("STEERQ_ADDRESS", steerq_server.address)
    monkeypatch.setenv("STEERQ_TOKEN", steerq_server.create_token("example", "service"))
    for name in [name for name in os.environ if name.endswith("_API_KEY")]:
        monkeypatch.delenv(name)
    monkeypatch.syspath_prepend(example(adapter).parent)
    sys.modules.pop("scenario", None)  # Its events belong to the last example's loop.
    # In this process, which has paid for the imports, but apart from its event loop.
    with ThreadPoolExecutor() as thread:
        thread.submit(runpy.run_path, str(example(adapter)), run_name="__main__").result()
    assert capsys.readouterr().out == "Approving deploy\nDeployed to staging\n"


@each_adapter
def test_the_pages_snippets_are_the_examples(adapter):
    page = (ROOT / "docs" / f"{adapter.replace('_', '-')}.md").read_text()
    source = " ".join(example(adapter).read_text().split())
    snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert snippets
    for paragraph in "\n\n".join(snippets).split("\n\n"):
        assert " ".join(paragraph.split()) in source
