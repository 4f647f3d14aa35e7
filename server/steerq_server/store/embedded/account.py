"""The account that Postgres runs as: ours, or an unprivileged one when we are root."""

from __future__ import annotations

import os
import pwd
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steerq_server.failures import StartupError

# Popen's `user` would do this with a real fork, and gRPC's fork handlers then crash the child.
_BECOME = """
import os, sys
os.setgroups([])
os.setgid(int(sys.argv[2]))
os.setuid(int(sys.argv[1]))
os.execv(sys.argv[3], sys.argv[3:])
"""


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @classmethod
    def choose(cls, run_as: str) -> Account:
        if os.geteuid() != 0:
            return cls(os.geteuid(), os.getegid())
        try:
            entry = pwd.getpwnam(run_as)
        except KeyError:
            raise StartupError(
                f"There is no account named {run_as!r} to run Postgres as. Name one that exists."
            ) from None
        if entry.pw_uid == 0:
            raise StartupError("Postgres refuses to run as root. Name an unprivileged account.")
        return cls(entry.pw_uid, entry.pw_gid)

    @property
    def is_ours(self) -> bool:
        return self.uid == os.geteuid()

    def make_private_folder(self, path: Path) -> None:
        path.mkdir(mode=0o700)
        if not self.is_ours:
            os.chown(path, self.uid, self.gid, follow_symlinks=False)

    @contextmanager
    def reaching(self, folder: Path) -> Iterator[tuple[str, int]]:
        """Yield a path to `folder` that works for a child that inherits the yielded descriptor.

        Going by the descriptor skips the parent folders, which may well be closed to the account.
        """
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            by_descriptor = Path(f"/proc/self/fd/{descriptor}")
            if not self.is_ours and not by_descriptor.exists():
                raise StartupError(
                    "As root, the embedded Postgres needs Linux's /proc. "
                    "Run steerq as an ordinary user."
                )
            yield str(folder if self.is_ours else by_descriptor), descriptor
        finally:
            os.close(descriptor)

    def spawn(self, command: Sequence[str | Path], **options: Any) -> subprocess.Popen[str]:
        """Start a program with its output piped, and none of our secrets or PG* variables."""
        if not self.is_ours:
            ids = str(self.uid), str(self.gid)
            command = [sys.executable, "-I", "-S", "-c", _BECOME, *ids, *command]
        return subprocess.Popen(
            command,
            cwd="/",
            env={"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            **options,
        )
