import asyncio
from contextlib import asynccontextmanager, contextmanager
from itertools import count

import grpc
import pytest

import steerq
from steerq.v1 import frames_pb2, steering_pb2, steering_pb2_grpc
from steerq.v1.errors_pb2 import ErrorReason

CAPABLE = {"steers": True, "attachments": True, "preemption": True}
PATIENCE = 30


class Runtime:
    """A runtime written from the protos alone, with gRPC's default limits."""

    def __init__(self, server, token, session_id):
        self.session_id = session_id
        self.unread = []
        self.parts = 0
        self._numbers = count(1)
        self._channel = grpc.aio.insecure_channel(
            server.address, [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        )
        self.stream = steering_pb2_grpc.SteeringServiceStub(self._channel).Connect(
            metadata=[("authorization", f"Bearer {token or server.token}")]
        )

    async def __aenter__(self):
        self.welcome = (await self.push("welcome")).welcome
        return self

    async def __aexit__(self, *_):
        await self._channel.close()

    def frame(self, kind, run_id="run", session_id=None, **fields):
        session_id = self.session_id if session_id is None else session_id
        return frames_pb2.RuntimeFrame(
            number=next(self._numbers), session_id=session_id, run_id=run_id, **{kind: fields}
        )

    async def write(self, *frames):
        await self.stream.write(steering_pb2.ConnectRequest(frames=frames))

    async def exchange(self, *frames):
        await self.write(*frames)
        return [await self.reply_to(frame) for frame in frames]

    async def reply_to(self, frame):
        return await self._next(lambda each: each.number == frame.number)

    async def call(self, kind, **fields):
        (answer,) = await self.exchange(self.frame(kind, **fields))
        assert answer.WhichOneof("kind") == "reply", answer
        return answer

    async def refusal(self, kind, **fields):
        (answer,) = await self.exchange(self.frame(kind, **fields))
        return reason(answer)

    async def start(self, **fields):
        return await self.call("start", **{"hold_id": "hold", "capabilities": CAPABLE} | fields)

    async def offer(self, slots=1, pool=None):
        pool = pool or self.session_id
        await self.call("offer", pool=pool, slots=slots, hold_id="hold", capabilities=CAPABLE)

    async def finish(self, outcome="completed", **fields):
        return await self.call("finish", outcome=f"RUN_OUTCOME_{outcome.upper()}", **fields)

    async def push(self, kind):
        return await self._next(lambda each: each.WhichOneof("kind") == kind)

    async def end(self):
        """Reads to the end of the stream, and returns the reason that it failed with."""
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await self._next(lambda _: False)
        return caught.value.trailing_metadata().get("steerq-reason")

    async def _next(self, wanted):
        async with asyncio.timeout(PATIENCE):
            while not (found := next(filter(wanted, self.unread), None)):
                await self._read()
        self.unread.remove(found)
        return found

    async def _read(self):
        earlier = []
        while True:
            for frame in (await self.stream.read()).frames:
                if frame.more:
                    self.parts += 1
                    earlier += frame.messages
                    continue
                whole = frames_pb2.ServiceFrame(messages=earlier)
                whole.MergeFrom(frame)
                self.unread.append(whole)
                earlier = []
            if not earlier:
                return


def reason(answer):
    return ErrorReason.Name(answer.error.reason).removeprefix("ERROR_REASON_")


def handouts(answer):
    return [{"message_id": each.id, "attempt": each.attempt} for each in answer.messages]


def texts(answer):
    return [each.payload.content for each in answer.messages]


def contents(messages):
    return [each.content for each in messages]


async def queue(chat):
    """Each queued text, marked if it is held."""
    return [each.content + " (held)" * each.held for each in (await chat.status()).queue]


@contextmanager
def refused(reason):
    with pytest.raises(steerq.SteerqError) as caught:
        yield caught
    assert caught.value.reason == reason


async def until(chat, condition):
    """Returns the first status that meets the condition."""
    async with asyncio.timeout(PATIENCE), chat.watch() as watch:
        async for event in watch:
            if condition(event.status):
                return event.status
    raise AssertionError("The watch ended.")


async def events(chat, after=0):
    """Every event since a revision."""
    last, seen = (await chat.status()).revision, []
    async with asyncio.timeout(PATIENCE), chat.watch(after) as watch:
        while after + len(seen) < last:
            seen.append(await anext(watch))
    return seen


@asynccontextmanager
async def serving(client, handler, pool, **options):
    done = asyncio.Event()
    worker = asyncio.create_task(client.serve(handler, pool=pool, until=done, **options))
    try:
        yield
    finally:
        done.set()
        await worker


class Balancer:
    """A loopback load balancer: a connection goes to the first of its servers that takes it."""

    def __init__(self, *servers):
        self.servers = list(servers)
        self._writers = []
        self._tasks = []

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._forward, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()
        await asyncio.gather(*self._tasks)

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def _forward(self, reader, writer):
        self._tasks.append(asyncio.current_task())
        self._writers.append(writer)
        for server in self.servers:
            try:
                replies, upstream = await asyncio.open_connection(*server.address.split(":"))
            except ConnectionError:
                continue
            await asyncio.gather(_pipe(reader, upstream), _pipe(replies, writer))
            break
        writer.transport.abort()


async def _pipe(reader, writer):
    try:
        while (data := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(data)
    except ConnectionError:
        pass
    finally:
        writer.close()
