"""A value comes back as it was sent, or is refused before it is sent."""

import json
from datetime import UTC, datetime
from functools import reduce
from pathlib import PurePosixPath

import pytest

import steerq


def nested(levels):
    return reduce(lambda inner, _: {"k": inner}, range(levels), 1)


@pytest.fixture
def offline():
    """A session on a closed client: whatever gets as far as sending raises CLIENT_CLOSED."""
    with steerq.Client("127.0.0.1", token="t") as client:
        return client.session("s")


@pytest.mark.parametrize(
    ("fields", "reason", "field"),
    [
        ({"metadata": {"n": float("nan")}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": {"n": [float("inf")]}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": {"n": -(2**53)}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": {"n": 10**400}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": {1: "one"}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": {"when": datetime.now(UTC)}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": {"raw": b"s3cret"}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": {"text": "s3cret\ud800"}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": {"\ud800": 1}}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": ["s3cret"]}, "INVALID_ARGUMENT", "metadata"),
        ({"metadata": nested(17)}, "LIMIT_EXCEEDED", "metadata"),
        ({"metadata": {"k": "x" * 65536}}, "LIMIT_EXCEEDED", "metadata"),
        ({"content": "s3cret\udc80"}, "INVALID_ARGUMENT", "content"),
        ({"content": 7}, "INVALID_ARGUMENT", "content"),
        ({"content": "x" * 2**20}, "LIMIT_EXCEEDED", "payload"),
        ({"model": "\ud800"}, "INVALID_ARGUMENT", "model"),
        ({"request_id": "\ud800"}, "INVALID_ARGUMENT", "request_id"),
        ({"entity_references": [{"id": "s3cret"}]}, "INVALID_ARGUMENT", "entity_references"),
        ({"context_files": [7]}, "INVALID_ARGUMENT", "context_files"),
        ({"kind": "poem"}, "INVALID_ARGUMENT", "kind"),
        ({"attachments": "plan.png"}, "INVALID_ARGUMENT", "attachments"),
        ({"attachments": ["no such file"]}, "INVALID_ARGUMENT", "attachments"),
        ({"attachments": [b""] * 11}, "LIMIT_EXCEEDED", "attachments"),
    ],
)
def test_what_would_change_on_the_way_is_refused_before_sending(offline, fields, reason, field):
    with pytest.raises(steerq.InvalidArgument) as caught:
        offline.steer(**{"content": "hi", **fields})
    assert (caught.value.reason, caught.value.metadata["field"]) == (reason, field)
    assert "s3cret" not in str(caught.value)


def test_a_misspelt_field_is_not_ignored(offline):
    with pytest.raises(TypeError, match="metdata"):
        offline.enqueue("hi", metdata={})


def test_a_wrong_kind_of_agent_or_cursor_is_named(sq):
    with pytest.raises(steerq.InvalidArgument, match=r"steerq\.Agent"):
        sq.session("s", agent="task-1")
    with pytest.raises(steerq.InvalidArgument, match="a dict"):
        sq.watch(["s"], after=3)


def test_a_context_file_may_be_a_path(sq, session_id):
    sent = sq.session(session_id).enqueue("hi", context_files=[PurePosixPath("src/a.py")])
    assert sent.message.context_files == [steerq.ContextFile("src/a.py")]


def test_an_empty_list_does_not_send_everything_now(offline):
    with pytest.raises(steerq.InvalidArgument):
        offline.send_now([])


async def test_every_field_comes_back_as_it_was_sent(client, session_id):
    fields = {
        "content": "héllo 世界 🙂\r\n",
        "metadata": {
            "whole": 2**53 - 1,
            "part": 0.5,
            "mixed": [True, None, "", {}, []],
            "deep": nested(15),
        },
        "entity_references": [steerq.EntityReference(provider="github", kind="issue", id="7")],
        "context_files": [steerq.ContextFile("src", is_directory=False), steerq.ContextFile("b")],
        "task_id": "t",
        "model": "m",
        "plan_mode": True,
        "kind": "clarification",
    }
    chat = client.session(session_id, agent=steerq.Agent(task_id="parent", session_id="p"))
    message = (await chat.enqueue(**fields, request_id="r")).message
    assert {name: getattr(message, name) for name in fields} == fields
    assert type(message.metadata["whole"]) is int
    assert (message.state, message.queued_by) == ("queued", "agent")
    assert (message.sender_task_id, message.run_id, message.index) == ("parent", None, None)
    assert message.queued_at.tzinfo is UTC
    assert message == await chat.get(request_id="r")


async def test_views_compare_by_value_and_turn_into_json(chat):
    sent = await chat.steer("hi")
    status = await chat.status()
    assert status == await chat.status()
    assert {sent.message} == set(status.queue)
    plain = json.loads(json.dumps({"sent": sent.to_dict(), "status": status.to_dict()}))
    assert plain["sent"]["degraded"] == "NO_ACTIVE_RUN"
    assert plain["status"]["queue"] == [plain["sent"]["message"]]
    assert datetime.fromisoformat(plain["sent"]["message"]["queued_at"]) == sent.message.queued_at
    await chat.enqueue("more")
    assert status != await chat.status()
