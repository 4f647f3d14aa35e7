"""One call at a time through each interface, on small and large messages. In milliseconds."""

import asyncio
import inspect
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from time import perf_counter
from uuid import uuid4

import grpc
import httpx
from google.protobuf import message_factory

from steerq.v1 import queue_pb2, settings_pb2, steering_pb2

THREADS = 16
SMALL, LARGE = "x" * 20, os.urandom(50 * 1024).hex()
_METHODS = {
    method.name: method
    for module in (queue_pb2, settings_pb2, steering_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Stopwatch:
    def __init__(self):
        self.times = defaultdict(list)

    async def __call__(self, name, action, *arguments, **options):
        began = perf_counter()
        result = await _awaited(action(*arguments, **options))
        self.times[name].append(perf_counter() - began)
        return result

    def medians(self):
        return {name: 1000 * statistics.median(each) for name, each in self.times.items()}


async def _awaited(result):
    return await result if inspect.isawaitable(result) else result


async def _enter(stack, context):
    if hasattr(context, "__aenter__"):
        return await stack.enter_async_context(context)
    return stack.enter_context(context)


async def _through_sdk(client, time, text):
    """Works with either client."""
    chat, steer_text = client.session(uuid4().hex), text[:16_000]
    await time("ConfigureSession", chat.configure, pool="none")
    first = (await time("Enqueue", chat.enqueue, text)).message
    second = (await time("Enqueue", chat.enqueue, text)).message
    await time("Edit", chat.edit, first, text)
    await time("Append", chat.append, text)
    await time("Reorder", chat.reorder, [second.id, first.id])
    await time("GetSession", chat.status)
    await time("GetMessage", chat.get, first.id)
    await time("ListMessages", chat.messages)
    await time("ListSessions", client.sessions, limit=100)
    await time("Merge", chat.merge, first.id)
    await time("Pause", chat.pause)
    await time("Resume", chat.resume)
    await time("SendNow", chat.send_now)
    await time("Cancel", chat.cancel, second.id)
    async with AsyncExitStack() as stack:
        await time("Watch", _enter, stack, chat.watch())  # Until its snapshot has come.
    async with AsyncExitStack() as stack:
        run = await time("start", _enter, stack, chat.run())
        steer = (await time("Steer", chat.steer, steer_text)).message
        await time("Demote", chat.demote, steer.id)
        await time("Promote", chat.promote, steer.id)
        await time("ack", run.ack, await time("pull", run.pull), index=0)
        await time("reject", run.reject, [await _awaited(chat.get(steer.id))], "no")
        await time("finish", stack.aclose)
    await time("Retry", chat.retry, steer.id)
    async with AsyncExitStack() as stack:
        run = await _enter(stack, chat.run())
        await time("pause", run.pause, "approve?")
    await time("ResumeRun", chat.approve, run.id, {"approved": True})
    await time("StopRun", chat.stop)
    await time("ClaimParked", chat.claim_parked)
    await time("Clear", chat.clear)
    attachment = await time("UploadAttachment", chat.upload, text.encode())
    await time("DownloadAttachment", chat.download, attachment)
    await time("GetSettings", client.settings.get)
    await time("UpdateSettings", client.settings.update, merge_enabled=True)
    await time("UpdatePreferences", client.preferences("ann").update, during_run="queue")
    await time("GetPreferences", client.preferences("ann").get)
    await time("GetCaller", client.whoami)
    await time("DeleteSession", chat.delete)


async def _from_threads(client, time, text):
    def scenario():
        asyncio.run(_through_sdk(client, time, text))

    with ThreadPoolExecutor(THREADS) as pool:
        for each in [pool.submit(scenario) for _ in range(THREADS)]:
            each.result()


async def _on_the_wire(call, time, text):
    """The calls that need no run. `call` takes an RPC's name and its request as a dict."""
    session = {"session_id": uuid4().hex}

    async def rpc(name, **fields):
        return await time(name, call, name, session | fields)

    await rpc("ConfigureSession", config={"pool": "none"})
    first, second = [
        (await rpc("Enqueue", payload={"content": text}))["message"]["id"] for _ in "12"
    ]
    await rpc("Edit", message_id=first, version=1, payload={"content": text})
    await rpc("Append", content=text)
    await rpc("Reorder", message_ids=[second, first])
    await rpc("GetSession")
    await rpc("GetMessage", message_id=first)
    await rpc("ListMessages")
    await time("ListSessions", call, "ListSessions", {})
    await rpc("Merge", message_id=first)
    for name in ("Pause", "Resume", "SendNow"):
        await rpc(name)
    await rpc("Cancel", message_id=second)
    await rpc("Steer", payload={"content": text[:16_000]})
    for name in ("StopRun", "ClaimParked", "Clear", "DeleteSession"):
        await rpc(name)
    await time("GetSettings", call, "GetSettings", {})
    await time("UpdateSettings", call, "UpdateSettings", {"merge_enabled": True})


def run_command(server, *arguments, text=None):
    environment = os.environ | {"STEERQ_ADDRESS": server.address, "STEERQ_TOKEN": server.token}
    command = [sys.executable, "-m", "steerq_server", *arguments]
    return subprocess.check_output(command, input=text, env=environment, text=True)


async def _through_cli(server, time, text):
    session = uuid4().hex

    async def run(name, command, *arguments, text=None):
        return await time(name, run_command, server, command, session, *arguments, text=text)

    await run("ConfigureSession", "configure", "--pool", "none")
    first, second = [
        json.loads(await run("Enqueue", "enqueue", "--json", text=text))["message"]["id"]
        for _ in "12"
    ]
    await run("Edit", "edit", first, text=text)
    await run("Append", "append", text=text)
    await run("Reorder", "reorder", second, first)
    await run("GetSession", "status")
    await run("GetMessage", "get", first)
    await run("ListMessages", "messages")
    await time("ListSessions", run_command, server, "sessions")
    await run("Merge", "merge", first)
    await run("Pause", "pause")
    await run("Resume", "resume")
    await run("SendNow", "send-now")
    await run("Cancel", "cancel", second)
    await run("Steer", "steer", text=text[:16_000])
    await run("StopRun", "stop")
    await run("ClaimParked", "claim-parked")
    await run("Clear", "clear")
    await run("DeleteSession", "delete", "--yes")
    await time("GetSettings", run_command, server, "settings")
    await time("GetPreferences", run_command, server, "preferences")


def grpc_caller(channel, server):
    async def call(name, fields):
        method = _METHODS[name]
        request = message_factory.GetMessageClass(method.input_type)(**fields)
        parse = message_factory.GetMessageClass(method.output_type).FromString
        stub = channel.unary_unary(
            f"/{method.containing_service.full_name}/{name}", type(request).SerializeToString, parse
        )
        response = await stub(request, metadata=[("authorization", f"Bearer {server.token}")])
        return {"message": {"id": response.message.id}} if name == "Enqueue" else {}

    return call


def http_caller(http, server):
    async def call(name, fields):
        url = f"{server.http_url}/{_METHODS[name].containing_service.full_name}/{name}"
        response = await http.post(
            url, json=fields, headers={"authorization": f"Bearer {server.token}"}
        )
        return response.raise_for_status().json()

    return call


async def calls(rig):
    """The figures are named "interface|size|call"."""
    figures = {}
    with rig.server() as server, server.client() as blocking:
        async with (
            server.async_client() as client,
            grpc.aio.insecure_channel(server.address) as channel,
            httpx.AsyncClient() as http,
        ):
            interfaces = {
                "async SDK": (_through_sdk, client, 20),
                "sync SDK": (_through_sdk, blocking, 20),
                f"sync, {THREADS} threads at once": (_from_threads, blocking, 3),
                "gRPC": (_on_the_wire, grpc_caller(channel, server), 20),
                "HTTP": (_on_the_wire, http_caller(http, server), 20),
                "CLI": (_through_cli, server, 1),
            }
            for interface, (scenario, through, repeats) in interfaces.items():
                for size, text in {"small": SMALL, "large": LARGE}.items():
                    time = Stopwatch()
                    for _ in range(max(round(repeats * rig.scale), 1)):
                        await scenario(through, time, text)
                    figures |= {
                        f"{interface}|{size}|{name}": ms for name, ms in time.medians().items()
                    }
    return figures
