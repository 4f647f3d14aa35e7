import pytest

from steerq.v1 import queue_pb2, steering_pb2
from steerq_server.rules.admission import Append, Enqueue
from steerq_server.rules.callers import Principal, Role
from steerq_server.rules.editing import Edit
from steerq_server.rules.steering import Steer

TEXT = "b\0ad"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (Enqueue, queue_pb2.EnqueueRequest(payload={"content": TEXT})),
        (Append, queue_pb2.AppendRequest(content=TEXT)),
        (Edit, queue_pb2.EditRequest(message_id="a", version=1, payload={"content": TEXT})),
        (Steer, steering_pb2.SteerRequest(payload={"content": TEXT})),
    ],
)
def test_the_moderator_sees_the_text_as_it_will_be_stored(command, message):
    message.session_id = "chat"
    assert (
        command(Principal("token", "default", "alice", Role.USER), message).moderated_text == "bad"
    )
