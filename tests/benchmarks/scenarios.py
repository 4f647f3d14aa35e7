"""Every call that an interface offers, in one order. Each is made through the stopwatch `time`."""

import asyncio
import inspect
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from uuid import uuid4

from google.protobuf.json_format import MessageToDict

from steerq.v1 import session_pb2, steering_pb2
from tests.benchmarks.callers import run_command, start_command

THREADS = 16
BATCH = 10
STEER_LIMIT = 16_000
SMALL, LARGE = "x" * 20, os.urandom(50 * 1024).hex()


async def awaited(result):
    return await result if inspect.isawaitable(result) else result


async def _enter(stack, context):
    if hasattr(context, "__aenter__"):
        return await stack.enter_async_context(context)
    return stack.enter_context(context)


async def through_sdk(client, time, text):
    """Works with either client."""
    chat, steer_text = client.session(uuid4().hex), text[:STEER_LIMIT]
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
        await time("release", run.release, await time("pull", run.pull))
        steers = await awaited(run.pull())
        await time("ack", run.ack, steers, index=0)
        await time("reject", run.reject, steers, "no")
        await time("finish", stack.aclose)
    await time("Retry", chat.retry, steer.id)
    async with AsyncExitStack() as stack:
        run = await _enter(stack, chat.run())
        await time("pause", run.pause, "approve?")
        await time("resume", run.resume)
        await awaited(run.pause())
    await time("ResumeRun", chat.approve, run.id, {"approved": True})
    await time("StopRun", chat.stop)
    async with AsyncExitStack() as stack:
        run = await _enter(stack, chat.run())
        await time("Steer, as send", chat.send, steer_text)
        await awaited(run.pause())
    await time("Steer, as interrupt", chat.interrupt, steer_text)
    await time("ClaimParked", chat.claim_parked)
    await time("Clear", chat.clear)
    attachment = await time("UploadAttachment", chat.upload, text.encode())
    await time("DownloadAttachment", chat.download, attachment)
    await time("GetSettings", client.settings.get)
    await time("UpdateSettings", client.settings.update, merge_enabled=True)
    await time("UpdatePreferences", client.preferences("ann").update, during_run="queue")
    await time("GetPreferences", client.preferences("ann").get)
    await time("GetCaller", client.whoami)
    await time("BatchEnqueue", chat.enqueue_many, [text] * BATCH)
    await time("DeleteSession", chat.delete)


async def from_threads(client, time, text):
    def scenario():
        asyncio.run(through_sdk(client, time, text))

    with ThreadPoolExecutor(THREADS) as pool:
        for each in [pool.submit(scenario) for _ in range(THREADS)]:
            each.result()


@asynccontextmanager
async def _run_that_rejects(chat):
    async with chat.run() as run:
        yield
        await run.reject(await run.pull(), "no")


@asynccontextmanager
async def _run_that_pauses(chat):
    async with chat.run() as run:
        yield run.id
        await run.pause()


async def on_the_wire(client, call, time, text):
    """Over gRPC or HTTP, as `call` goes. The client only holds the runs."""
    chat = client.session(uuid4().hex)
    session = {"session_id": chat.id}
    message, steer = {"payload": {"content": text}}, {"payload": {"content": text[:STEER_LIMIT]}}

    async def bare(name, *requests):
        reply = await time(name, call, name, *requests)
        return reply if isinstance(reply, dict) else MessageToDict(reply)

    def rpc(name, **fields):
        return bare(name, session | fields)

    await rpc("ConfigureSession", config={"pool": "none"})
    first, second = [(await rpc("Enqueue", **message))["message"]["id"] for _ in "12"]
    await rpc("Edit", message_id=first, version=1, **message)
    await rpc("Append", content=text)
    await rpc("Reorder", message_ids=[second, first])
    await rpc("GetSession")
    await rpc("GetMessage", message_id=first)
    await rpc("ListMessages")
    await bare("ListSessions", {})
    await rpc("Merge", message_id=first)
    for name in ("Pause", "Resume", "SendNow"):
        await rpc(name)
    await rpc("Cancel", message_id=second)
    await bare("Watch", {"cursors": [session]})
    async with _run_that_rejects(chat):
        steer_id = (await rpc("Steer", **steer))["message"]["id"]
        await rpc("Demote", message_id=steer_id)
        await rpc("Promote", message_id=steer_id)
    await rpc("Retry", message_id=steer_id)
    async with _run_that_pauses(chat) as run_id:
        pass
    await rpc("ResumeRun", run_id=run_id, payload={"approved": True})
    await rpc("StopRun")
    steer_with = partial(dict, session | steer)
    async with _run_that_pauses(chat):
        await time("Steer, as send", call, "Steer", steer_with(urgency="URGENCY_PREFERRED"))
    await time("Steer, as interrupt", call, "Steer", steer_with(urgency="URGENCY_INTERRUPT"))
    await rpc("ClaimParked")
    await rpc("Clear")
    header = session | {"name": "file", "size_bytes": len(text)}
    uploaded = await bare("UploadAttachment", {"header": header}, {"chunk": text.encode()})
    await rpc("DownloadAttachment", upload_id=uploaded["attachment"]["uploadId"])
    await bare("GetSettings", {})
    await bare("UpdateSettings", {"merge_enabled": True})
    ann = {"actor": {"user": "ann"}}
    await bare("UpdatePreferences", ann | {"preferences": {"during_run": "DURING_RUN_QUEUE"}})
    await bare("GetPreferences", ann)
    await bare("GetCaller", {})
    replies = [await bare("BatchEnqueue", {"requests": [session | message] * BATCH})]
    async with _run_that_rejects(chat):
        replies.append(await bare("BatchSteer", {"requests": [steer_with(strict=True)] * BATCH}))
    assert all("response" in each for reply in replies for each in reply["results"])
    await rpc("DeleteSession")


async def through_grpc(client, call, time, text):
    await on_the_wire(client, call, time, text)
    for on_stream in (_on_send_stream, _on_connect_stream):
        session = {"session_id": uuid4().hex}
        await on_stream(call, session, time, text)
        await call("DeleteSession", session)  # Or it would slow the later listings.


async def _on_send_stream(call, session, time, text):
    stream = await call("Send")
    message = session | {"payload": {"content": text}}

    async def exchange():
        await stream.write(steering_pb2.SendRequest(enqueue={"requests": [message]}))
        assert (await stream.read()).enqueue.results[0].HasField("response")

    await exchange()  # The first also opens the stream.
    await time("Send", exchange)
    stream.cancel()


async def _on_connect_stream(call, session, time, text):
    stream, run_id = await call("Connect"), uuid4().hex
    await stream.read()  # The welcome.

    async def exchange(kind, **fields):
        frame = session | {"number": 1, "run_id": run_id, kind: fields}
        await stream.write(steering_pb2.ConnectRequest(frames=[frame]))
        while True:
            for answer in (await stream.read()).frames:
                if answer.number:  # A push has none.
                    assert answer.HasField("reply"), answer
                    assert not answer.reply.skipped_ids
                    return [{"message_id": m.id, "attempt": m.attempt} for m in answer.messages]

    def timed(kind, **fields):
        return time(kind, exchange, kind, **fields)

    await timed("start", hold_id=uuid4().hex, capabilities={"steers": True})
    await call("Steer", session | {"payload": {"content": text[:STEER_LIMIT]}, "strict": True})
    await timed("release", messages=await timed("pull"))
    [steer] = await exchange("pull")
    await timed("ack", messages=[steer | {"index": 0}])
    await timed("reject", messages=[steer], reason="no")
    await timed("pause", reason="approve?")
    await timed("resume", hold_id=uuid4().hex)
    await timed("finish", outcome=session_pb2.RUN_OUTCOME_COMPLETED)
    stream.cancel()


async def through_cli(client, server, folder, time, text):
    chat, steer_text = client.session(uuid4().hex), text[:STEER_LIMIT]

    def run(name, command, *arguments, text=None):
        return time(name, run_command, server, command, chat.id, *arguments, text=text)

    async def send(*arguments, text):
        return json.loads(await run(*arguments, "--json", text=text))["message"]["id"]

    await run("ConfigureSession", "configure", "--pool", "none")
    first = await send("Enqueue", "enqueue", text=text)
    second = (await chat.enqueue(text)).message.id
    await run("Edit", "edit", first, text=text)
    await run("Append", "append", text=text)
    await run("Reorder", "reorder", second, first)
    await run("GetSession", "status")
    await run("GetMessage", "get", first)
    await run("ListMessages", "messages")
    await time("ListSessions", run_command, server, "sessions", "--limit", "100")
    await run("Merge", "merge", first)
    await run("Pause", "pause")
    await run("Resume", "resume")
    await run("SendNow", "send-now")
    await run("Cancel", "cancel", second)
    with await time("Watch", start_command, server, "watch", chat.id) as watcher:
        watcher.terminate()
    async with _run_that_rejects(chat):
        steer = await send("Steer", "steer", text=steer_text)
        await run("Demote", "demote", steer)
        await run("Promote", "promote", steer)
    await run("Retry", "retry", steer)
    async with _run_that_pauses(chat) as run_id:
        pass
    await run("ResumeRun", "approve", run_id, "--payload", '{"approved": true}')
    await run("StopRun", "stop")
    async with _run_that_pauses(chat):
        await run("Steer, as send", "send", text=steer_text)
    await run("Steer, as interrupt", "interrupt", text=steer_text)
    await run("ClaimParked", "claim-parked")
    await run("Clear", "clear")
    (file := folder / "attachment").write_text(text)
    # The CLI uploads only as part of a message.
    carrier = await send("UploadAttachment", "enqueue", "--attach", file, text=SMALL)
    await run("DownloadAttachment", "download", (await chat.get(carrier)).attachments[0].upload_id)
    await time("GetSettings", run_command, server, "settings")
    await time("UpdateSettings", run_command, server, "settings", "--merge")
    await time("UpdatePreferences", run_command, server, "preferences", "--during-run", "steer")
    await time("GetPreferences", run_command, server, "preferences")
    await run("DeleteSession", "delete", "--yes")
