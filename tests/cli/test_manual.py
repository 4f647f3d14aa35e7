import re
from pathlib import Path

import click
import pytest

from steerq_server.cli.app import app
from steerq_server.cli.config_options import default_text
from steerq_server.config import Config

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
OPTION = r"--[a-z][a-z-]+"


def commands(group=app, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def flags(command):
    names = (name for each in command.params for name in [*each.opts, *each.secondary_opts])
    return {name for name in names if name.startswith("--")}


def test_each_command_has_a_row_that_names_only_its_options(offline):
    for name, command in commands():
        (row,) = re.findall(rf"^\| `{name}[ `].*", MANUAL, re.MULTILINE)
        assert set(re.findall(OPTION, row)) <= flags(command), name
        assert name.split()[0] in offline("--help")


def test_the_manual_has_every_option_and_no_other():
    real = {"--help", "--version"}.union(*(flags(command) for _, command in commands()))
    assert set(re.findall(OPTION, MANUAL)) == real


@pytest.mark.parametrize(("name", "field"), Config.model_fields.items(), ids=Config.model_fields)
def test_each_configuration_option_is_described_as_the_server_has_it(name, field):
    default = f"`{default_text(field)}`" if default_text(field) else ""
    assert f"| `--{name.replace('_', '-')}` | {default} | {field.description} |\n" in MANUAL
