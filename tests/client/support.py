"""Lets one async test drive either client, and breaks connections on request."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import steerq

_THREADS = ThreadPoolExecutor(128)
_IMMEDIATE = {"session", "preferences", "watch", "run", "resume_run"}
_BLOCKING = (
    steerq.Client,
    steerq.Session,
    steerq.Run,
    steerq.SettingsClient,
    steerq.PreferencesClient,
    AbstractContextManager,
)


async def in_thread(function, *args, **kwargs):
    work = _THREADS.submit(function, *args, **kwargs)
    return _wrap(await asyncio.wrap_future(work))


def _wrap(value):
    return Threaded(value) if isinstance(value, _BLOCKING) else value


class Threaded:
    """A blocking SDK object behind its async twin's interface. Each call runs in a thread."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        member = getattr(self.target, name)
        if not inspect.ismethod(member):
            return _wrap(member)
        if name in _IMMEDIATE:
            return lambda *args, **kwargs: _wrap(member(*args, **kwargs))
        if name in ("serve", "drain"):
            return lambda handler, **kwargs: in_thread(member, _blocking(handler), **kwargs)
        return lambda *args, **kwargs: in_thread(member, *args, **kwargs)

    async def __aenter__(self):
        return await in_thread(self.target.__enter__)

    async def __aexit__(self, *failure):
        return await in_thread(self.target.__exit__, *failure)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (item := await in_thread(next, self.target, None)) is None:
            raise StopAsyncIteration
        return item


def _blocking(handler):
    loop = asyncio.get_running_loop()

    def handle(run):
        asyncio.run_coroutine_threadsafe(handler(Threaded(run)), loop).result()

    vars(handle).update(vars(handler))
    return handle


class Serving:
    """Runs `client.serve` in the background for the length of a `with` block."""

    def __init__(self, client, handler, **options):
        self._done = threading.Event()
        self._serve = lambda: client.serve(handler, until=self._done, **options)

    async def __aenter__(self):
        self._task = asyncio.ensure_future(self._serve())
        return self

    async def __aexit__(self, *_):
        self.stop()
        await self._task

    def stop(self):
        self._done.set()


class Proxy:
    """A loopback TCP proxy in front of a test's server."""

    def __init__(self, target):
        self._host, self._port = target.rsplit(":", 1)
        self._writers = set()
        self._tasks = set()
        self._up = True
        self._held_replies = asyncio.Lock()
        self.dropping_replies = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.go_down()
        self._server.close()
        await asyncio.gather(*self._tasks)

    def cut(self):
        """Breaks the open connections. New ones work."""
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()
        self.dropping_replies = False

    def holding_replies(self):
        """They arrive when the `async with` block ends."""
        return self._held_replies

    def go_down(self):
        self._up = False
        self.cut()

    def come_back(self):
        self._up = True

    async def _connect(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        upstream_reader, upstream_writer = await asyncio.open_connection(self._host, self._port)
        self._writers |= {writer, upstream_writer}
        if not self._up:
            self.cut()
        await asyncio.gather(
            self._pipe(reader, upstream_writer, replies=False),
            self._pipe(upstream_reader, writer, replies=True),
        )

    async def _pipe(self, reader, writer, replies):
        try:
            while data := await reader.read(1 << 16):
                if replies:
                    async with self._held_replies:
                        pass
                if not (replies and self.dropping_replies) and not writer.is_closing():
                    writer.write(data)
        except ConnectionError:
            pass
        finally:
            writer.transport.abort()


async def until(chat, condition):
    """Waits for the session's status to meet a condition, and returns that status."""
    async with asyncio.timeout(20), chat.watch() as watch:
        async for event in watch:
            if condition(event.status):
                return event.status
    raise AssertionError("The watch ended.")


def contents(messages):
    return [message.content for message in messages]
