"""What the queue's tests share."""

import time
from contextlib import contextmanager, suppress
from itertools import chain
from queue import SimpleQueue

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

import steerq
from steerq.v1 import queue_pb2, settings_pb2, steering_pb2

KIB = 1024
MIB = 1024 * KIB
PATIENCE = 30
NO_PROXY = [("grpc.enable_http_proxy", 0)]
# A client with a small, fixed window, so that the server soon notices when it stops reading.
NARROW = [("grpc.http2.bdp_probe", 0)]

METHODS = {
    method.name: method
    for module in (queue_pb2, settings_pb2, steering_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Wire:
    """Calls any RPC by name, with gRPC's default limits and none of the SDK's checks or retries."""

    def __init__(self, server, token=None, options=()):
        self.channel = grpc.insecure_channel(server.address, [*NO_PROXY, *options])
        self._metadata = [("authorization", f"Bearer {token or server.token}")]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def __getattr__(self, name):
        request_type = GetMessageClass(METHODS[name].input_type)
        return lambda **fields: self.call(name, request_type(**fields))

    def call(self, name, request, **options):
        method = METHODS[name]
        shape = "_".join(
            "stream" if streams else "unary"
            for streams in (method.client_streaming, method.server_streaming)
        )
        call = getattr(self.channel, shape)(
            f"/{method.containing_service.full_name}/{name}",
            lambda each: each if isinstance(each, bytes) else each.SerializeToString(),
            GetMessageClass(method.output_type).FromString,
        )
        return call(request, **{"metadata": self._metadata, "timeout": PATIENCE} | options)

    def upload(self, chunks, **header):
        def parts():
            yield queue_pb2.UploadAttachmentRequest(header={"name": "file"} | header)
            for chunk in chunks:
                yield queue_pb2.UploadAttachmentRequest(chunk=chunk)

        return self.call("UploadAttachment", parts()).attachment


class Requests(SimpleQueue):
    """Feeds a stream, which stays open until the `with` block ends."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.put(None)

    def starting(self, *requests):
        return chain(requests, iter(self.get, None))


def reason_of(error):
    if isinstance(error, steerq.SteerqError):
        return error.reason
    return dict(list(error.trailing_metadata())).get("steerq-reason") or error.code().name


@contextmanager
def refused(reason):
    with pytest.raises((steerq.SteerqError, grpc.RpcError)) as caught:
        yield caught
    assert reason_of(caught.value) == reason


def contents(chat):
    return [message.content for message in chat.status().queue]


def apart(chat, *texts, **fields):
    """Queues each text as an entry of its own, by giving each another model."""
    return [chat.enqueue(text, model=text[:20], **fields).message for text in texts]


def deliver(chat):
    """Runs the session's next turn to completion, and returns its messages."""
    with chat.run(take_turn=True) as run:
        return run.messages


def fail_turn(chat):
    with suppress(steerq.RunFailed), chat.run(take_turn=True):
        raise steerq.RunFailed("Over quota")


def rows(
    server, session_id, tables=("sessions", "messages", "pieces", "events", "receipts", "claims")
):
    """A session's stored rows, byte for byte."""
    query = " UNION ALL ".join(
        f"SELECT '{table}', t::text FROM steerq.{table} t WHERE session_id = $1" for table in tables
    )
    return sorted(map(tuple, server.database.sql(query, session_id)))


def eventually(condition):
    """For background work, which sends no signal."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
