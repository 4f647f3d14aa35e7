"""The five rules of automatic folding."""

import pytest

from steerq.v1.message_pb2 import Payload
from steerq.v1.queue_pb2 import EnqueueRequest
from steerq.v1.session_pb2 import SessionConfig
from steerq_server.rules.admission import Enqueue
from steerq_server.rules.callers import Principal, Role
from steerq_server.rules.context import Context
from steerq_server.rules.entry import QUEUED
from steerq_server.rules.limits import MIB
from steerq_server.rules.session import Session

SERVICE = Principal("token", "default", "app", Role.SERVICE)
ALICE, BOB = {"user": "alice"}, {"user": "bob"}
WORKFLOW, SERVER = {"system": "SYSTEM_WORKFLOW"}, {"system": "SYSTEM_SERVER"}


def agent(task_id, session_id="s"):
    return {"agent": {"task_id": task_id, "session_id": session_id}}


def queue_after(first, second, **marks):
    """The payloads in the queue after two messages, the first having been given these marks."""
    session, context = Session(("default", "chat")), Context(now=1)
    session.config = SessionConfig(owner="alice", members=["bob"])

    def enqueue(actor=ALICE, coalesce_key="", **payload):
        payload = {"content": "Text"} | payload
        request = EnqueueRequest(
            session_id="chat", actor=actor, coalesce_key=coalesce_key, payload=payload
        )
        Enqueue(SERVICE, request).apply(session, context)

    enqueue(**first)
    session.put(session.tail.but(**marks))
    enqueue(**second)
    return [entry.payload for entry in session.scan(QUEUED)]


def as_sent(*messages):
    defaults = {"content": "Text", "kind": "MESSAGE_KIND_PROMPT"}
    return [
        Payload(
            **defaults | {k: v for k, v in each.items() if k in Payload.DESCRIPTOR.fields_by_name}
        )
        for each in messages
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {}),
        ({"actor": None}, {"actor": None}),
        ({"actor": agent("t")}, {"actor": agent("t")}),
        ({"actor": agent("t", "")}, {"actor": agent("t", "")}),
        ({"kind": "MESSAGE_KIND_PROMPT"}, {}),
        ({"metadata": {}}, {}),
        ({"metadata": {"a": 1, "b": {"c": 0.0}}}, {"metadata": {"b": {"c": -0.0}, "a": 1.0}}),
    ],
)
def test_these_fold(first, second):
    assert [each.content for each in queue_after(first, second)] == ["Text\n\nText"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"actor": ALICE}, {"actor": BOB}),
        ({"actor": ALICE}, {"actor": None}),
        ({"actor": ALICE}, {"actor": agent("t")}),
        ({"actor": agent("t")}, {"actor": agent("u")}),
        ({"actor": agent("t", "s")}, {"actor": agent("t", "z")}),
        ({"actor": agent("")}, {"actor": agent("")}),
        ({"actor": WORKFLOW}, {"actor": WORKFLOW}),
        ({"actor": SERVER}, {"actor": SERVER}),
        ({"actor": WORKFLOW}, {}),
        ({"kind": "MESSAGE_KIND_CLARIFICATION"}, {"kind": "MESSAGE_KIND_CLARIFICATION"}),
        ({"kind": "MESSAGE_KIND_LIFECYCLE"}, {"kind": "MESSAGE_KIND_LIFECYCLE"}),
        ({"kind": "MESSAGE_KIND_CLARIFICATION"}, {}),
        ({"coalesce_key": "key"}, {}),
        ({"task_id": "task"}, {}),
        ({"model": "large"}, {"model": "Large"}),
        ({"plan_mode": True}, {}),
        ({"metadata": {"a": None}}, {}),
        ({"metadata": {"a": 1}}, {"metadata": {"a": True}}),
        ({"metadata": {"a": 1}}, {"metadata": {"a": "1"}}),
        ({"metadata": {"a": [1, 2]}}, {"metadata": {"a": [2, 1]}}),
        ({"metadata": {"a": {}}}, {"metadata": {"a": []}}),
        ({"metadata": {"a": 1}}, {"metadata": {"a": 1, "b": 1}}),
    ],
)
def test_these_stay_apart_and_as_sent_in_either_order(one, other):
    assert queue_after(one, other) == as_sent(one, other)
    assert queue_after(other, one) == as_sent(other, one)


@pytest.mark.parametrize("mark", ["attempt", "held", "send_now", "steered"])
def test_a_tail_that_is_not_just_waiting_takes_no_more(mark):
    assert queue_after({}, {}, **{mark: 1}) == as_sent({}, {})


def test_an_empty_body_adds_no_separator():
    bare = {"content": "", "attachments": [{"uri": "s3://a"}]}
    for pair, content in (((bare, {}), "Text"), (({}, bare), "Text"), ((bare, bare), "")):
        assert [each.content for each in queue_after(*pair)] == [content]


def test_context_files_are_duplicates_only_if_equal_in_all_three_fields():
    file = {"path": "a", "name": "A"}
    others = [file | {"path": "b"}, file | {"name": "a"}, file | {"is_directory": True}]
    (folded,) = queue_after({"context_files": [file]}, {"context_files": [*others, file, *others]})
    assert folded.context_files == Payload(context_files=[file, *others]).context_files


def references(ids):
    return {"entity_references": [{"provider": "p", "kind": "k", "id": f"{each}"} for each in ids]}


def files(paths):
    return {"context_files": [{"path": f"{each}"} for each in paths]}


def links(*sizes):
    return {"attachments": [{"uri": "s3://a", "size_bytes": size} for size in sizes]}


# The second message reaches the limit, and goes `past` it. Duplicates do not count.
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (links(1), lambda past: links(*[1] * (9 + past))),
        (links(MIB), lambda past: links(99 * MIB + past)),
        (references(range(60)), lambda past: references(range(40, 100 + past))),
        (files(range(150)), lambda past: files(range(100, 200 + past))),
        # "Text", a blank line, and four bytes for the field's tag and length.
        ({}, lambda past: {"content": "x" * (MIB - 10 + past)}),
    ],
)
def test_at_a_limit_they_fold_and_one_past_it_both_stay_whole(first, second):
    assert len(queue_after(first, second(0))) == 1
    assert queue_after(first, second(1)) == as_sent(first, second(1))


def test_an_entry_has_at_most_100_parts():
    assert [len(queue_after({}, {}, parts=parts)) for parts in (99, 100)] == [1, 2]
