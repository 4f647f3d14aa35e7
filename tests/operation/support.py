import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from steerq.v1 import queue_pb2, queue_pb2_grpc


def enqueue_once(channel, server, session_id, content="hello"):
    """A future for one call, which the SDK would have retried."""
    request = queue_pb2.EnqueueRequest(session_id=session_id, payload={"content": content})
    headers = [("authorization", f"Bearer {server.token}")]
    return queue_pb2_grpc.QueueServiceStub(channel).Enqueue.future(request, metadata=headers)


def reason(error):
    return dict(error.trailing_metadata())["steerq-reason"]


def wait_for_health(server, status):
    with grpc.insecure_channel(server.address) as channel:
        news = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(), timeout=30
        )
        next(each for each in news if each.status == each.ServingStatus.Value(status))
