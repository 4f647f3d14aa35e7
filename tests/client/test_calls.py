"""Retries, request ids and error mapping, on grpcio-testing's channel."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
import grpc_testing
import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2

import steerq
from steerq.v1 import errors_pb2, message_pb2, queue_pb2, steering_pb2

Code = grpc.StatusCode
QUEUE = queue_pb2.DESCRIPTOR.services_by_name["QueueService"]
STEERING = steering_pb2.DESCRIPTOR.services_by_name["SteeringService"]


class Exchange:
    def __init__(self, metadata, request, rpc):
        self.metadata, self.request, self._rpc = dict(metadata), request, rpc

    def reply(self, response):
        self._rpc.terminate(response, (), Code.OK, "")

    def fail(self, code, reason=None, details="Refused.", **figures):
        trailers = ()
        if reason:
            detail = Any()
            detail.Pack(error_details_pb2.ErrorInfo(reason=reason, metadata=figures))
            status = status_pb2.Status(code=code.value[0], message=details, details=[detail])
            trailers = (("grpc-status-details-bin", status.SerializeToString()),)
        self._rpc.terminate(None, trailers, code, details)

    def answer_each(self, *results):
        self.reply(queue_pb2.BatchEnqueueResponse(results=results))


class Stage:
    def __init__(self, threads):
        self.channel = grpc_testing.channel([QUEUE, STEERING], grpc_testing.strict_real_time())
        self.begin = threads.submit

    def session(self, **options):
        return steerq.Client("127.0.0.1", token="t0k", channel=self.channel, **options).session("s")

    def take(self, name):
        return Exchange(*self.channel.take_unary_unary(QUEUE.methods_by_name[name]))


@pytest.fixture
def stage():
    with ThreadPoolExecutor() as threads:
        yield Stage(threads)


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("steerq._blocking.time", type("time", (), {"sleep": taken.append}))
    return taken


def accepted(message_id, **fields):
    message = message_pb2.Message(id=message_id, **fields)
    return queue_pb2.EnqueueResult(response=queue_pb2.EnqueueResponse(message=message))


def refused(reason, code):
    error = errors_pb2.Error(reason=f"ERROR_REASON_{reason}", code=code.value[0])
    return queue_pb2.EnqueueResult(error=error)


def test_a_retry_repeats_the_request_id_and_the_next_call_has_another(stage):
    chat = stage.session()
    call = stage.begin(chat.clear)
    first = stage.take("Clear")
    first.fail(Code.UNAVAILABLE)
    second = stage.take("Clear")
    second.reply(queue_pb2.ClearResponse(revision=7, message_ids=["m"]))
    assert call.result() == steerq.Change(7, ["m"], None)
    assert first.request == second.request
    assert first.metadata["authorization"] == "Bearer t0k"

    stage.begin(chat.clear)
    third = stage.take("Clear")
    third.reply(queue_pb2.ClearResponse())
    assert third.request.request_id not in ("", first.request.request_id)


def test_an_overloaded_server_is_left_alone_for_as_long_as_it_asks(stage, pauses):
    call = stage.begin(stage.session().pause, request_id="mine")
    stage.take("Pause").fail(Code.RESOURCE_EXHAUSTED, "OVERLOADED", retry_after_ms="7000")
    again = stage.take("Pause")
    again.reply(queue_pb2.PauseResponse(revision=1))
    assert call.result().revision == 1
    assert again.request.request_id == "mine"
    assert pauses == [pytest.approx(7, abs=0.1)]
    assert pauses[0] >= 7


def test_a_wait_that_would_pass_the_deadline_is_not_begun(stage, pauses):
    call = stage.begin(stage.session(timeout=5).enqueue, "hi", request_id="r1")
    stage.take("BatchEnqueue").fail(Code.RESOURCE_EXHAUSTED, "OVERLOADED", retry_after_ms="7000")
    error = call.exception()
    assert isinstance(error, steerq.Unavailable)
    assert (error.reason, error.metadata["request_id"], pauses) == ("OVERLOADED", "r1", [])


def test_a_call_that_times_out_names_its_request(stage):
    call = stage.begin(stage.session(timeout=0.01).resume, request_id="r2")
    stage.take("Resume").fail(Code.DEADLINE_EXCEEDED)
    error = call.exception()
    assert isinstance(error, steerq.Unavailable)
    assert (error.code, error.metadata["request_id"]) == (Code.DEADLINE_EXCEEDED, "r2")


def test_fail_fast_lasts_only_until_a_server_has_answered(stage):
    chat = stage.session(fail_fast=True)
    call = stage.begin(chat.clear)
    stage.take("Clear").fail(Code.UNAVAILABLE, details="Connection refused (111)")
    assert "Cannot reach steerq at 127.0.0.1:7477: connection refused" in str(call.exception())

    stage.begin(lambda: (chat.clear(), chat.pause()))
    stage.take("Clear").reply(queue_pb2.ClearResponse())
    stage.take("Pause").fail(Code.UNAVAILABLE)
    stage.take("Pause").reply(queue_pb2.PauseResponse())


@pytest.mark.parametrize(
    ("code", "reason", "kind"),
    [
        (Code.INVALID_ARGUMENT, "LIMIT_EXCEEDED", steerq.InvalidArgument),
        (Code.UNAUTHENTICATED, "UNAUTHENTICATED", steerq.Unauthenticated),
        (Code.PERMISSION_DENIED, "PERMISSION_DENIED", steerq.PermissionDenied),
        (Code.NOT_FOUND, "MESSAGE_NOT_FOUND", steerq.NotFound),
        (Code.ABORTED, "MESSAGE_CHANGED", steerq.Conflict),
        (Code.RESOURCE_EXHAUSTED, "QUEUE_FULL", steerq.QueueFull),
        (Code.INTERNAL, "INTERNAL", steerq.SteerqError),
        (Code.OUT_OF_RANGE, "FROM_A_NEWER_SERVER", steerq.SteerqError),
    ],
)
def test_a_refusal_is_raised_at_once_with_its_reason_and_figures(stage, code, reason, kind):
    call = stage.begin(stage.session().retry, "m")
    stage.take("Retry").fail(code, reason, "No.", limit="10")
    error = pickle.loads(pickle.dumps(call.exception()))
    assert type(error) is kind
    assert (error.reason, error.code, error.metadata) == (reason, code, {"limit": "10"})
    assert str(error) == "No."


def test_only_the_items_that_may_yet_succeed_are_sent_again(stage):
    call = stage.begin(stage.session().enqueue_many, ["a", "b", "c", "d"])
    first = stage.take("BatchEnqueue")
    busy = refused("OVERLOADED", Code.RESOURCE_EXHAUSTED)
    first.answer_each(accepted("1"), refused("QUEUE_FULL", Code.RESOURCE_EXHAUSTED), busy, busy)
    second = stage.take("BatchEnqueue")
    second.answer_each(accepted("3"), accepted("4"))
    a, b, c, d = call.result()
    assert second.request.requests == first.request.requests[2:]
    assert [a.message.id, b.reason, c.message.id, d.message.id] == ["1", "QUEUE_FULL", "3", "4"]


def test_later_calls_wait_behind_a_retry_and_then_share_a_batch(stage):
    chat = stage.session()
    stage.begin(chat.enqueue, "first")
    first = stage.take("BatchEnqueue")
    stage.begin(chat.enqueue_many, ["second", "third"])
    first.fail(Code.UNAVAILABLE)
    sent = []
    for size in (1, 2):
        batch = stage.take("BatchEnqueue")
        sent.append([each.payload.content for each in batch.request.requests])
        batch.answer_each(*[accepted("m")] * size)
    assert sent == [["first"], ["second", "third"]]


def test_a_batch_has_at_most_500_items(stage):
    call = stage.begin(stage.session().enqueue_many, ["x"] * 501)
    for size in (500, 1):
        batch = stage.take("BatchEnqueue")
        batch.answer_each(*[accepted("m")] * len(batch.request.requests))
        assert len(batch.request.requests) == size
    assert len(call.result()) == 501


def test_a_message_that_its_batch_had_no_room_for_is_fetched(stage):
    call = stage.begin(stage.session().enqueue, "long")
    stage.take("BatchEnqueue").answer_each(accepted("m", payload_omitted=True))
    fetch = stage.take("GetMessage")
    whole = message_pb2.Message(id="m", payload=message_pb2.Payload(content="long"))
    fetch.reply(queue_pb2.GetMessageResponse(message=whole))
    assert (fetch.request.message_id, call.result().message.content) == ("m", "long")


def test_a_listing_follows_its_pages_even_past_an_empty_one(stage):
    call = stage.begin(stage.session().messages)
    tokens = []
    for ids, token in (["a"], "p2"), ([], "p3"), (["b"], ""):
        page = stage.take("ListMessages")
        tokens.append(page.request.page_token)
        messages = [message_pb2.Message(id=each) for each in ids]
        page.reply(queue_pb2.ListMessagesResponse(messages=messages, next_page_token=token))
    assert [each.id for each in call.result()] == ["a", "b"]
    assert tokens == ["", "p2", "p3"]
