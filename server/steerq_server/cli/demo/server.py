"""A real `steerq serve` that leaves nothing behind. Run as a module, this is that server."""

import asyncio
import json
import os
import signal
import sys
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from steerq.profile import Profile
from steerq_server.cli import main
from steerq_server.failures import StartupError


@asynccontextmanager
async def throwaway_server() -> AsyncIterator[Profile]:
    with tempfile.TemporaryDirectory(prefix="steerq-demo-") as name:
        folder = Path(name)
        profile, log = folder / "profile.json", folder / "server.log"
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("STEERQ_")
        }
        with log.open("w") as errors:
            server = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, "serve", "--data-dir", folder / "data"),
                *("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"),
                env=environment | {"STEERQ_PROFILE": str(profile)},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                # Out of Ctrl-C's reach, so that the agent can wind down first.
                start_new_session=True,
            )
        assert server.stdin
        assert server.stdout
        try:
            while not (said := await server.stdout.readline()).startswith(b"Ready"):
                if not said:
                    raise StartupError(f"The demo's server did not start.\n{log.read_text()}")
            yield Profile(**json.loads(profile.read_bytes()))
        finally:
            server.stdin.close()
            await server.wait()


def _stop_when_input_ends() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    # Its input ends when the demo does, even by SIGKILL.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_stop_when_input_ends, daemon=True).start()
    main()
