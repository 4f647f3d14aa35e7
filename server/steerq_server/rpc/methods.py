"""Every RPC of the API with the code that serves it, for a transport to expose."""

from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf.message import Message as Proto
from google.protobuf.message_factory import GetMessageClass

from steerq_server.engine.engine import Engine
from steerq_server.rpc.queue import QueueServicer
from steerq_server.rpc.settings import SettingsServicer
from steerq_server.rpc.steering import SteeringServicer


class Method(NamedTuple):
    service: str  # Its full name.
    name: str
    request_type: type[Proto]
    response_type: type[Proto]
    client_streams: bool
    server_streams: bool
    serve: Callable[..., Any]  # Takes the principal, and the request or an iterator of them.


def all_methods(engine: Engine) -> list[Method]:
    servicers = QueueServicer(engine), SteeringServicer(engine), SettingsServicer(engine)
    return [
        Method(
            servicer.descriptor.full_name,
            method.name,
            GetMessageClass(method.input_type),
            GetMessageClass(method.output_type),
            method.client_streaming,
            method.server_streaming,
            getattr(servicer, method.name),
        )
        for servicer in servicers
        for method in servicer.descriptor.methods
    ]
