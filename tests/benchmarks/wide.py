"""One call at a time through each interface, on small and large messages. In milliseconds."""

import statistics
from collections import defaultdict
from functools import partial
from time import perf_counter

import grpc
import httpx

from tests.benchmarks.callers import grpc_caller, http_caller
from tests.benchmarks.scenarios import (
    LARGE,
    SMALL,
    THREADS,
    awaited,
    from_threads,
    on_the_wire,
    through_cli,
    through_grpc,
    through_sdk,
)


class Stopwatch:
    def __init__(self):
        self.times = defaultdict(list)

    async def __call__(self, name, action, *arguments, **options):
        began = perf_counter()
        result = await awaited(action(*arguments, **options))
        self.times[name].append(perf_counter() - began)
        return result

    def medians(self):
        return {name: 1000 * statistics.median(each) for name, each in self.times.items()}


async def calls(rig):
    """The figures are named "interface|size|call"."""
    figures = {}
    with rig.server() as server, server.client() as blocking:
        async with (
            server.async_client() as client,
            grpc.aio.insecure_channel(server.address) as channel,
            httpx.AsyncClient() as http,
        ):
            interfaces = {
                "async SDK": (partial(through_sdk, client), 20),
                "sync SDK": (partial(through_sdk, blocking), 20),
                f"sync, {THREADS} threads at once": (partial(from_threads, blocking), 3),
                "gRPC": (partial(through_grpc, client, grpc_caller(channel, server)), 20),
                "HTTP": (partial(on_the_wire, client, http_caller(http, server)), 20),
                "CLI": (partial(through_cli, client, server, rig.folder), 1),
            }
            # One size is enough for a smoke run, most of which is the CLI's processes.
            sizes = {"small": SMALL, "large": LARGE} if rig.scale == 1 else {"large": LARGE}
            for interface, (scenario, repeats) in interfaces.items():
                for size, text in sizes.items():
                    time = Stopwatch()
                    for _ in range(max(round(repeats * rig.scale), 1)):
                        await scenario(time, text)
                    figures |= {
                        f"{interface}|{size}|{name}": ms for name, ms in time.medians().items()
                    }
    return figures
