"""The least that a grpc.aio server can do. Its stream asks the given Postgres for each reply."""

import sys

import asyncpg
import grpc
import uvloop

from steerq.v1 import queue_pb2, queue_pb2_grpc, steering_pb2, steering_pb2_grpc


class Queue(queue_pb2_grpc.QueueServiceServicer):
    async def Enqueue(self, request, context):
        return queue_pb2.EnqueueResponse()


class Steering(steering_pb2_grpc.SteeringServiceServicer):
    async def Connect(self, requests, context):
        query = await (await asyncpg.connect(sys.argv[1])).prepare("SELECT 1")
        while await context.read() is not grpc.aio.EOF:
            await query.fetch()
            await context.write(steering_pb2.ConnectResponse())


async def main():
    server = grpc.aio.server()
    queue_pb2_grpc.add_QueueServiceServicer_to_server(Queue(), server)
    steering_pb2_grpc.add_SteeringServiceServicer_to_server(Steering(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main())
