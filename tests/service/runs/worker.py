"""A worker in a process of its own: `python worker.py BEHAVIOUR POOL`. It reports in JSON lines."""

import json
import sys
import threading

import steerq


def report(value):
    print(json.dumps(value), flush=True)


def stall(run):
    """Pulls two steers, and acknowledges them only when it is given a line."""
    report("started")
    steers = []
    while len(steers) < 2:
        steers += run.pull(wait=30)
    report([[each.id, each.attempt] for each in [*run.messages, *steers]])
    sys.stdin.readline()
    try:
        run.ack(steers, saved=True)
        run.wait_for_steer(30)
    except steerq.RunStopped:
        report("stopped")
        raise


def ask(run):
    run.saved()
    run.pause("Deploy?", metadata={"tool": "deploy"})
    report(run.id)


def main(behaviour, pool):
    done = threading.Event()

    def handle(run):
        done.set()
        {"stall": stall, "ask": ask}[behaviour](run)

    with steerq.Client() as client:
        client.serve(handle, pool=pool, concurrency=1, until=done, grace=60)


if __name__ == "__main__":
    main(*sys.argv[1:])
