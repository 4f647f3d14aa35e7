"""Ways to call a server without the SDK.

A caller takes an RPC's name and its requests as dicts. A watch is read until its first reply.
"""

import base64
import json
import os
import struct
import subprocess
import sys
from contextlib import aclosing

from google.protobuf.message_factory import GetMessageClass

from steerq.v1 import queue_pb2_grpc, settings_pb2_grpc, steering_pb2_grpc
from tests.service.queue.support import METHODS

_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2


def grpc_caller(channel, server):
    """For Send and Connect it gives the open stream."""
    stubs = (
        vars(queue_pb2_grpc.QueueServiceStub(channel))
        | vars(settings_pb2_grpc.SettingsServiceStub(channel))
        | vars(steering_pb2_grpc.SteeringServiceStub(channel))
    )
    headers = [("authorization", f"Bearer {server.token}")]

    async def call(name, *requests):
        method = METHODS[name]
        if method.client_streaming and method.server_streaming:
            return stubs[name](metadata=headers)
        sent = [GetMessageClass(method.input_type)(**each) for each in requests]
        replies = stubs[name](iter(sent) if method.client_streaming else sent[0], metadata=headers)
        if name == "Watch":
            first = await replies.read()
            replies.cancel()
            return first
        return [each async for each in replies][-1] if method.server_streaming else await replies

    return call


def http_caller(http, server):
    headers = {"authorization": f"Bearer {server.token}"}
    stream_headers = headers | {"content-type": "application/connect+json"}

    async def call(name, *requests):
        method = METHODS[name]
        url = f"{server.http_url}/{method.containing_service.full_name}/{name}"
        if not (method.client_streaming or method.server_streaming):
            response = await http.post(url, json=requests[0], headers=headers)
            return response.raise_for_status().json()
        body = b"".join(map(_enveloped, requests))
        async with (
            http.stream("POST", url, content=body, headers=stream_headers) as response,
            aclosing(_replies(response.raise_for_status())) as replies,
        ):
            return await anext(replies) if name == "Watch" else [r async for r in replies][-1]

    return call


def _enveloped(request):
    data = json.dumps(request, default=lambda chunk: base64.b64encode(chunk).decode()).encode()
    return _ENVELOPE.pack(0, len(data)) + data


async def _replies(response):
    unread = b""
    async for data in response.aiter_bytes():
        unread += data
        while len(unread) >= _ENVELOPE.size:
            flag, size = _ENVELOPE.unpack_from(unread)
            if len(unread) < (end := _ENVELOPE.size + size):
                break
            reply, unread = json.loads(unread[_ENVELOPE.size : end]), unread[end:]
            if flag == _END_OF_STREAM:
                assert "error" not in reply, reply
            else:
                yield reply


def _process(server, arguments):
    return {
        "args": [sys.executable, "-m", "steerq_server", *arguments],
        "env": os.environ | {"STEERQ_ADDRESS": server.address, "STEERQ_TOKEN": server.token},
        "text": True,
    }


def run_command(server, *arguments, text=None):
    return subprocess.check_output(**_process(server, arguments), input=text)


def start_command(server, *arguments):
    """Returns the process once it has printed a line."""
    process = subprocess.Popen(**_process(server, arguments), stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process
