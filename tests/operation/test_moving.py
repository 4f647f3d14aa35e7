import os
import subprocess
import sys
from pathlib import Path

import pytest

from steerq_server.store.embedded import EmbeddedPostgres
from steerq_server.testing import Database

DEBIAN = min(Path("/usr/lib/postgresql").glob("*/bin/psql"), default=None)


@pytest.mark.skipif(not DEBIAN and not os.environ.get("CI"), reason="needs Debian's Postgres")
def test_the_embedded_database_moves_to_another_postgres(start_server, tmp_path):
    with EmbeddedPostgres(tmp_path / "old") as postgres:
        old = start_server(Database(postgres.address))
        with old.client() as client:
            sent = client.session("chat").enqueue("résumé", attachments=[b"\0bytes"]).message
        old.stop()
    command = [sys.executable, "-m", "steerq_server", "dump", "--data-dir", tmp_path / "old"]
    dump = subprocess.check_output(command)

    with EmbeddedPostgres(tmp_path / "new", binaries=DEBIAN.parent) as postgres:
        load = [DEBIAN, "--set", "ON_ERROR_STOP=1", "--single-transaction", "--file", "-"]
        subprocess.run([*load, postgres.address.url], input=dump, check=True)
        with start_server(Database(postgres.address)).client(old.token) as client:
            chat = client.session("chat")
            assert chat.status().queue == [sent]
            assert chat.download(sent.attachments[0]) == b"\0bytes"
