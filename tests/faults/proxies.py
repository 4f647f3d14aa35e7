"""The network, as a process that can be told to fail.

Clients reach the replicas through a balancer on loopback, and replicas reach Postgres through a
socket in a private folder. A line on stdin names a fault and its seconds. When the fault is over,
a line on stdout has its name and how often it struck.
"""

import asyncio
import json
import random
import sys
from contextlib import closing, suppress

import uvloop

_CHUNK = 1 << 20
# A write is one statement, and the Sync that follows it is what commits it.
_SYNC = b"S\0\0\0\4"
_READY = b"Z\0\0\0\5I"
_NOTIFICATION = ord("A")
_COMMIT_FAULTS = ("cut_before_commit", "cut_after_commit", "delay_commit")


class Network:
    def __init__(self, postgres, replicas, seed):
        self._postgres = postgres
        self._replicas = replicas
        self._random = random.Random(seed)
        self._strikes = {}  # For each fault that is in force.
        self._deafened = set()

    async def inflict(self, fault, seconds):
        self._strikes[fault] = 0
        await asyncio.sleep(seconds)
        if fault == "drop_replies":
            while self._deafened:
                self._deafened.pop().close()
        print(fault, self._strikes.pop(fault), flush=True)

    def _strike(self, fault):
        if fault in self._strikes:
            self._strikes[fault] += 1
        return fault in self._strikes

    async def balance(self, reader, writer):
        async def replies(source):
            while data := await source.read(_CHUNK):
                if self._strike("drop_replies"):
                    self._deafened.add(writer)
                elif not writer.is_closing():
                    await _send(writer, data)

        host, port = self._random.choice(self._replicas).split(":")
        connecting = asyncio.open_connection(host, port)
        await _relay(writer, connecting, lambda target: _copy(reader, target), replies)

    async def carry_statements(self, reader, writer):
        losing_reply = False

        async def statements(target):
            nonlocal losing_reply
            is_writer = False
            while data := await reader.read(_CHUNK):
                is_writer = is_writer or b"isolation = 'serializable'" in data
                match is_writer and data.endswith(_SYNC) and self._commit_fault():
                    case "cut_before_commit":
                        return await _send(target, data.removesuffix(_SYNC))
                    case "cut_after_commit":
                        losing_reply = True
                    case "delay_commit":  # It arrives after its sender has given up on it.
                        writer.close()
                        await asyncio.sleep(self._random.uniform(0, 0.1))
                        return await _send(target, data)
                await _send(target, data)
            return None

        async def results(source):
            while data := await source.read(_CHUNK):
                if not losing_reply:
                    await _send(writer, data)
                elif data.endswith(_READY):
                    return

        await _relay(writer, asyncio.open_unix_connection(self._postgres), statements, results)

    def _commit_fault(self):
        # Only some, so that what settles a broken write both fails and succeeds.
        for fault in _COMMIT_FAULTS:
            if fault in self._strikes and self._random.random() < 0.5 and self._strike(fault):
                return fault
        return None

    async def carry_notices(self, reader, writer):
        async def messages(source):
            while True:
                head = await source.readexactly(5)
                body = await source.readexactly(int.from_bytes(head[1:]) - 4)
                if not (head[0] == _NOTIFICATION and self._strike("lose_notices")):
                    await _send(writer, head + body)

        connecting = asyncio.open_unix_connection(self._postgres)
        await _relay(writer, connecting, lambda target: _copy(reader, target), messages)


async def _send(writer, data):
    if writer.is_closing():
        raise ConnectionResetError
    writer.write(data)
    await writer.drain()


async def _copy(reader, writer):
    while data := await reader.read(_CHUNK):
        await _send(writer, data)


async def _relay(client, connecting, upstream, downstream):
    """Runs both directions, and closes both ends when either is done."""

    async def until_broken(direction):
        with suppress(OSError, EOFError):
            await direction

    with closing(client), suppress(OSError):
        source, target = await connecting
        with closing(target):
            tasks = [
                asyncio.create_task(until_broken(each))
                for each in (upstream(target), downstream(source))
            ]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()


async def main(postgres, statements_socket, notices_socket, seed):
    replicas = []
    network = Network(postgres, replicas, seed)
    servers = [
        await asyncio.start_server(network.balance, "127.0.0.1", 0),
        await asyncio.start_unix_server(network.carry_statements, statements_socket, limit=_CHUNK),
        await asyncio.start_unix_server(network.carry_notices, notices_socket),
    ]
    print(servers[0].sockets[0].getsockname()[1], flush=True)

    replicas += json.loads(await asyncio.to_thread(sys.stdin.readline))
    faults = set()
    while line := await asyncio.to_thread(sys.stdin.readline):
        fault, seconds = line.split()
        task = asyncio.create_task(network.inflict(fault, float(seconds)))
        faults.add(task)
        task.add_done_callback(faults.discard)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
