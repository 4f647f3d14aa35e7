"""SteeringService."""

import asyncio
from collections.abc import AsyncIterator

from steerq.v1 import steering_pb2 as pb
from steerq_server.engine.runtimes import RuntimeStream
from steerq_server.rpc import packing
from steerq_server.rpc.servicer import Servicer, as_refusal
from steerq_server.rules import admission, runs, steering, stopping
from steerq_server.rules.callers import Principal
from steerq_server.rules.errors import invalid

_SEND_PATIENCE = 10.0


class SteeringServicer(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["SteeringService"]

    async def Steer(self, principal: Principal, request: pb.SteerRequest) -> pb.SteerResponse:
        return await self.mutate(steering.Steer(principal, request), pb.SteerResponse())

    async def BatchSteer(
        self, principal: Principal, request: pb.BatchSteerRequest
    ) -> pb.BatchSteerResponse:
        return await self.admit_all(
            steering.Steer, principal, request.requests, pb.BatchSteerResponse()
        )

    async def Send(
        self, principal: Principal, requests: AsyncIterator[pb.SendRequest]
    ) -> AsyncIterator[pb.SendResponse]:
        with self.transfer(principal, counted=False) as transfer:
            while request := await transfer.next(requests, _SEND_PATIENCE):
                yield await self._send(principal, request)

    async def _send(self, principal: Principal, request: pb.SendRequest) -> pb.SendResponse:
        response = pb.SendResponse()
        if request.HasField("steer"):
            response.steer.SetInParent()
            await self.admit_all(steering.Steer, principal, request.steer.requests, response.steer)
        elif request.HasField("enqueue"):
            response.enqueue.SetInParent()
            requests = request.enqueue.requests
            await self.admit_all(admission.Enqueue, principal, requests, response.enqueue)
        else:
            raise invalid("batch", "is missing, or is of a kind that this server does not know")
        return response

    async def StopRun(self, principal: Principal, request: pb.StopRunRequest) -> pb.StopRunResponse:
        return await self.mutate(stopping.StopRun(principal, request), pb.StopRunResponse())

    async def ResumeRun(
        self, principal: Principal, request: pb.ResumeRunRequest
    ) -> pb.ResumeRunResponse:
        return await self.mutate(runs.ResumeRun(principal, request), pb.ResumeRunResponse())

    async def ClaimParked(
        self, principal: Principal, request: pb.ClaimParkedRequest
    ) -> pb.ClaimParkedResponse:
        return await self.mutate(steering.ClaimParked(principal, request), pb.ClaimParkedResponse())

    async def Connect(
        self, principal: Principal, requests: AsyncIterator[pb.ConnectRequest]
    ) -> AsyncIterator[pb.ConnectResponse]:
        with self.engine.runtime_stream(principal) as stream:
            reader = asyncio.create_task(_read(requests, stream))
            try:
                while outgoing := await stream.outgoing():
                    for response in packing.in_parts(*outgoing, "frames"):
                        yield response
            finally:
                reader.cancel()


async def _read(requests: AsyncIterator[pb.ConnectRequest], stream: RuntimeStream) -> None:
    try:
        async for request in requests:
            await stream.receive(request.frames, request.ByteSize())
        stream.end_input()
    except Exception as error:
        stream.fail(as_refusal(error, "Connect"))
