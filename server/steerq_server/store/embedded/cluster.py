"""Creates a database cluster, and runs Postgres's programs on it."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from steerq_server.failures import StartupError
from steerq_server.store.embedded.account import Account
from steerq_server.store.embedded.binaries import Binaries

SUPERUSER = "steerq"
PORT = "5432"  # Only names the socket file.
# A socket's path holds about 100 bytes, which neither the data folder nor $TMPDIR promises.
SOCKET_FOLDER_PREFIX = "/tmp/steerq-socket-"

# Given on the command line, so that a new version of steerq applies them to an old cluster.
_SETTINGS = {
    "listen_addresses": "",
    "port": PORT,
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "256MB",
    "max_wal_size": "2GB",
    "max_connections": "200",
    "jit": "off",
    "logging_collector": "off",
    "log_destination": "stderr",
    "log_checkpoints": "off",
    # An ERROR, a DETAIL or a statement may quote a user's message. "log" ranks above "error".
    "log_min_messages": "log",
    "log_error_verbosity": "terse",
    "log_min_error_statement": "panic",
    "log_parameter_max_length": "0",
}


@contextmanager
def doomed_process_group(socket_folder: Path) -> Iterator[int]:
    """Yield a process group that is told to shut down when we leave or die, even by SIGKILL.

    Its leader waits for the end of a pipe that only we hold. Ctrl-C goes to our own group, so
    Postgres is still there for our last commits. SIGINT is Postgres's fast, clean shutdown.
    """
    script = 'trap "" INT TERM HUP; read -r _; kill -INT 0; rm -rf -- "$0"'
    with subprocess.Popen(
        ["/bin/sh", "-c", script, socket_folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        process_group=0,
    ) as leader:
        yield leader.pid


@dataclass(frozen=True)
class Cluster:
    path: Path
    account: Account
    binaries: Binaries
    process_group: int
    lock: int
    """Inherited by every Postgres process. Since we got it, no earlier one is left."""

    def prepare(self) -> None:
        """Create the cluster if there is none, and check that we can run it."""
        if not self.path.exists():
            self._create()
        version_file = self.path / "PG_VERSION"
        owner = self.path.stat().st_uid
        if owner != self.account.uid:
            raise StartupError(
                f"{self.path} belongs to user {owner}, but Postgres would run as user "
                f"{self.account.uid}. Run it as that owner, or choose another data folder."
            )
        if not version_file.exists():
            raise StartupError(
                f"{self.path} is not a Postgres cluster. Choose another data folder."
            )
        version = version_file.read_text().strip()
        if version != self.binaries.major_version:
            raise StartupError(
                f"{self.path} was written by PostgreSQL {version}, but this is PostgreSQL "
                f"{self.binaries.major_version}. Convert it with pg_upgrade, serve it with "
                f"PostgreSQL {version} and give steerq its URL, or choose another data folder."
            )

    def launch(self, socket_folder: Path) -> subprocess.Popen[str]:
        # After a crash these name a process id that may since have gone to something else.
        # A Postgres that someone started by hand keeps its file, and ours then refuses to start.
        (socket_folder / f".s.PGSQL.{PORT}.lock").unlink(missing_ok=True)
        pid_file = self.path / "postmaster.pid"
        with suppress(FileNotFoundError):
            if f"\n{SOCKET_FOLDER_PREFIX}".encode() in pid_file.read_bytes():
                pid_file.unlink()
        settings = _SETTINGS | {"unix_socket_directories": str(socket_folder)}
        return self._spawn("postgres", self.path, *(f"--{k}={v}" for k, v in settings.items()))

    def _create(self) -> None:
        """Build it under another name, so that a crash never leaves half a cluster."""
        draft = self.path.with_suffix(".initdb")
        shutil.rmtree(draft, ignore_errors=True)
        self.account.make_private_folder(draft)
        # Trust is safe: there is no TCP, and the socket's folder is private.
        options = (f"--username={SUPERUSER}", "--auth=trust", "--encoding=UTF8", "--locale=C")
        with self._spawn("initdb", draft, *options) as initdb:
            output, _ = initdb.communicate()
        if initdb.returncode:
            raise StartupError(f"Could not create a database in {self.path}:\n{output.strip()}")
        draft.rename(self.path)
        parent = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)

    def _spawn(self, program: str, folder: Path, *options: str) -> subprocess.Popen[str]:
        with self.account.reaching(folder) as (path, descriptor):
            return self.account.spawn(
                [self.binaries.folder / program, "-D", path, *options],
                pass_fds=(descriptor, self.lock),
                process_group=self.process_group,
            )
