"""The data folder: its layout, and the locks that say who is using it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from steerq_server.failures import StartupError

_PATIENCE_SECONDS = 30


def default_data_dir() -> Path:
    """The user's data folder, or the system's for root."""
    return Path("/var/lib/steerq") if os.geteuid() == 0 else platformdirs.user_data_path("steerq")


class DataFolderInUseError(StartupError):
    """A running server owns the folder, and its database is at `url`."""

    def __init__(self, path: Path, pid: str, url: str) -> None:
        super().__init__(
            f"The data folder {path} is in use by another steerq server (process {pid}). "
            "Stop that server, or choose another folder with --data-dir."
        )
        self.url = url


class DataFolder:
    """The kernel drops a lock when its holders die, so none of these is ever stale."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.cluster = self.path / "postgres"
        self.log = self.path / "postgres.log"

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Held while a server starts, or a short command runs Postgres. Others wait for it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._open("turn.lock") as file:
            _wait_for_lock(
                file, f"Another steerq command is still busy with {self.path}. Try again later."
            )
            yield

    @contextmanager
    def ownership(self, url: str) -> Iterator[None]:
        """Held for a server's whole life. Tells others where its database is. Take a turn first."""
        with self._open("server.lock") as file:
            if not _try_lock(file):
                pid, _, their_url = file.read().partition(" ")
                raise DataFolderInUseError(self.path, pid, their_url)
            file.truncate()
            file.write(f"{os.getpid()} {url}")
            file.flush()
            yield

    @contextmanager
    def cluster_lock(self) -> Iterator[int]:
        """Yield a descriptor for Postgres to inherit, once every earlier Postgres has gone."""
        with self._open("postgres.lock") as file:
            _wait_for_lock(
                file,
                f"An earlier Postgres is still running on {self.cluster}. Stop it with "
                "`kill -INT` and the process id on the first line of postmaster.pid there.",
            )
            yield file.fileno()

    def _open(self, name: str) -> IO[str]:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        return os.fdopen(os.open(self.path / name, flags, 0o600), "r+", encoding="utf-8")


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_for_lock(file: IO[str], complaint: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _try_lock(file):
        if time.monotonic() > deadline:
            raise StartupError(complaint)
        time.sleep(0.01)
