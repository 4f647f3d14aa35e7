"""Which command each kind of frame about a run is."""

from steerq.v1.frames_pb2 import RuntimeFrame
from steerq_server.rules import delivery, runs
from steerq_server.rules.callers import Principal
from steerq_server.rules.errors import invalid
from steerq_server.rules.frames import Frame

_COMMANDS: dict[str | None, type[Frame]] = {
    "start": runs.Start,
    "pull": delivery.Pull,
    "ack": delivery.Ack,
    "release": delivery.Release,
    "reject": delivery.Reject,
    "pause": runs.PauseRun,
    "resume": runs.ResumeHere,
    "attach": runs.Attach,
    "finish": runs.Finish,
}


def command_for(principal: Principal, stream: str, frame: RuntimeFrame) -> Frame:
    if command_type := _COMMANDS.get(frame.WhichOneof("kind")):
        return command_type(principal, stream, frame)
    raise invalid("kind", "is missing, or is one that this server does not know")
