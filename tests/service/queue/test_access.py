"""Every RPC, taken from the service descriptors, tried by every kind of caller."""

from contextlib import ExitStack
from uuid import uuid4

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from steerq import Agent
from steerq.v1 import errors_pb2, queue_pb2, steering_pb2
from tests.service.queue.support import (
    METHODS,
    MIB,
    NARROW,
    Requests,
    Wire,
    contents,
    reason_of,
    refused,
)

SECRET = "the-launch-code"

# Each is a token's subject, role and tenant, and an actor. Alice owns the session.
CALLERS = {
    "owner": (("alice", "user", "default"), None),
    "member": (("bob", "user", "default"), None),
    "stranger": (("eve", "user", "default"), None),
    "user as the owner": (("eve", "user", "default"), {"user": "alice"}),
    "user as an agent": (("eve", "user", "default"), {"agent": {"task_id": "parent"}}),
    "runtime": (("worker", "runtime", "default"), None),
    "agent": (("worker", "runtime", "default"), {"agent": {"task_id": "other"}}),
    "parent": (("worker", "runtime", "default"), {"agent": {"task_id": "parent"}}),
    "runtime as the owner": (("worker", "runtime", "default"), {"user": "alice"}),
    "runtime as workflow": (("worker", "runtime", "default"), {"system": "SYSTEM_WORKFLOW"}),
    "service as a member": (("app", "service", "default"), {"user": "bob"}),
    "service as a stranger": (("app", "service", "default"), {"user": "eve"}),
    "workflow": (("app", "service", "default"), {"system": "SYSTEM_WORKFLOW"}),
    "server": (("app", "service", "default"), {"system": "SYSTEM_SERVER"}),
    "service": (("app", "service", "default"), None),
    "admin": (("root", "admin", "default"), None),
    "foreign owner": (("alice", "user", "foreign"), None),
    "foreign admin": (("root", "admin", "foreign"), None),
}
OPERATORS = {"service", "admin", "foreign admin"}
MEMBERS = OPERATORS | {"owner", "member", "parent", "service as a member"}
SENDERS = MEMBERS | {"agent", "workflow", "server"}
USERS = {
    "owner",
    "member",
    "stranger",
    "service as a member",
    "service as a stranger",
    "foreign owner",
}
# To this one the session does not exist, so it reads as empty.
READERS = MEMBERS | {"runtime", "foreign owner"}
MAY_SEE_THE_SECRET = READERS - {"foreign owner", "foreign admin"}
BACKEND_TOKENS = {name for name, (token, _) in CALLERS.items() if token[1] != "user"}

ALLOWED = {
    **dict.fromkeys(["Enqueue", "BatchEnqueue", "UploadAttachment", "Edit", "Cancel"], SENDERS),
    **dict.fromkeys(["Steer", "BatchSteer", "Send"], MEMBERS | {"agent"}),
    **dict.fromkeys(["Append", "Merge", "ClaimParked", "Clear", "Reorder", "Retry"], MEMBERS),
    **dict.fromkeys(["Promote", "Demote", "SendNow", "Pause", "Resume", "StopRun"], MEMBERS),
    **dict.fromkeys(["GetSession", "Watch"], READERS),
    **dict.fromkeys(["GetMessage", "ListMessages", "DownloadAttachment"], READERS | SENDERS),
    **dict.fromkeys(["ConfigureSession", "DeleteSession", "ResumeRun"], OPERATORS),
    **dict.fromkeys(["GetPreferences", "UpdatePreferences"], USERS | OPERATORS),
    **dict.fromkeys(["GetSettings", "GetCaller"], frozenset(CALLERS)),
    "ListSessions": USERS | OPERATORS | {"runtime"},
    "UpdateSettings": {"admin"},
    "Connect": BACKEND_TOKENS,
}


@pytest.fixture(scope="module")
def wires(steerq_server):
    with ExitStack() as stack:
        yield {
            token: stack.enter_context(Wire(steerq_server, steerq_server.create_token(*token)))
            for token in {token for token, _ in CALLERS.values()}
        }


def request_for(name, values):
    """A well-formed request: each of its fields that is in `values` is set."""
    kind = GetMessageClass(METHODS[name].input_type)
    if name.startswith("Batch"):
        return kind(requests=[request_for(name.removeprefix("Batch"), values)])
    if name == "UploadAttachment":
        header = {"session_id": values["session_id"], "actor": values["actor"], "name": "file"}
        return iter([kind(header=header)])
    if name == "Send":
        return iter([kind(steer=request_for("BatchSteer", values))])
    if name == "Connect":
        return iter([])
    if name == "ResumeRun":
        values = values | {"payload": None, "run_id": "run"}
    return kind(**{key: values[key] for key in values.keys() & kind.DESCRIPTOR.fields_by_name})


def attempt(wire, name, values, **options):
    """The reason for a refusal or None, and all that the caller was told."""
    try:
        reply = wire.call(name, request_for(name, values), **options)
        if name == "Watch":
            stream, reply = reply, next(reply)
            stream.cancel()
            error = reply.updates[0].ended
        elif name == "Send":
            (reply,) = reply
            error = reply.steer.results[0].error
        elif name.startswith("Batch"):
            error = reply.results[0].error
        else:
            reply = list(reply) if METHODS[name].server_streaming else reply
            return None, str(reply)
    except grpc.RpcError as failure:
        return reason_of(failure), f"{failure.details()} {failure.trailing_metadata()}"
    reason = errors_pb2.ErrorReason.Name(error.reason).removeprefix("ERROR_REASON_")
    return reason if error.reason else None, str(reply)


def scene(sq, upload=False):
    """Alice's session with a secret in it, and the values that requests about it need."""
    session_id = f"access-{uuid4().hex}"
    sq.session(session_id).configure(owner="alice", members=["bob"], parent_task_id="parent")
    files = [SECRET.encode()] if upload else []
    message = sq.session(session_id, user="alice").enqueue(SECRET, attachments=files).message
    return {
        "session_id": session_id,
        "id_prefix": session_id,
        "cursors": [{"session_id": session_id}],
        "actor": None,
        "payload": {"content": "Hello"},
        "content": "Hello",
        "message_id": message.id,
        "version": 1,
        "upload_id": message.attachments[0].upload_id if upload else "",
    }


@pytest.mark.usefixtures("settings")
@pytest.mark.parametrize("name", METHODS)
def test_each_rpc_is_open_to_exactly_these_callers(sq, wires, name):
    values = scene(sq, upload=name == "DownloadAttachment")
    if name in ("Edit", "Cancel"):  # Whose message it is, is the next question.
        values["message_id"] = "msg_unknown"
    admitted = set()
    for caller, (token, actor) in CALLERS.items():
        reason, told = attempt(wires[token], name, values | {"actor": actor})
        assert reason not in ("INVALID_ARGUMENT", "INTERNAL", "UNAUTHENTICATED"), told
        if reason != "PERMISSION_DENIED":
            admitted.add(caller)
        if caller not in MAY_SEE_THE_SECRET:
            assert SECRET not in told, caller
        if name == "ListSessions":
            assert (values["session_id"] in told) == (caller in MAY_SEE_THE_SECRET - {"parent"})
        elif name in ("GetSession", "Watch", "GetMessage", "ListMessages", "DownloadAttachment"):
            assert (SECRET in told) == (caller in MAY_SEE_THE_SECRET), caller
    assert admitted == ALLOWED[name]


def test_every_rpc_needs_a_live_token(sq, wire):
    values = scene(sq)
    for header in ([], [("authorization", "Bearer sq_wrong")], [("authorization", "Basic abc")]):
        reasons = {attempt(wire, name, values, metadata=header)[0] for name in METHODS}
        assert reasons == {"UNAUTHENTICATED"}


@pytest.fixture
def client_of(steerq_server):
    with ExitStack() as clients:
        yield lambda *token: clients.enter_context(
            steerq_server.client(steerq_server.create_token(*token))
        )


def test_members_cancel_any_message_but_edit_only_their_own(sq, chat, operator, session_id):
    operator.configure(owner="alice", members=["*"])
    message = chat.enqueue("Alice's").message
    bob = sq.session(session_id, user="bob")
    for other in (bob, operator):
        with refused("PERMISSION_DENIED"):
            other.edit(message, "Forged")
    assert bob.cancel(message).state == "cancelled"


@pytest.mark.parametrize("actor", [{"agent": Agent("task", "s")}, {"system": "workflow"}])
def test_an_agent_or_a_workflow_has_only_its_own_messages(sq, chat, session_id, actor):
    alices = chat.enqueue("Alice's", request_id="a").message
    sender = sq.session(session_id, **actor)
    own = sender.edit(sender.enqueue("Own").message, "Changed")
    assert sender.messages() == [own]
    with refused("MESSAGE_NOT_FOUND"):
        sender.get(request_id="a")
    for forbidden in (lambda: sender.cancel(alices), lambda: sender.interrupt("Stop")):
        with refused("PERMISSION_DENIED"):
            forbidden()
    sender.cancel(own)
    assert contents(chat) == ["Alice's"]


def test_a_user_never_creates_a_session_but_owns_one_that_a_service_begins_for_it(
    sq, client_of, chat, operator, session_id
):
    direct = client_of("alice", "user").session(session_id)
    with refused("PERMISSION_DENIED"):
        direct.enqueue("Mine?")
    assert direct.status().revision == 0
    assert sq.sessions(prefix=session_id) == []
    chat.enqueue("One")
    assert direct.enqueue("Two").folded
    assert operator.status().config.owner == "alice"


def test_a_session_with_messages_and_no_owner_is_closed_to_users(chat, operator):
    operator.configure(members=["alice"], task_id="task")
    assert chat.status().config.task_id is None
    operator.enqueue("Private")
    for closed in (chat.status, chat.messages, lambda: chat.enqueue("Mine now")):
        with refused("PERMISSION_DENIED"):
            closed()


def test_session_ids_are_scoped_by_tenant(client_of, operator, session_id):
    foreign = client_of("admin", "admin", "foreign").session(session_id)
    operator.enqueue("Ours", request_id="a")
    foreign.enqueue("Theirs", request_id="a")
    assert contents(foreign) == ["Theirs"]
    foreign.delete()
    assert contents(operator) == ["Ours"]


def test_only_a_backend_sets_a_messages_kind(client_of, chat, session_id):
    assert chat.enqueue("Yes", kind="clarification").message.kind == "clarification"
    for sender in (
        client_of("alice", "user").session(session_id),
        client_of("worker", "runtime").session(session_id, agent=Agent("task")),
    ):
        with refused("PERMISSION_DENIED"):
            sender.enqueue("No", kind="lifecycle")


@pytest.mark.parametrize("name", ["agent", "workflow", "server", "*"])
def test_no_user_has_a_reserved_id(sq, operator, session_id, name):
    with refused("INVALID_ARGUMENT"):
        sq.session(session_id, user=name).enqueue("Hello")
    with refused("INVALID_ARGUMENT"):
        operator.configure(owner=name)


def test_revoking_a_token_ends_its_streams_and_calls(steerq_server, session_id):
    token = steerq_server.create_token("leaver", "service")
    with Wire(steerq_server, token) as wire, Requests() as batches, Requests() as chunks:
        watch = wire.Watch(cursors=[{"session_id": session_id}])
        next(watch)
        sending = wire.call("Send", batches.starting(steering_pb2.SendRequest(enqueue={})))
        next(sending)

        def stall():
            yield b"half"
            steerq_server.database.sql(
                "UPDATE steerq.tokens SET revoked_at = 1 WHERE token_id = $1", token.split("_")[1]
            )
            yield from chunks.starting()

        with refused("UNAUTHENTICATED"):
            wire.upload(stall(), session_id=session_id, size_bytes=8)
        assert reason_of(watch.exception()) == reason_of(sending.exception()) == "UNAUTHENTICATED"
        with refused("UNAUTHENTICATED"):
            wire.GetCaller()


def test_a_removed_member_loses_its_transfers(steerq_server, chat, operator, session_id):
    operator.configure(owner="alice", members=["bob"])
    (file,) = chat.enqueue(attachments=[bytes(8 * MIB)]).message.attachments
    bob = {"session_id": session_id, "actor": {"user": "bob"}}
    with Wire(steerq_server, options=NARROW) as wire:
        download = wire.DownloadAttachment(**bob, upload_id=file.upload_id)
        next(download)

        def chunks():
            yield bytes(2 * MIB)
            operator.configure(members=[])
            yield b"rest"

        with refused("PERMISSION_DENIED"):
            wire.upload(chunks(), **bob, size_bytes=2 * MIB + 4)
        with refused("PERMISSION_DENIED"):
            list(download)


def test_an_upload_needs_its_header_first(wire):
    with refused("INVALID_ARGUMENT"):
        wire.call("UploadAttachment", iter([queue_pb2.UploadAttachmentRequest(chunk=b"bytes")]))
