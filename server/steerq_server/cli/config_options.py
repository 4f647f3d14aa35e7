"""The fields of Config as command-line options. Config alone parses and checks their values."""

from datetime import timedelta
from pathlib import Path
from typing import Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from steerq_server.cli.connecting import not_empty
from steerq_server.config import Config, Listener

_METAVARS = {Listener: "HOST:PORT", timedelta: "DURATION", Path: "PATH", int: "N"}
_UNITS = {"d": 86400, "s": 1}


def config_options(*names: str) -> list[click.Parameter]:
    """The named fields, or all. One that is not given is None, which leaves it to Config."""
    return [_option(name, Config.model_fields[name]) for name in names or Config.model_fields]


def _option(name: str, field: FieldInfo) -> click.Option:
    flag = name.replace("_", "-")
    default = default_text(field)
    text = f"{field.description} [default: {default}]" if default else field.description
    if field.annotation is bool:
        return click.Option([f"--{flag}/--no-{flag}"], default=None, help=text)
    return click.Option([f"--{flag}"], metavar=_metavar(name, field), callback=not_empty, help=text)


def default_text(field: FieldInfo) -> str:
    """The default as it would be typed; empty if there is none."""
    if isinstance(field.default, timedelta):
        seconds = field.default.total_seconds()
        for unit, size in _UNITS.items():
            if seconds % size == 0:
                return f"{seconds / size:g}{unit}"
        return f"{seconds * 1000:g}ms"
    return "" if field.default is None or field.default is False else str(field.default)


def _metavar(name: str, field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return "|".join(get_args(field.annotation))
    kind = next(iter(get_args(field.annotation)), field.annotation)
    return _METAVARS.get(kind) or ("URL" if name.endswith("_url") else "TEXT")  # type: ignore[arg-type]
