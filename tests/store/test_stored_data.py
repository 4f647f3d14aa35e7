"""What a release stored must open in every later one. Never change a dump: add the next."""

import json
import time
from datetime import timedelta
from pathlib import Path

import pytest

import steerq
from steerq.v1.message_pb2 import MessageState
from steerq_server.store import schema
from tests.store.stored.make_dump import FIRST, read_everything

STORED = Path(__file__).parent / "stored"


def contains(actual, expected):
    """Later versions may add fields."""
    if isinstance(expected, dict):
        return all(key in actual and contains(actual[key], each) for key, each in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains, actual, expected))
    return actual == expected


def test_the_latest_schema_has_a_dump_with_messages_in_every_state():
    sessions = json.loads((STORED / f"{schema.LATEST}.json").read_text())["sessions"]
    states = {each["state"] for session in sessions.values() for each in session["messages"]}
    known = {name.removeprefix("MESSAGE_STATE_").lower() for name in MessageState.keys()}  # noqa: SIM118
    assert states == known - {"unspecified"}


@pytest.mark.parametrize("dump", sorted(STORED.glob("*.sql")), ids=lambda path: path.stem)
async def test_a_dump_is_read_whole_and_can_be_worked_on(steerq_postgres, start_server, dump):
    expected = json.loads(dump.with_suffix(".json").read_text())
    database = steerq_postgres.create_sibling()
    connection = await database.address.connect()
    await connection.execute(dump.read_text())
    await connection.close()
    database.advance_clock(timedelta(seconds=expected.pop("now") / 1e6 - time.time()))

    with start_server(database).client(expected.pop("token")) as client:
        assert contains(read_everything(client), expected)

        chat = client.session("finished", user="alice")
        first = chat.get(request_id="first")
        assert chat.download(first.attachments[0]) == b"\x00\xffbytes"
        assert chat.enqueue(**FIRST).message.content == FIRST["content"]
        with pytest.raises(steerq.SteerqError, match="deleted"):
            client.session("deleted").enqueue("again")
        paused = client.session("paused")
        with paused.resume_run(paused.status().run.id) as run:
            assert [each.content for each in run.pull()] == ["steering"]
