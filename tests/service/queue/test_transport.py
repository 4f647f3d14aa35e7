import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_status import rpc_status

from steerq.v1.errors_pb2 import ERROR_REASON_QUEUE_FULL
from tests.service.queue.support import METHODS, Wire, refused

SERVICES = {method.containing_service.full_name for method in METHODS.values()}


def test_health_needs_no_token(wire):
    health = HealthStub(wire.channel)
    for service in ("", *SERVICES):
        request = HealthCheckRequest(service=service)
        assert health.Check(request).status == HealthCheckResponse.SERVING
        assert next(health.Watch(request)).status == HealthCheckResponse.SERVING
    with refused("NOT_FOUND"):
        health.Check(HealthCheckRequest(service="unknown"))


def test_reflection_describes_every_rpc(wire):
    reflected = ProtoReflectionDescriptorDatabase(wire.channel)
    assert set(reflected.get_services()) > SERVICES
    pool = DescriptorPool(reflected)
    methods = {method.name for each in SERVICES for method in pool.FindServiceByName(each).methods}
    assert methods == set(METHODS)


def test_a_reason_travels_as_error_info_as_a_trailer_and_in_a_batch(wire, settings, session_id):
    settings(max_per_session=1)
    request = {"session_id": session_id, "payload": {"content": "Hello"}}
    wire.Enqueue(**request)
    with pytest.raises(grpc.RpcError) as caught:
        wire.Enqueue(**request)
    call, figures = caught.value, {"limit": "1", "actual": "1"}
    assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert dict(call.trailing_metadata())["steerq-reason"] == "QUEUE_FULL"
    info = ErrorInfo()
    assert rpc_status.from_call(call).details[0].Unpack(info)
    assert info == ErrorInfo(reason="QUEUE_FULL", domain="steerq", metadata=figures)
    error = wire.BatchEnqueue(requests=[request]).results[0].error
    assert (error.reason, error.code) == (ERROR_REASON_QUEUE_FULL, call.code().value[0])
    assert (error.message, error.metadata) == (call.details(), figures)


def test_no_token_or_content_is_logged_even_when_the_database_refuses_a_row(start_server):
    server, secret = start_server(log_level="debug"), "the-launch-code"
    payload = {"content": secret, "metadata": {secret: secret}}
    with Wire(server) as wire, Wire(server, f"sq_{secret}") as stranger:
        wire.Enqueue(session_id="chat", payload=payload)
        with refused("UNAUTHENTICATED"):
            stranger.Enqueue(session_id="chat", payload=payload)
        with refused("INVALID_ARGUMENT"):
            wire.call("Enqueue", secret.encode())
        # Postgres quotes the failing row in its error.
        for table in ("pieces", "chunks"):
            server.database.sql(f"ALTER TABLE steerq.{table} ADD CHECK (false) NOT VALID")
        with refused("INTERNAL"):
            wire.Enqueue(session_id="chat", payload=payload)
        with refused("INTERNAL"):
            wire.upload([secret.encode()], session_id="chat", size_bytes=len(secret))
    server.stop()
    assert server.log.count("violates check constraint") >= 2
    for private in (secret, secret.encode().hex(), server.token.split("_", 2)[2]):
        assert private not in server.log
