"""A worker process. It prints each step before it takes the next, so a kill loses no record."""

import asyncio
import json
import logging
import random
import sys
from time import time

import uvloop

import steerq
from tests.faults.history import Seen, Step

SLOTS = 200  # More than there are sessions, so one worker alone always has room.


class OutOfReach(logging.Handler):
    """Notes the runs whose pull the SDK gave up on, which it reports only in its log."""

    def __init__(self):
        super().__init__()
        self.runs = set()

    def emit(self, record):
        if "goes on without new steers" in record.msg:
            self.runs.add(record.args[0])
        elif record.levelno >= logging.ERROR and not _is_scripted(record):
            print(self.format(record), file=sys.stderr, flush=True)


def _is_scripted(record):
    return record.exc_info and isinstance(record.exc_info[1], steerq.RunFailed)


class Agent:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._out_of_reach = OutOfReach()
        logging.getLogger("steerq").addHandler(self._out_of_reach)

    async def __call__(self, run):
        _record(run, "resumed" if run.resumed else "turn", time(), run.messages)
        asyncio.current_task().add_done_callback(lambda _: _record_ending(run))
        if run.session_id.startswith("flood"):
            return
        chance = self._random.random
        for _ in range(self._random.randrange(5)):
            wait = chance() / 5 if chance() < 0.3 else None
            if not wait:
                await run.wait_for_preempt(chance() / 5)
            limit = self._random.choice((None, None, None, 1, 2))
            await self._take_steers(run, limit=limit, include_queued=chance() < 0.2, wait=wait)
            if chance() < 0.02:
                raise steerq.RunFailed("The script says so.")
            if chance() < 0.04:
                await run.pause("May I?")
                if chance() < 0.5:
                    return
                await run.resume()
        while await self._take_steers(run, final=True):
            pass

    async def _take_steers(self, run, limit=None, **options):
        began = time()
        steers = await run.pull(limit=limit, **options)
        cut_short = run.stopped or len(steers) == limit or run.id in self._out_of_reach.runs
        self._out_of_reach.runs.discard(run.id)
        _record(run, "pull", began, steers, exhaustive=not cut_short)
        if steers:
            match self._random.choices(("ack", "save", "release", "reject"), (10, 6, 2, 1))[0]:
                case "ack":
                    await run.ack(steers, index=0)
                case "save":
                    await run.ack(steers, index=0, saved=True)
                    _record(run, "saved", began, steers)
                case "release":
                    await run.release(steers)
                case "reject":
                    await run.reject(steers, "The script says so.")
        return steers


def _record(run, kind, began, messages=(), **fields):
    step = Step(run.id, kind, began, time(), tuple(map(Seen.of, messages)), **fields)
    sys.stdout.write(json.dumps((run.session_id, step)) + "\n")
    sys.stdout.flush()


def _record_ending(run):
    if ending := run.ending:
        came_back = (*ending.sent_back_ids, *ending.left_over_ids, *ending.parked_ids)
        _record(run, "finished", time(), outcome=run.outcome, came_back=came_back)


def parse(line):
    """A line of a worker's output, as a session's id and a step."""
    session, fields = json.loads(line)
    step = Step(*fields)
    return session, step._replace(messages=tuple(Seen(*each) for each in step.messages))


async def main(seed):
    """Serves until stdin closes. The address and the token come from the environment."""
    until = asyncio.Event()
    parent_gone = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    parent_gone.add_done_callback(lambda _: until.set())
    async with steerq.AsyncClient() as client:
        await client.whoami()
        print("ready", flush=True)
        await client.serve(
            Agent(seed), concurrency=SLOTS, grace=0, until=until, preemption=True, on_stop="signal"
        )


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
