"""Each limit, at it and one past it, and bad input, on a server whose memory is capped."""

import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from itertools import islice
from pathlib import Path
from random import Random
from threading import Event

import httpx
import pytest

from steerq.v1.message_pb2 import Payload
from steerq.v1.steering_pb2 import ConnectRequest
from tests.service.queue.support import KIB, MIB, NARROW, Wire, eventually, refused, rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")


def memory(server, field):
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * KIB


@contextmanager
def growing_less_than(limit, server):
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
    before = memory(server, "VmRSS")
    yield
    growth = memory(server, "VmHWM") - before
    print(f"Peak memory grew by {growth / MIB:.1f} MiB.")
    assert growth < limit


@pytest.fixture(scope="module")
def steerq_server(lasting_server):
    with lasting_server() as server, server.client() as sq:
        sq.settings.update(max_per_session=0)
        cap = memory(server, "VmData") + 384 * MIB
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))
        yield server
        assert '"error"' not in server.log


# These three come first, while the server has freed nothing that it could use again unseen.


def test_the_largest_attachment_streams_through_while_others_are_served(
    steerq_server, wire, chat, session_id
):
    # A database that stalls now and then must hold the sender back, not fill the server.
    steerq_server.database.sql(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN PERFORM pg_sleep(0.5); RETURN NEW; END $$"
    )
    steerq_server.database.sql(
        "CREATE TRIGGER stall BEFORE INSERT ON steerq.chunks FOR EACH ROW "
        "WHEN (NEW.number IN (39, 79, 119)) EXECUTE FUNCTION stall()"
    )
    data, received = Random(1).randbytes(100 * MIB), sha256()

    def chunks():
        for number in range(100):
            if number in (5, 95):
                chat.enqueue("Still served")
            yield data[number * MIB : (number + 1) * MIB]

    large = {"session_id": f"{session_id}-large"}
    with growing_less_than(32 * MIB, steerq_server):
        attachment = wire.upload(chunks(), **large, size_bytes=100 * MIB)
        wire.Enqueue(**large, payload={"attachments": [attachment]})
        for number, part in enumerate(
            wire.DownloadAttachment(**large, upload_id=attachment.upload_id)
        ):
            if number % 50 == 0:
                chat.enqueue("Still served")
            received.update(part.chunk)
    assert sha256(data).hexdigest() == received.hexdigest() == attachment.sha256

    with refused("LIMIT_EXCEEDED"):
        wire.upload([], **large, size_bytes=100 * MIB + 1)
    one_more = wire.upload([b"1"], **large, size_bytes=1).upload_id
    understated = [{"upload_id": each} for each in (attachment.upload_id, one_more)]
    with refused("LIMIT_EXCEEDED"):
        wire.Enqueue(**large, payload={"attachments": understated})


def test_a_watcher_that_stops_reading_holds_up_nobody_and_misses_nothing(
    steerq_server, operator, session_id
):
    count, text = 200, "x" * (256 * KIB)
    with Wire(steerq_server, options=NARROW) as stalled:
        stream = stalled.Watch(cursors=[{"session_id": session_id}])
        next(stream)
        with growing_less_than(16 * MIB, steerq_server):
            for _ in range(count):
                operator.enqueue(text, coalesce_key="key")
        revisions = (update.event.revision for response in stream for update in response.updates)
        assert list(islice(revisions, count)) == list(range(1, count + 1))


def test_small_folds_into_a_large_entry_do_not_each_copy_it(steerq_server, wire, session_id):
    wire.Enqueue(session_id=session_id, payload={"content": "x" * 1_000_000})
    requests = [
        {"session_id": session_id, "request_id": f"{number}", "payload": {"content": "y"}}
        for number in range(99)
    ]
    with growing_less_than(32 * MIB, steerq_server):
        assert wire.BatchEnqueue(requests=requests) == wire.BatchEnqueue(requests=requests)
    (entry,) = wire.ListMessages(session_id=session_id).messages
    assert entry.payload.content == "x" * 1_000_000 + "\n\ny" * 99


def test_replays_of_two_versions_do_not_load_those_between(start_server):
    server, keyed = start_server(), {"session_id": "chat", "coalesce_key": "key"}
    requests = [
        keyed | {"request_id": f"{number}", "payload": {"content": content}}
        for number, content in enumerate(["first", *["x" * 1_000_000] * 50, "last"])
    ]
    with Wire(server) as wire:
        for request in requests:
            wire.Enqueue(**request)
        with growing_less_than(20 * MIB, server):
            results = wire.BatchEnqueue(requests=[requests[0], requests[-1]]).results
    assert [each.response.message.payload.content for each in results] == ["first", "last"]


def test_send_now_does_not_load_every_final_message_that_it_names(start_server):
    server, ids = start_server(), []
    with Wire(server) as wire:
        for _ in range(50):
            sent = wire.Enqueue(session_id="chat", payload={"content": "x" * 1_000_000})
            ids.append(sent.message.id)
            wire.Clear(session_id="chat")
        with growing_less_than(20 * MIB, server), refused("MESSAGE_NOT_WAITING"):
            wire.SendNow(session_id="chat", message_ids=ids)


def padded(size, make, measure):
    """What `make` gives for the text that brings it to exactly this size."""
    return make("x" * (2 * size - measure(make("x" * size))))


def message_of(size):
    return padded(size, lambda text: {"content": text}, lambda each: Payload(**each).ByteSize())


def metadata_of(size):
    return padded(
        size,
        lambda text: {"metadata": {"key": text}},
        lambda each: Payload(**each).metadata.ByteSize(),
    )


def nested(levels):
    return {"key": nested(levels - 1) if levels > 1 else 1}


def id_of(size):
    return "é" * (size // 2) + "x" * (size % 2)


PAYLOAD_LIMITS = {
    "message bytes": (MIB, message_of),
    "attachments": (10, lambda n: {"attachments": [{"uri": "s3://a"}] * n}),
    "attachment bytes": (
        100 * MIB,
        lambda n: {"attachments": [{"uri": "s3://a", "size_bytes": size} for size in (1, n - 1)]},
    ),
    "entity references": (
        100,
        lambda n: {
            "entity_references": [{"provider": "p", "kind": "k", "id": f"{i}"} for i in range(n)]
        },
    ),
    "context files": (200, lambda n: {"context_files": [{"path": f"{i}"} for i in range(n)]}),
    "metadata bytes": (64 * KIB, metadata_of),
    "metadata levels": (16, lambda n: {"metadata": nested(n)}),
    "task id": (256, lambda n: {"task_id": id_of(n)}),
}


@pytest.mark.parametrize("name", PAYLOAD_LIMITS)
def test_a_payload_is_accepted_whole_at_a_limit_and_refused_past_it(wire, session_id, name):
    limit, make = PAYLOAD_LIMITS[name]
    with refused("LIMIT_EXCEEDED") as caught:
        wire.Enqueue(session_id=session_id, payload={"content": "Hello"} | make(limit + 1))
    assert f"the limit is {limit:,}" in caught.value.details()
    payload = {"content": "Hello"} | make(limit)
    assert wire.Enqueue(session_id=session_id, payload=payload).revision == 1
    (stored,) = wire.ListMessages(session_id=session_id).messages
    assert stored.payload == Payload(**payload, kind="MESSAGE_KIND_PROMPT")


@pytest.mark.parametrize("field", ["session_id", "request_id", "coalesce_key", "actor"])
def test_an_id_has_256_bytes_and_no_control_characters(wire, session_id, field):
    def enqueue(value):
        named = {field: {"user": value} if field == "actor" else value}
        return wire.Enqueue(**{"session_id": session_id} | named, payload={"content": "Hello"})

    with refused("LIMIT_EXCEEDED"):
        enqueue(id_of(257))
    for control in "\0\n\x1b\x7f\x85":
        with refused("INVALID_ARGUMENT"):
            enqueue(f"a{control}b")
    assert enqueue(id_of(256)).revision == 1


def test_a_steer_has_16000_code_points_and_ten_may_wait(wire, operator, session_id):
    def steer(text):
        return wire.Steer(session_id=session_id, payload={"content": text}, strict=True)

    with operator.run():
        with refused("STEER_TOO_LONG"):
            steer("😀" * 16_001)
        for _ in range(10):
            steer("😀" * 16_000)
        with refused("STEER_QUEUE_FULL"):
            steer("Eleventh")


def test_an_entry_takes_100_messages(chat):
    chat.enqueue_many(["Folded"] * 99)
    assert chat.append("Appended").message.parts == 100
    assert not chat.append("One too many").folded
    assert [each.parts for each in chat.status().queue] == [100, 1]


def test_an_uploader_may_stage_one_gibibyte(steerq_server, wire, session_id):
    whose, finish = {"session_id": session_id, "actor": {"user": "hoarder"}}, Event()

    def reserve(size):
        """An upload counts from its header on, so the bytes need not be sent."""
        with refused("INVALID_ARGUMENT"):
            wire.upload(iter(finish.wait, True), **whose, size_bytes=size)

    sizes = [100 * MIB] * 10 + [24 * MIB - 1]
    with ThreadPoolExecutor(len(sizes)) as threads:
        reserved = threads.map(reserve, sizes)
        try:
            eventually(lambda: len(rows(steerq_server, session_id, ["uploads"])) == len(sizes))
            last = wire.upload([b"1"], **whose, size_bytes=1)
            with refused("UPLOAD_QUOTA_EXCEEDED"):
                wire.upload([b"2"], **whose | {"session_id": f"{session_id}-2"}, size_bytes=1)
            wire.upload([b"3"], session_id=session_id, size_bytes=1)
            wire.Enqueue(**whose, payload={"attachments": [last]})
            wire.upload([b"4"], **whose, size_bytes=1)
        finally:
            finish.set()
        list(reserved)


def test_a_session_holds_10000_open_messages_and_a_batch_500(wire, operator, session_id):
    request = {
        "session_id": session_id,
        "actor": {"system": "SYSTEM_SERVER"},
        "payload": {"content": "Hi"},
    }
    with refused("LIMIT_EXCEEDED"):
        wire.BatchEnqueue(requests=[request] * 501)
    for _ in range(20):
        last = wire.BatchEnqueue(requests=[request] * 500).results[-1]
    assert last.response.revision == 10_000
    for past in (operator.enqueue, operator.interrupt):
        with refused("SESSION_FULL"):
            past("One too many")
    assert len(operator.clear().message_ids) == 10_000


def test_a_session_holds_64_mebibytes(wire, operator, session_id):
    payload = message_of(MIB)
    for _ in range(64):
        wire.Enqueue(session_id=session_id, payload=payload)
    with refused("SESSION_FULL"):
        operator.enqueue("x")
    assert len(operator.status().queue) == 64
    operator.clear()
    assert operator.enqueue("x").revision == 66


def test_a_watch_follows_500_sessions(wire, session_id):
    cursors = [{"session_id": f"{session_id}-{number}"} for number in range(501)]
    with refused("LIMIT_EXCEEDED"):
        next(wire.Watch(cursors=cursors))
    stream = wire.Watch(cursors=cursors[:500])
    ids = (update.session_id for response in stream for update in response.updates)
    assert set(islice(ids, 500)) == {each["session_id"] for each in cursors[:500]}


def test_a_stream_message_has_500_frames(wire):
    def connect(count):
        frames = [{"number": number + 1, "offer": {"slots": 0}} for number in range(count)]
        stream = wire.call("Connect", iter([ConnectRequest(frames=frames)]))
        return [frame.number for each in stream for frame in each.frames if frame.HasField("reply")]

    assert len(connect(500)) == 500
    with refused("LIMIT_EXCEEDED"):
        connect(501)


def test_a_request_past_8_mebibytes_is_refused(wire, session_id):
    with refused("RESOURCE_EXHAUSTED"):
        wire.Enqueue(session_id=session_id, payload={"content": "x" * (8 * MIB)})


HELLO = {"content": "Hello"}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Enqueue", {"payload": HELLO | {"kind": 99}}),
        ("Enqueue", {"payload": HELLO | {"kind": -1}}),
        ("Enqueue", {"payload": HELLO, "actor": {"system": 99}}),
        ("Steer", {"payload": HELLO, "urgency": 99}),
        ("StopRun", {"then": 99}),
        ("ListMessages", {"states": [99]}),
        ("GetSession", {"page_token": "nonsense"}),
        ("ConfigureSession", {"update_mask": {"paths": ["owner.name"]}}),
        ("Edit", {"message_id": "a", "version": 1, "update_mask": {"paths": ["kind"]}}),
        ("Edit", {"message_id": "a", "payload": HELLO}),
        ("Enqueue", {"payload": {"content": " \0\u3000\n"}}),
        ("Enqueue", {"payload": {"attachments": [{"name": "no source"}]}}),
        ("Enqueue", {"payload": HELLO | {"context_files": [{"name": "no path"}]}}),
        (
            "Enqueue",
            {
                "payload": HELLO
                | {
                    "entity_references": [
                        {"provider": "p", "kind": "k", "id": "1", "url": "javascript:alert(1)"}
                    ]
                }
            },
        ),
        *(
            ("Enqueue", {"payload": HELLO | {"metadata": {"key": [{"deep": number}]}}})
            for number in (float("nan"), float("inf"), float("-inf"), 2**53 + 1, -(2**64))
        ),
    ],
)
def test_a_malformed_request_is_refused_and_changes_nothing(
    wire, operator, session_id, name, fields
):
    with refused("INVALID_ARGUMENT"):
        getattr(wire, name)(session_id=session_id, **fields)
    assert operator.status().revision == 0


def test_an_unknown_preference_is_refused(wire):
    with refused("INVALID_ARGUMENT"):
        wire.UpdatePreferences(preferences={"during_run": 99})


def test_the_largest_exact_numbers_come_back_unchanged(chat):
    metadata = {"high": 2**53 - 1, "low": 1 - 2**53, "small": 5e-324, "": "\0"}
    assert chat.get(chat.enqueue("Hello", metadata=metadata).message).metadata == metadata


def test_refused_requests_leave_no_memory_behind(start_server):
    server = start_server(max_per_session=1)
    fits = {"session_id": "full", "payload": {"content": "x" * 1_000_000}}
    too_large = {"session_id": "full", "payload": {"content": "x" * 1_100_000}}
    url = f"{server.http_url}/steerq.v1.QueueService/Enqueue"
    headers = {"authorization": f"Bearer {server.token}"}
    with Wire(server) as wire, httpx.Client(headers=headers) as http:
        wire.Enqueue(**fits)
        with growing_less_than(48 * MIB, server):
            for _ in range(40):
                for request, reason in [(fits, "QUEUE_FULL"), (too_large, "LIMIT_EXCEEDED")]:
                    with refused(reason):
                        wire.Enqueue(**request)
                    assert wire.BatchEnqueue(requests=[request]).results[0].HasField("error")
                    assert http.post(url, json=request).headers["steerq-reason"] == reason
                assert http.post(url, json=fits | {"unknown": 1}).status_code == 400
