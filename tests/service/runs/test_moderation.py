"""Moderation, against a stand-in for OpenAI's endpoint."""

import asyncio
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import grpc
import pytest

import steerq
from steerq.v1 import queue_pb2, queue_pb2_grpc
from steerq_server.testing import Server
from tests.service.runs.support import PATIENCE, queue, reason, refused

FLAGGED = "Something violent"
ERRORS = {
    400: ("invalid_request_error", None),
    401: ("invalid_request_error", "invalid_api_key"),
    429: ("requests", "rate_limit_exceeded"),
    500: ("server_error", None),
    503: ("server_error", None),
}


class Endpoint(BaseHTTPRequestHandler):
    """A text that begins with a status, or with the name of a fault, is answered with that."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.asked.append((self.path, self.headers["authorization"], request))
        text = request["input"]
        cue = "hang-up" if self.server.down else text.split()[0]
        if cue == "slow":
            self.server.reached.set()
            self.server.may_answer.wait(PATIENCE)
        if cue.isdecimal():
            kind, code = ERRORS[int(cue)]
            error = {"message": f"About {text}", "type": kind, "param": None, "code": code}
            self.answer(int(cue), json.dumps({"error": error}))
        elif cue == "html":
            self.answer(200, "<h1>Sign in to this network</h1>")
        elif cue != "hang-up":
            results = [] if cue == "empty" else [verdict("violent" in text)]
            reply = {"id": "modr-1", "model": request["model"], "results": results}
            self.answer(200, json.dumps(reply))

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def verdict(flagged):
    categories = {"hate": False, "illicit": None, "violence": flagged, "violence/graphic": flagged}
    return {
        "flagged": flagged,
        "categories": categories,
        "category_scores": {name: 0.9 if hit else 1e-6 for name, hit in categories.items()},
        "category_applied_input_types": {name: ["text"] for name in categories},
    }


@pytest.fixture(scope="module")
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        thread = Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(autouse=True)
def moderator(endpoint):
    endpoint.asked, endpoint.down = [], False
    endpoint.reached, endpoint.may_answer = Event(), Event()
    return endpoint


@pytest.fixture(scope="module")
def steerq_server(steerq_postgres, tmp_path_factory, endpoint):
    with Server(
        steerq_postgres.create_sibling(),
        tmp_path_factory.mktemp("moderated"),
        moderation_url=f"http://127.0.0.1:{endpoint.server_port}/v1",
        moderation_key="moderation-key",
        moderation_model="omni-moderation-latest",
    ) as server:
        yield server


@pytest.fixture
def alice(asq, chat):
    return asq.session(chat.id, user="alice")


@pytest.fixture
async def send_batch(steerq_server):
    """One BatchEnqueue of (session, text) pairs, with no retry. Gives each item's error."""
    async with grpc.aio.insecure_channel(
        steerq_server.address, [("grpc.enable_http_proxy", 0)]
    ) as channel:

        async def send(*items):
            requests = [{"session_id": each, "payload": {"content": text}} for each, text in items]
            response = await queue_pb2_grpc.QueueServiceStub(channel).BatchEnqueue(
                queue_pb2.BatchEnqueueRequest(requests=requests),
                metadata=[("authorization", f"Bearer {steerq_server.token}")],
            )
            return [reason(each) if each.HasField("error") else None for each in response.results]

        yield send


async def test_the_request_is_the_documented_one(alice, moderator):
    await alice.enqueue("Привет,\r\n世界\0")
    request = {"input": "Привет,\r\n世界", "model": "omni-moderation-latest"}
    assert moderator.asked == [("/v1/moderations", "Bearer moderation-key", request)]


@pytest.mark.parametrize("sender", ["alice", None], ids=["user", "operator"])
async def test_every_path_that_admits_or_changes_a_users_text_is_covered(asq, chat, sender):
    user = asq.session(chat.id, user=sender)
    message = (await user.enqueue("harmless", coalesce_key="key")).message
    async with chat.run():
        status = await chat.status()
        for send in (
            lambda: user.enqueue(FLAGGED),
            lambda: user.enqueue(FLAGGED, coalesce_key="key"),
            lambda: user.append(FLAGGED),
            lambda: user.edit(message, FLAGGED),
            lambda: user.steer(FLAGGED),
            lambda: user.steer(FLAGGED, preempt=True),
            lambda: user.steer(FLAGGED, strict=True, run_id="replaced"),
            lambda: user.send(FLAGGED),
            lambda: user.interrupt(FLAGGED),
        ):
            with refused("CONTENT_REJECTED") as caught:
                await send()
            assert caught.value.metadata["categories"] == "violence,violence/graphic"
        assert await chat.status() == status


async def test_the_moderator_is_not_asked_about_replays_strangers_or_agents(
    asq, chat, alice, moderator
):
    first = await alice.enqueue("harmless", request_id="once")
    moderator.asked, moderator.down = [], True

    assert await alice.enqueue("harmless", request_id="once") == first
    with refused("REQUEST_ID_REUSED"):
        await alice.enqueue(FLAGGED, request_id="once")
    with refused("PERMISSION_DENIED"):
        await asq.session(chat.id, user="mallory").enqueue(FLAGGED)
    with refused("STEER_TOO_LONG"):
        await alice.steer(FLAGGED * 1000)
    await asq.session(chat.id, agent=steerq.Agent("parent")).steer(FLAGGED)
    await asq.session(chat.id, system="workflow").enqueue(FLAGGED)
    await alice.edit(first.message, model="large")
    await alice.enqueue("", attachments=["s3://bucket/photo.png"])
    assert moderator.asked == []


@pytest.mark.parametrize("fault", [*ERRORS, "hang-up", "html", "empty"])
async def test_without_a_verdict_nothing_is_admitted_or_logged(
    chat, send_batch, steerq_server, fault
):
    assert await send_batch((chat.id, f"{fault} my secret")) == ["UNAVAILABLE"]
    assert await queue(chat) == []
    assert "the moderator gave no verdict" in steerq_server.log
    assert "my secret" not in steerq_server.log
    assert "moderation-key" not in steerq_server.log


async def test_a_sender_is_told_that_the_moderator_is_down_and_may_try_again(
    chat, steerq_server, moderator
):
    moderator.down = True
    async with steerq_server.async_client(timeout=1) as client:
        with refused("UNAVAILABLE"):
            await client.session(chat.id).steer("harmless", request_id="again")
    assert await queue(chat) == []
    moderator.down = False
    await chat.steer("harmless", request_id="again")
    assert await queue(chat) == ["harmless"]


async def test_in_a_batch_a_text_with_no_verdict_holds_up_only_its_own_session(chat, send_batch):
    other = f"{chat.id}-other"
    assert await send_batch(
        (chat.id, "before"),
        (other, FLAGGED),
        (chat.id, "400 too long for the moderator"),
        (other, "unaffected"),
        (chat.id, "must not overtake"),
    ) == [None, "CONTENT_REJECTED", "UNAVAILABLE", None, "UNAVAILABLE"]
    assert await queue(chat) == ["before"]


async def test_a_slow_moderator_holds_up_nothing_else_in_the_session(chat, alice, moderator):
    async with chat.run() as run:
        steering = asyncio.create_task(alice.steer("slow to judge"))
        assert await asyncio.to_thread(moderator.reached.wait, PATIENCE)
        assert await run.pull(final=True) == []
    moderator.may_answer.set()
    assert (await steering).degraded == "NO_ACTIVE_RUN"
