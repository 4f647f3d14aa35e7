import json
import os
import shutil
import signal
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from steerq.v1 import steering_pb2_grpc

EXAMPLE = "client/examples/typescript"
NO_NODE = "The TypeScript example was not run: it needs Node.js 20 and npm on the PATH."
IN_TOOL = '"Waiting for the build."'

pytestmark = [
    pytest.mark.timeout(240),  # The first test installs and compiles.
    pytest.mark.filterwarnings("default:The TypeScript example was not run"),
]


@pytest.fixture(scope="module")
def program(pytestconfig, tmp_path_factory):
    """The example, built from a clean copy."""
    if not (shutil.which("node") and shutil.which("npm")):
        if os.environ.get("CI") == "true":
            pytest.fail(NO_NODE)
        warnings.warn(NO_NODE, stacklevel=1)  # pytest prints a warning, but not a skip's reason.
        pytest.skip(NO_NODE)
    root, copy = pytestconfig.rootpath, tmp_path_factory.mktemp("typescript")
    built = shutil.ignore_patterns("node_modules", "generated", "dist")
    shutil.copytree(root / "protos", copy / "protos")
    shutil.copytree(root / EXAMPLE, copy / EXAMPLE, ignore=built)
    for command in ("ci --prefer-offline --ignore-scripts --no-audit --no-fund", "run build"):
        subprocess.run(["npm", *command.split()], cwd=copy / EXAMPLE, check=True)
    return copy / EXAMPLE / "dist/src/main.js"


class Worker:
    def __init__(self, process):
        self.process = process
        self.lines = []

    def until(self, ending):
        for line in self.process.stdout:
            self.lines.append(line.rstrip("\n").split("] ", 1)[-1])
            if self.lines[-1].endswith(ending):
                return
        raise AssertionError(f"The worker ended after {self.lines}")


@pytest.fixture
def start_worker(program, session_id):
    with ExitStack() as stack:

        def start(server, token=None, address=None):
            token = token or server.create_token("node", "runtime")
            process = subprocess.Popen(
                ["node", program, session_id],
                env=os.environ
                | {"STEERQ_ADDRESS": address or server.address, "STEERQ_TOKEN": token},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return Worker(process)

        yield start


def open_chat(client, session_id):
    chat = client.session(session_id)
    chat.configure(pool=session_id)
    return chat


def next_ending(events):
    return next(event for event in events if event.kind == "run_ended")


class ReplyDropper(steering_pb2_grpc.SteeringServiceServicer):
    """Relays Connect, but ends the stream in place of the first reply that has messages."""

    def __init__(self, channel):
        self.service = steering_pb2_grpc.SteeringServiceStub(channel)
        self.dropped = False

    def Connect(self, requests, context):
        token = [each for each in context.invocation_metadata() if each.key == "authorization"]
        call = self.service.Connect(requests, metadata=token)
        context.add_callback(call.cancel)
        for response in call:
            if not self.dropped and any(each.number and each.messages for each in response.frames):
                self.dropped = True
                context.abort(grpc.StatusCode.UNAVAILABLE, "Dropped.")
            yield response


@pytest.fixture
def lossy_address(steerq_server):
    direct = [("grpc.enable_http_proxy", 0)]
    with (
        ThreadPoolExecutor() as threads,
        grpc.insecure_channel(steerq_server.address, direct) as to,
    ):
        relay = grpc.server(threads)
        steering_pb2_grpc.add_SteeringServiceServicer_to_server(ReplyDropper(to), relay)
        port = relay.add_insecure_port("127.0.0.1:0")
        relay.start()
        yield f"127.0.0.1:{port}"
        relay.stop(None).wait()


def test_it_reattaches_after_the_server_is_killed_and_takes_a_steer(
    start_worker, start_server, session_id
):
    server = start_server()
    worker = start_worker(server)
    with server.client() as client:
        turn = open_chat(client, session_id).enqueue("Write a parser").message
    worker.until(IN_TOOL)

    server.kill()
    worker.until("disconnected")
    server.start()
    worker.until("reattached")

    with server.client() as client, client.session(session_id).watch() as events:
        chat = client.session(session_id)
        steer = chat.steer("Use TypeScript ✓", strict=True).message
        assert next_ending(events).run.outcome == "completed"
        results = [(each.state, each.attempt, each.index) for each in map(chat.get, (turn, steer))]
    worker.until('"Done: Write a parser + Use TypeScript ✓"')
    assert results == [("delivered", 1, 0), ("delivered", 1, 3)]
    assert [line for line in worker.lines if line.startswith("user")] == [
        'user: "Write a parser"',
        'user: "Use TypeScript ✓"',
    ]


def test_a_steer_whose_pull_reply_was_lost_arrives_once(
    start_worker, steerq_server, lossy_address, sq, session_id
):
    worker, chat = start_worker(steerq_server, address=lossy_address), open_chat(sq, session_id)
    with chat.watch() as events:
        chat.enqueue("First")
        worker.until(IN_TOOL)
        steer = chat.steer("Second", strict=True).message
        worker.until("reattached")
        worker.until('"Done: First + Second"')
        assert next_ending(events).run.outcome == "completed"
    assert (chat.get(steer).state, chat.get(steer).attempt) == ("delivered", 1)


def test_it_obeys_a_stop_and_offers_its_slot_again(start_worker, steerq_server, sq, session_id):
    worker, chat = start_worker(steerq_server), open_chat(sq, session_id)
    with chat.watch() as events:
        chat.enqueue("First")
        worker.until(IN_TOOL)
        chat.interrupt("Second")
        assert next_ending(events).run.outcome == "aborted"
        worker.until(IN_TOOL)
        chat.steer("Third", strict=True)
        assert next_ending(events).run.outcome == "completed"
    worker.until('"Done: Second + Third"')


def test_it_collects_a_turn_that_comes_in_parts(start_worker, steerq_server, sq, session_id):
    chat = open_chat(sq, session_id)
    for number in range(5):
        chat.enqueue(str(number) * 900_000, metadata={"number": number})
    chat.send_now()
    worker = start_worker(steerq_server)
    worker.until(IN_TOOL)
    texts = [line.removeprefix("user: ") for line in worker.lines if line.startswith("user")]
    assert [(text[1], len(text)) for text in texts] == [(digit, 900_002) for digit in "01234"]


def test_it_drops_a_run_that_was_lost_and_takes_the_turn_again(
    start_worker, start_server, session_id
):
    server = start_server(lease="1s")
    worker = start_worker(server)
    with server.client() as client:
        chat = open_chat(client, session_id)
        turn = chat.enqueue("Write a parser").message
        worker.until(IN_TOOL)
        worker.process.send_signal(signal.SIGSTOP)
        server.kill()
        server.start()
        with chat.watch(after=0) as events:
            assert next_ending(events).run.outcome == "lost"
        worker.process.send_signal(signal.SIGCONT)
        worker.until(IN_TOOL)
        assert (chat.get(turn).state, chat.get(turn).attempt) == ("injected", 2)
    assert "reattached" not in worker.lines


def test_it_ends_when_its_token_is_refused(start_worker, steerq_server):
    process = start_worker(steerq_server, token="not-a-token").process
    assert "token" in process.stdout.read()
    assert process.wait() == 1


def test_the_lock_file_names_no_registry(pytestconfig):
    lock = json.loads((pytestconfig.rootpath / EXAMPLE / "package-lock.json").read_text())
    assert "node_modules/@grpc/grpc-js" in lock["packages"]
    assert [name for name, package in lock["packages"].items() if "resolved" in package] == []
