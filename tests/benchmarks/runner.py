"""Runs each trial in a process and a database of its own, on one Postgres."""

import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

import uvloop

from steerq_server.store.embedded import EmbeddedPostgres
from steerq_server.testing import Database
from tests.benchmarks.rig import Rig


@contextmanager
def trial_runner(seconds, scale):
    """Gives a function from a trial's name, such as "ours.admit", to its figures."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.benchmarks.runner"])
    with tempfile.TemporaryDirectory() as top, EmbeddedPostgres(Path(top, "postgres")) as postgres:
        cluster = Database(postgres.address)

        def run(name):
            database = cluster.create_sibling()
            cluster.sql("CHECKPOINT")
            rig = Rig(database, Path(tempfile.mkdtemp(dir=top)), seconds, scale)
            receiver, sender = processes.Pipe(duplex=False)
            process = processes.Process(target=_trial, args=(name, rig, sender))
            process.start()
            sender.close()
            try:
                return receiver.recv()
            except EOFError:
                sys.exit(f"The trial {name} failed.")
            finally:
                process.join()
                cluster.sql(f"DROP DATABASE {database.address.database} WITH (FORCE)")

        yield run


def _trial(name, rig, results):
    module, function = name.split(".")
    trial = getattr(importlib.import_module(f"tests.benchmarks.{module}"), function)

    async def run_and_exit():
        try:
            results.send(await trial(rig))
        except BaseException:
            traceback.print_exc()
        os._exit(0)  # Some peers leave threads that would never end.

    uvloop.run(run_and_exit())
