"""The tables and the chart of docs/performance.md, from the trials' figures."""

import re
from typing import NamedTuple

from matplotlib import pyplot


class Comparison(NamedTuple):
    workload: str
    ours: str  # A trial, and after the colon one of its figures.
    peer: str
    theirs: str
    target: float | None = None

    @property
    def is_rate(self):
        return self.ours.endswith("rate")


COMPARISONS = [
    Comparison("Admit, folding off", "ours.admit:rate", "PgQueuer", "peers.pgqueuer_admit:rate", 2),
    Comparison(
        "Admit, folding on", "ours.admit_folding:rate", "PgQueuer", "peers.pgqueuer_admit:rate", 2
    ),
    Comparison(
        "Admit with metadata",
        "ours.admit_with_metadata:rate",
        "PgQueuer",
        "peers.pgqueuer_admit:rate",
    ),
    Comparison("Admit, folding off", "ours.admit:rate", "DBOS", "peers.dbos_admit:rate"),
    Comparison("Admit, folding off", "ours.admit:rate", "Redis", "peers.redis_admit:rate"),
    Comparison("Deliver", "ours.deliver:rate", "PgQueuer", "peers.pgqueuer_deliver:rate", 2),
    Comparison(
        "Deliver to waiting pulls",
        "ours.deliver_to_waiting_pulls:rate",
        "PgQueuer",
        "peers.pgqueuer_deliver:rate",
    ),
    Comparison("Deliver", "ours.deliver:rate", "DBOS", "peers.dbos_deliver:rate"),
    Comparison("Turns", "ours.turns:rate", "PgQueuer", "peers.pgqueuer_deliver:rate", 1),
    Comparison(
        "Turns from a backlog",
        "ours.turns_from_backlog:rate",
        "PgQueuer",
        "peers.pgqueuer_backlog:rate",
    ),
    Comparison("Batches of 100", "ours.batch:rate", "PgQueuer", "peers.pgqueuer_batch:rate"),
    Comparison(
        "Plain unary Enqueue",
        "ours.unary:rate",
        "a do-nothing server",
        "peers.do_nothing:rate",
        0.6,
    ),
    Comparison(
        "Admit, 1,000,000 retained",
        "scaling.retained:rate",
        "steerq, empty",
        "ours.admit:rate",
        0.8,
    ),
    Comparison("Wake, p50", "ours.wake:p50", "PgQueuer", "peers.pgqueuer_wake:p50", 0.8),
    Comparison("Wake, p99", "ours.wake:p99", "PgQueuer", "peers.pgqueuer_wake:p99"),
    Comparison("Wake, p50", "ours.wake:p50", "DBOS", "peers.dbos_wake:p50"),
    Comparison(
        "Empty boundary, p50", "ours.empty_boundary:p50", "DBOS", "peers.dbos_empty:p50", 0.25
    ),
    Comparison(
        "Empty boundary, p50",
        "ours.empty_boundary:p50",
        "a bare stream and `SELECT 1`",
        "peers.bare_boundary:p50",
    ),
    Comparison("Empty boundary, p50", "ours.empty_boundary:p50", "Redis", "peers.redis_empty:p50"),
]

# Each is a trial, what it measures, and how its figures read.
FINDINGS = [
    (
        "ours.wake",
        "Steer in hand, one replica",
        "p50 {in_hand_p50:.2f} ms, p99 {in_hand_p99:.2f} ms",
    ),
    ("ours.wake_across_replicas", "Wake across two replicas", "p50 {p50:.2f} ms, p99 {p99:.2f} ms"),
    (
        "ours.wake_across_replicas",
        "Steer in hand, across two replicas",
        "p50 {in_hand_p50:.2f} ms, p99 {in_hand_p99:.2f} ms",
    ),
    (
        "scaling.idle",
        "10,000 idle runs and 1,000 watchers (target: under 400 MB and 3% of a core)",
        "{megabytes:.0f} MB, {cpu:.1f}% of a core",
    ),
    (
        "scaling.idle",
        "Postgres meanwhile (target: no growth with the runs)",
        "{postgres:.2f}% of a core; {postgres_at_a_tenth:.2f}% with 1,000 runs",
    ),
    (
        "scaling.depth",
        "Admission at a depth of 1,000 (target: at most 2x)",
        "{cost:.2f}x the cost on empty queues",
    ),
    *(
        (
            f"scaling.replicas_on_{which}",
            f"Two replicas on {what} (target: under 5% aborted, neither starved)",
            "{rate:,.0f}/s, {aborted:.1f}% aborted, the slower serving {lesser_share:.0f}%",
        )
        for which, what in [("many", "the same 1,000 sessions"), ("one", "one session")]
    ),
    (
        "bulk.threads",
        "Enqueue on the sync SDK",
        "{one:,.0f}/s from one thread, {many:,.0f}/s from 64",
    ),
    (
        "bulk.threads_deliver",
        "Deliver on the sync SDK",
        "{one:,.0f}/s to one run, {many:,.0f}/s to 64 on threads",
    ),
    (
        "bulk.threads_turns",
        "Turns on the sync SDK",
        "{one:,.0f}/s in one session, {many:,.0f}/s in 64 on threads",
    ),
    ("bulk.large_messages", "Admit, 100 KiB messages", "{rate:,.0f}/s"),
    ("bulk.attachment", "A 100 MiB attachment", "{up:.0f} MiB/s up, {down:.0f} MiB/s down"),
    ("bulk.watching", "1,000 watchers of one session", "{fan_out:,.0f} events/s in all"),
    ("bulk.watching", "A watcher catching up", "{catch_up:,.0f} events/s"),
    (
        "bulk.retention",
        "Admission while retention has a backlog",
        "{share:.0f}% of its rate, with {erased:,.0f} messages/s erased",
    ),
    (
        "bulk.crowded",
        "A queue of 1,000 on the SDK",
        (
            "status {status:.0f} ms, list {messages:.0f} ms, "
            "reorder {reorder:.0f} ms, clear {clear:.0f} ms"
        ),
    ),
    (
        "bulk.crowded",
        "A queue of 1,000 elsewhere",
        (
            "HTTP {http_status:.0f} ms, CLI {cli_status:.0f} ms, "
            "console from a cold page {console_queue:.0f} ms"
        ),
    ),
    (
        "bulk.crowded",
        "Listing all of 10,000 sessions",
        "SDK {sessions:.0f} ms, CLI {cli_sessions:.0f} ms",
    ),
    (
        "bulk.crowded",
        "The first page of 10,000 sessions",
        "HTTP {http_sessions:.0f} ms, console from a cold page {console_sessions:.0f} ms",
    ),
    (
        "bulk.start_up",
        "`serve` on its embedded database (target: 2 s warm)",
        "{warm:.1f} s warm, {first:.1f} s the first time",
    ),
]

# In this order, steerq and its peers take turns.
COMPARED = list(
    dict.fromkeys(
        side.partition(":")[0] for each in COMPARISONS for side in (each.ours, each.theirs)
    )
)
ALONE = [
    each
    for each in dict.fromkeys([trial for trial, _, _ in FINDINGS] + ["wide.calls"])
    if each not in COMPARED
]


def _figure(results, name):
    trial, _, figure = name.partition(":")
    return results.get(trial, {}).get(figure)


def _measured(results):
    for each in COMPARISONS:
        ours, theirs = _figure(results, each.ours), _figure(results, each.theirs)
        if ours and theirs:
            yield each, ours, theirs


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _comparisons(results):
    rows = []
    for each, ours, theirs in _measured(results):
        show, ratio, verdict = (
            ("{:,.0f}/s" if each.is_rate else "{:.2f} ms").format,
            ours / theirs,
            "",
        )
        if each.target:
            met = ratio >= each.target if each.is_rate else ratio <= each.target
            bound = "least" if each.is_rate else "most"
            verdict = f"at {bound} {each.target}x: {'met' if met else '**missed**'}"
        rows.append(
            [each.workload, show(ours), f"{each.peer} {show(theirs)}", f"{ratio:.2f}x", verdict]
        )
    return _table(["Workload", "steerq", "Beside", "Ratio", "Target"], rows)


def _findings(results):
    rows = [
        [what, form.format(**results[trial])] for trial, what, form in FINDINGS if trial in results
    ]
    return _table(["What", "Measured"], rows)


def _calls(results):
    figures = results.get("wide.calls", {})
    interfaces, _, calls = (
        dict.fromkeys(name.split("|")[part] for name in figures) for part in range(3)
    )

    def cell(interface, call):
        both = [figures.get(f"{interface}|{size}|{call}") for size in ("small", "large")]
        return " / ".join(f"{ms:.1f}" if ms < 100 else f"{ms:.0f}" for ms in both if ms)

    return _table(
        ["Call", *interfaces],
        [[call, *(cell(each, call) for each in interfaces)] for call in calls],
    )


def tables(results):
    return {
        "comparisons": _comparisons(results),
        "findings": _findings(results),
        "calls": _calls(results),
    }


def write_page(results, page):
    """Replaces each table between its markers, and draws the chart."""
    text = page.read_text()
    for name, table in tables(results).items():
        text = re.sub(f"(?s)(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n{table}\n\2", text)
    page.write_text(text)

    bars = [each for each in _measured(results) if each[0].peer == "PgQueuer" and each[0].is_rate]
    figure, axes = pyplot.subplots(figsize=(8, 4.4), layout="constrained")
    for offset, side, label, color in [
        (-0.2, 1, "steerq", "#4f46e5"),
        (0.2, 2, "PgQueuer", "#a1a1aa"),
    ]:
        places = [place + offset for place in range(len(bars))]
        relative = [each[side] / each[2] for each in bars]
        drawn = axes.barh(places, relative, 0.38, label=label, color=color)
        axes.bar_label(drawn, [f"{each[side]:,.0f}/s" for each in bars], padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), [each[0].workload for each in bars])
    axes.set_xlabel("Throughput, as a multiple of PgQueuer's")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(page.parent / "images" / "performance.png", dpi=110)
