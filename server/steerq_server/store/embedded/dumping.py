"""Dumps the embedded database with the bundled pg_dump, which few machines have a match for."""

import os
import subprocess
from typing import BinaryIO

from steerq_server.failures import StartupError
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.embedded.account import Account
from steerq_server.store.embedded.binaries import find_binaries
from steerq_server.store.tables import SCHEMA

# Postgres 15 and 16 do not know it.
_NEWER_SETTING = b"SET transaction_timeout = 0;\n"


def dump(address: DatabaseAddress, output: BinaryIO) -> None:
    """Writes SQL that psql can load into an empty database of Postgres 15 or newer."""
    folder = find_binaries(Account(os.geteuid(), os.getegid()), None).folder
    options = [f"--schema={SCHEMA}", "--no-owner", "--no-privileges"]
    with subprocess.Popen(
        [folder / "pg_dump", *options, address.url], stdout=subprocess.PIPE
    ) as run:
        assert run.stdout
        output.writelines(line for line in run.stdout if line != _NEWER_SETTING)
    if run.returncode:
        raise StartupError("pg_dump failed, so the dump is not whole.")
