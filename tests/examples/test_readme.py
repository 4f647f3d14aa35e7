import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_readme_program_prints_what_it_says(steerq_server, monkeypatch, capsys):
    monkeypatch.setenv("STEERQ_ADDRESS", steerq_server.address)
    monkeypatch.setenv("STEERQ_TOKEN", steerq_server.token)
    (program,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    exec(program, {})
    assert capsys.readouterr().out == re.search(r"print\(.*\)  # (.*\n)", program)[1]


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("client/**/README.md")]:
        if "node_modules" not in page.parts:
            for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
                assert (page.parent / target).exists(), f"{page.name} links to {target}"
