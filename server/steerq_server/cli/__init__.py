"""The `steerq` command."""

import io
import sys


def main() -> None:
    # Text in any script prints, even where the locale cannot spell it.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from steerq_server.cli.app import app
    except KeyboardInterrupt:
        sys.exit(130)
    app(prog_name="steerq")
