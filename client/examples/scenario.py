"""What the three frameworks' examples share: two tools, and a user who steers and approves."""

import asyncio
from collections.abc import Awaitable, Callable
from uuid import uuid4

import steerq

testing, tested = asyncio.Event(), asyncio.Event()


async def run_tests() -> str:
    """Runs the tests, which take long enough for the user to say more."""
    testing.set()
    await tested.wait()
    return "passed"


async def deploy(to: str) -> str:
    """Deploys the fix."""
    return f"Deployed to {to}"


async def play(handle: Callable[[steerq.AsyncRun], Awaitable[None]]) -> None:
    async with steerq.AsyncClient(fail_fast=True) as sq:
        chat = sq.session(f"example-{uuid4().hex[:8]}")
        await chat.configure(pool=chat.id)  # A pool of its own, apart from any other workers.
        done = asyncio.Event()
        worker = asyncio.create_task(sq.serve(handle, pool=chat.id, until=done))

        # The rest could be in any other process.
        async with chat.watch() as events:
            await chat.enqueue("Ship the fix")
            await testing.wait()
            await chat.steer("Staging only")
            tested.set()
            async for event in events:
                if event.kind == "run_paused" and event.run:
                    print("Approving", event.run.pause_metadata["calls"][0]["name"])
                    await chat.approve(event.run.id, {"approved": True})
                elif event.kind == "run_ended":
                    break
        done.set()
        await worker
