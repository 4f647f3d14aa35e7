"""Checks the nine promises under faults. Exits with 1 if one is broken or a goal is missed."""

import argparse
import asyncio
import gc
import shutil
import sys
import tempfile
from pathlib import Path

from tests.faults.checkers import CHECKERS
from tests.faults.harness import Harness
from tests.faults.nemesis import KINDS, SPARED

_MEMORY_ROWS = 12
_EXAMPLES = 5


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=...", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to inflict faults (60)")
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults and the work (1)")
    parser.add_argument("--messages", type=int, default=0, help="end early with this many accepted")
    parser.add_argument("--faults", type=int, default=0, help="and with this many inflicted")
    options = parser.parse_args()

    gc.set_threshold(100_000, 20, 100)  # Histories are many small tuples, with no cycles.
    folder = Path(tempfile.mkdtemp(prefix="steerq-soak-"))
    print(f"Seed {options.seed}. After a failure, logs and histories stay in {folder}", flush=True)
    has_goal = options.messages or options.faults

    def reached(report):
        return report.accepted >= options.messages and report.faults.total() >= options.faults

    harness = Harness(
        folder,
        seed=options.seed,
        seconds=options.seconds,
        enough=lambda report: has_goal and reached(report),
    )
    report = asyncio.run(harness.run())
    show(report)
    if report.broken or report.complaints:
        return 1
    shutil.rmtree(folder)
    if not reached(report):
        print("\nThe time ran out before the goal was reached.")
        return 1
    return 0


def show(report):
    print(f"\n{report.accepted:,} messages accepted in {report.sessions:,} sessions")
    print(f"{report.seconds:.0f} s, start-up and checking included")
    print(f"\n{report.faults.total()} faults")
    for kind in KINDS:
        print(f"  {kind:<20}{report.faults[kind]:>6}")
    print("\nWhat happened")
    for kind, count in sorted(report.work.items()):
        print(f"  {kind:<34}{count:>10,}")

    print(f"\nResident MiB of each replica; replica {SPARED} is never killed")
    print(f"  {'seconds':>8}{'messages':>12}")
    rows = report.memory[:-1][:: len(report.memory) // _MEMORY_ROWS + 1] + report.memory[-1:]
    for seconds, accepted, resident in rows:
        columns = "".join(f"{each:8.1f}" if each else f"{'down':>8}" for each in resident)
        print(f"  {seconds:8.0f}{accepted:12,}{columns}")

    print("\nPromises")
    for checker in CHECKERS:
        breaches = report.broken.get(checker.__name__, [])
        print(f"  {checker.__name__:<12}{f'BROKEN {len(breaches)} times' if breaches else 'kept'}")
        for why in breaches[:_EXAMPLES]:
            print(f"    {why[:600]}")
    for complaint in report.complaints[:_EXAMPLES]:
        print(f"\nUnexpected: {complaint}")


sys.exit(main())
