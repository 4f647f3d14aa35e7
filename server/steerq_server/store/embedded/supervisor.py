"""Keeps Postgres running, and keeps its log."""

import logging
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from logging.handlers import RotatingFileHandler
from pathlib import Path

import structlog

from steerq_server.failures import StartupError

_READY = "database system is ready to accept connections"
_LOG_BYTES = 1_000_000
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0

log = structlog.get_logger()


class Supervisor:
    def __init__(self, launch: Callable[[], subprocess.Popen[str]], log_file: Path) -> None:
        self._launch = launch
        self._log = RotatingFileHandler(
            log_file, maxBytes=_LOG_BYTES, backupCount=1, encoding="utf-8"
        )
        self._last_lines: deque[str] = deque(maxlen=5)
        self._started: Future[None] = Future()
        self._stopping = threading.Event()
        self._launching = threading.Lock()  # So that stop() cannot miss a new process.
        self._pause = _FIRST_PAUSE_SECONDS
        self.process = launch()
        self._thread = threading.Thread(target=self._supervise, name="postgres", daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> None:
        """This has no deadline, because recovery after a crash takes as long as it takes."""
        self._started.result()

    def stop(self) -> None:
        with self._launching:
            self._stopping.set()
            self.process.send_signal(signal.SIGINT)
        self._thread.join()
        self._log.close()

    def _supervise(self) -> None:
        self._follow()
        if not self._started.done():
            reason = "\n".join(self._last_lines) or f"It exited with {self.process.returncode}."
            self._started.set_exception(StartupError(f"Postgres did not start:\n{reason}"))
            return
        while not self._stopping.wait(self._pause):
            self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
            log.warning(
                "the embedded Postgres stopped; starting it again",
                exit_status=self.process.returncode,
                log_file=self._log.baseFilename,
            )
            try:
                with self._launching:
                    if self._stopping.is_set():
                        return
                    self.process = self._launch()
            except OSError as error:
                log.error("could not start the embedded Postgres", error=str(error))
            else:
                self._follow()

    def _follow(self) -> None:
        """Copy the output to the log. It ends when the last of Postgres's processes has gone."""
        with self.process as process:
            for line in map(str.rstrip, process.stdout or ()):
                self._last_lines.append(line)
                self._log.handle(logging.makeLogRecord({"msg": line}))
                if line.endswith(_READY):
                    self._pause = _FIRST_PAUSE_SECONDS
                    if not self._started.done():
                        self._started.set_result(None)
