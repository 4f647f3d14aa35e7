import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from tests.benchmarks import report
from tests.benchmarks.runner import trial_runner


def main():
    parser = argparse.ArgumentParser(
        "make bench ARGS=", description="Needs redis-server and chromium."
    )
    parser.add_argument("only", nargs="*", help="run the trials with any of these in their names")
    parser.add_argument("--rounds", type=int, default=9, help="of each comparison (default 9)")
    parser.add_argument("--seconds", type=float, default=3, help="for each trial (default 3)")
    parser.add_argument("--smoke", action="store_true", help="only check that the trials run")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if options.write and (options.only or options.smoke):
        parser.error("--write needs a whole run")

    rounds, seconds, scale = (
        (1, 0.1, 0.01) if options.smoke else (options.rounds, options.seconds, 1)
    )
    samples = defaultdict(lambda: defaultdict(list))
    with trial_runner(seconds, scale) as run:
        for trial in report.COMPARED * rounds + report.ALONE:
            if not options.only or any(each in trial for each in options.only):
                figures = run(trial)
                shown = ", ".join(
                    f"{name} {value:,.2f}" for name, value in list(figures.items())[:4]
                )
                print(f"{trial}: {shown}", file=sys.stderr)
                for name, value in figures.items():
                    samples[trial][name].append(value)

    results = {
        trial: {name: statistics.median(values) for name, values in figures.items()}
        for trial, figures in samples.items()
    }
    if options.smoke:
        print(f"All {len(results)} trials ran, and made {len(report.tables(results))} tables.")
    else:
        print(*filter(None, report.tables(results).values()), sep="\n\n")
    if options.write:
        report.write_page(results, Path(__file__).parents[2] / "docs" / "performance.md")


if __name__ == "__main__":
    main()
