"""Starts and stops the embedded Postgres."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Self

from steerq_server.failures import StartupError
from steerq_server.store.address import DatabaseAddress
from steerq_server.store.embedded.account import Account
from steerq_server.store.embedded.binaries import find_binaries
from steerq_server.store.embedded.cluster import (
    PORT,
    SOCKET_FOLDER_PREFIX,
    SUPERUSER,
    Cluster,
    doomed_process_group,
)
from steerq_server.store.embedded.folder import DataFolder, DataFolderInUseError
from steerq_server.store.embedded.supervisor import Supervisor


class EmbeddedPostgres:
    """A Postgres on `data_dir`, started again if it crashes, and stopped if this process dies.

    Postgres refuses to run as root, so for root it runs as `run_as`; any process of that account
    can read the data. `binaries` is a `bin` folder to use in place of the bundled PostgreSQL.
    `address` stays the same when one instance is stopped and started.
    """

    def __init__(
        self, data_dir: Path, *, run_as: str = "nobody", binaries: Path | None = None
    ) -> None:
        self._folder = DataFolder(data_dir)
        self._run_as = run_as
        self._binaries = binaries
        self._resources = ExitStack()
        self._supervisor: Supervisor | None = None
        self._socket_folder = Path(SOCKET_FOLDER_PREFIX + secrets.token_hex(8))
        self.address = DatabaseAddress.parse(
            f"postgresql://{SUPERUSER}@/postgres"
            f"?host={self._socket_folder}&port={PORT}&sslmode=disable"
        )

    @property
    def pid(self) -> int:
        """The postmaster's process id, which changes when it is started again."""
        if self._supervisor is None:
            raise RuntimeError("the embedded Postgres is not started")
        return self._supervisor.process.pid

    @property
    def running(self) -> bool:
        return self._supervisor is not None and self._supervisor.process.poll() is None

    def start(self) -> DatabaseAddress:
        """Return once Postgres accepts connections, or raise StartupError."""
        with _explained(), self._folder.turn():
            return self._start_in_turn()

    def stop(self) -> None:
        """Shut down cleanly, and return once Postgres has gone. Does nothing if not started."""
        self._supervisor = None
        self._resources.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start_in_turn(self) -> DatabaseAddress:
        with ExitStack() as stack:
            stack.enter_context(self._folder.ownership(self.address.url))
            account = Account.choose(self._run_as)
            cluster = Cluster(
                self._folder.cluster,
                account,
                find_binaries(account, self._binaries),
                lock=stack.enter_context(self._folder.cluster_lock()),
                process_group=stack.enter_context(doomed_process_group(self._socket_folder)),
            )
            cluster.prepare()
            account.make_private_folder(self._socket_folder)
            supervisor = Supervisor(partial(cluster.launch, self._socket_folder), self._folder.log)
            stack.callback(supervisor.stop)
            supervisor.wait_until_ready()
            self._supervisor, self._resources = supervisor, stack.pop_all()
        return self.address


@contextmanager
def shared(data_dir: Path, *, run_as: str = "nobody") -> Iterator[DatabaseAddress]:
    """Yield the database of the server running on `data_dir`, or else run it for the duration."""
    postgres = EmbeddedPostgres(data_dir, run_as=run_as)
    with ExitStack() as stack:
        with _explained():
            # Keeping the turn makes others wait, rather than use a Postgres that is about to go.
            stack.enter_context(DataFolder(data_dir).turn())
            stack.callback(postgres.stop)
            try:
                address = postgres._start_in_turn()
            except DataFolderInUseError as server:
                address = DatabaseAddress.parse(server.url)
                stack.close()
        yield address


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StartupError(
            f"The embedded Postgres cannot use {error.filename or 'its files'}: {reason or error}. "
            "Fix that, choose another folder with --data-dir, or give a database URL."
        ) from error
