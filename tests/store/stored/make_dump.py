"""Writes the dump of today's schema, and what must be read from it. Run it once for each schema:

python -m tests.store.stored.make_dump /usr/lib/postgresql/15/bin
"""

import json
import re
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import steerq
from steerq_server.store.embedded import EmbeddedPostgres
from steerq_server.store.schema import LATEST
from steerq_server.testing import Database, Server

FIRST = {
    "content": "Привет, 世界\r\nsecond line",
    "request_id": "first",
    "model": "large",
    "metadata": {"b": [1, 2.5, None], "a": {"ok": True}},
    "attachments": [steerq.File(b"\x00\xffbytes", name="plan.bin"), "https://example.com/a.png"],
    "entity_references": [steerq.EntityReference(provider="git", kind="commit", id="abc")],
    "context_files": [steerq.ContextFile(path="src", name="src", is_directory=True)],
}


def read_everything(client):
    """All that a user can see, as JSON values."""

    def history(chat, revision):
        with chat.watch(after=0) as events:
            return [next(events).kind for _ in range(revision)]

    sessions = {}
    for summary in client.sessions():
        chat = client.session(summary.id)
        sessions[summary.id] = {
            "status": chat.status().to_dict(),
            "messages": [each.to_dict() for each in chat.messages()],
            "events": history(chat, summary.revision),
        }
    return {
        "sessions": sessions,
        "settings": client.settings.get().to_dict(),
        "preferences": client.preferences("alice").get().to_dict(),
    }


def populate(client, database):
    client.settings.update(max_per_session=20)
    client.preferences("alice").update(during_run="queue")
    session = client.session("finished")
    session.configure(owner="alice", members=["bob"], pool="coders")
    chat = client.session("finished", user="alice")

    def park(text):
        with session.run():
            return chat.steer(text, park=True).message

    expired = park("expired")
    database.advance_clock(timedelta(hours=25))
    assert not chat.status().parked, expired
    park("returned")
    chat.claim_parked()
    chat.enqueue(**FIRST)
    chat.enqueue("folded in", model="large", metadata=FIRST["metadata"])
    with session.run(take_turn=True) as run:
        chat.steer("failed")
        run.reject(run.pull(), "a guardrail")
    park("parked")
    chat.cancel(chat.enqueue("cancelled").message)
    chat.edit(chat.enqueue("draft").message, "queued")
    chat.merge(chat.enqueue("folded", model="other").message)

    live = client.session("paused")
    live.enqueue("injected")
    with live.run(take_turn=True) as run:
        live.steer("steering")
        run.pause("approve?", metadata={"tool": "rm"})

    client.session("deleted").enqueue("erased")
    client.session("deleted").delete()


def main(binaries):
    with (
        tempfile.TemporaryDirectory() as folder,
        EmbeddedPostgres(Path(folder, "postgres"), binaries=binaries) as postgres,
    ):
        database = Database(postgres.address)
        with Server(database, Path(folder)) as server, server.client() as client:
            populate(client, database)
            with client.session("live").run() as run:
                client.session("live").steer("claimed")
                run.pull()
                expected = read_everything(client)
                expected["token"], [[expected["now"]]] = (
                    server.token,
                    database.sql("SELECT steerq.now()"),
                )
                database.advance_clock(timedelta(hours=-25))
                options = ["--inserts", "--no-owner", "--no-privileges"]
                dump = subprocess.check_output(
                    [binaries / "pg_dump", *options, database.url], text=True
                )
    here = Path(__file__).parent
    (here / f"{LATEST}.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|)\n", "", dump))
    (here / f"{LATEST}.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
