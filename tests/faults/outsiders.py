"""Callers who have valid tokens and no right to a session, or to its run."""

import asyncio
from contextlib import suppress

import grpc

import steerq
from steerq.v1 import errors_pb2, frames_pb2, session_pb2, steering_pb2, steering_pb2_grpc
from tests.faults.history import Probe


async def intrude(history, clients, dice):
    await asyncio.sleep(dice.uniform(0.2, 2))
    stranger = dice.choice(clients["stranger"])
    await pry(history, "stranger", stranger.session(history.session), dice)
    await _probe(history, "stranger", "sessions", stranger.sessions())
    # The same id in another tenant is another session, even to an admin.
    foreign = dice.choice(clients["foreigner"]).session(history.session)
    await _probe(history, "foreigner", "status", _revision(foreign))
    await _probe(history, "foreigner", "messages", foreign.messages())
    await dice.choice(clients["impostor"]).meddle(history)


async def pry(history, who, session, dice):
    message_id = next((each.message.id for each in history.requests if each.message), "none")
    calls = {
        "status": lambda: _revision(session),
        "watch": lambda: _first_revision(session),
        "messages": session.messages,
        "get": lambda: session.get(message_id),
        "enqueue": lambda: session.enqueue("intrusion"),
        "steer": lambda: session.steer("intrusion"),
        "cancel": lambda: session.cancel(message_id),
        "stop": session.stop,
        "configure": lambda: session.configure(members=["*"]),
    }
    for operation in dice.sample(list(calls), 4):
        await _probe(history, who, operation, calls[operation]())


async def _probe(history, who, operation, call):
    try:
        result = "success" if await call else "nothing"
    except steerq.SteerqError as error:
        result = error.reason
    history.probes.append(Probe(who, operation, result))


async def _revision(session):
    return (await session.status()).revision


async def _first_revision(session):
    async with session.watch() as watch:
        return watch.status.revision


class Impostor:
    """A runtime with the workers' own token. The SDK would not send these frames."""

    def __init__(self, channel, token):
        self._stub = steering_pb2_grpc.SteeringServiceStub(channel)
        self._metadata = (("authorization", f"Bearer {token}"),)

    async def meddle(self, history):
        started = (each for each in reversed(history.events) if each.kind == "run_started")
        if not (event := next(started, None)):
            return
        turn = [{"message_id": each.id, "attempt": each.attempt} for each in event.messages]
        kinds = {
            "attach": {"hold_id": "not the holder's", "generation": 2**32},
            "pull": {},
            "ack": {"messages": turn},
            "reject": {"messages": turn},
            "finish": {"outcome": session_pb2.RUN_OUTCOME_COMPLETED},
        }
        frames = [
            frames_pb2.RuntimeFrame(
                number=number, session_id=history.session, run_id=event.run.id, **{kind: body}
            )
            for number, (kind, body) in enumerate(kinds.items(), 1)
        ]
        requests = iter([steering_pb2.ConnectRequest(frames=frames)])
        with suppress(grpc.RpcError):  # A fault took the answers.
            async for response in self._stub.Connect(requests, metadata=self._metadata, timeout=5):
                for frame in response.frames:
                    if frame.number:
                        kind = frames[frame.number - 1].WhichOneof("kind")
                        history.probes.append(Probe("impostor", kind, _result(frame)))


def _result(frame):
    if not frame.HasField("error"):
        return "success"
    return errors_pb2.ErrorReason.Name(frame.error.reason).removeprefix("ERROR_REASON_")
