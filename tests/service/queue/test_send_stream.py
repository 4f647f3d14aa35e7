"""Send: batches on one stream."""

import pytest

from steerq.v1 import errors_pb2
from steerq.v1.steering_pb2 import SendRequest
from tests.service.queue.support import Requests, Wire, contents, reason_of, refused


def batch(kind, session_id, *texts):
    requests = [
        {"session_id": session_id, "request_id": text, "payload": {"content": text, "model": text}}
        for text in texts
    ]
    return SendRequest(**{kind: {"requests": requests}})


def test_each_batch_is_answered_in_order_as_its_call_would_be(wire, operator, session_id):
    requests = [
        batch("enqueue", session_id, "a", "", "b"),
        batch("steer", session_id),
        batch("steer", session_id, "c"),
    ]
    enqueued, empty, steered = wire.call("Send", iter(requests))

    assert contents(operator) == ["a", "b", "c"]
    assert enqueued.enqueue == wire.call("BatchEnqueue", requests[0].enqueue)
    assert enqueued.enqueue.results[1].error.reason == errors_pb2.ERROR_REASON_INVALID_ARGUMENT
    assert empty.WhichOneof("batch") == "steer"
    assert steered.steer.results[0].response.degraded == errors_pb2.ERROR_REASON_NO_ACTIVE_RUN


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (SendRequest(), "INVALID_ARGUMENT"),
        (b"\xff", "INVALID_ARGUMENT"),
        (batch("enqueue", "any", *map(str, range(501))), "LIMIT_EXCEEDED"),
    ],
    ids=["no batch", "not protobuf", "too many"],
)
def test_a_bad_request_ends_the_stream_after_those_before_it(
    wire, operator, session_id, bad, reason
):
    requests = [batch("enqueue", session_id, "a"), bad, batch("enqueue", session_id, "b")]
    stream = wire.call("Send", iter(requests))
    assert next(stream).enqueue.results[0].response.revision == 1
    with refused(reason):
        next(stream)
    assert contents(operator) == ["a"]


def test_it_takes_none_of_a_tokens_streams_and_is_told_of_a_shutdown(start_server):
    server = start_server(max_streams_per_token=1)
    with Wire(server) as wire, Requests() as first, Requests() as second:
        streams = [wire.call("Send", first.starting(batch("enqueue", "chat", "a")))]
        next(streams[0])
        watch = wire.Watch(cursors=[{"session_id": "chat"}])
        next(watch)
        streams.append(wire.call("Send", second.starting(batch("enqueue", "chat", "b"))))
        next(streams[1])
        server.stop()
        for stream in streams:
            assert reason_of(stream.exception()) == "UNAVAILABLE"
            assert "shutting down" in stream.details()
