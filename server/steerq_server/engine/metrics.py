"""What Prometheus is told. No label ever names a session, a user or a tenant."""

from collections.abc import Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from steerq.v1 import session_pb2
from steerq.v1.errors_pb2 import ErrorReason
from steerq_server.rules.clock import microseconds
from steerq_server.rules.context import Outcome
from steerq_server.rules.frames import outcome_name
from steerq_server.rules.session import Change

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"steerq_{name}", meaning, labels, registry=REGISTRY)


def _gauge(name: str, meaning: str) -> Gauge:
    return Gauge(f"steerq_{name}", meaning, registry=REGISTRY)


ADMISSIONS = _counter("admissions", "Messages accepted, folded ones included.")
FOLDS = _counter("folds", "Messages that joined an earlier entry on admission.")
DEGRADES = _counter("degrades", "Steers that were enqueued instead.", "reason")
RUNS = _counter("runs", "Runs that ended.", "outcome")
TRANSACTIONS = _counter("transactions", "Write transactions that were sent.")
RETRIES = _counter(
    "retries",
    "Work done again: sessions redecided, transactions aborted, commits left unsettled by a "
    "broken connection, and batches repeated.",
    "cause",
)
BACKLOG = _gauge("backlog", "Commands that wait for a batch.")
STREAMS = _gauge("streams", "Open runtime streams, watches and transfers.")
OLDEST_WAITING = _gauge(
    "oldest_waiting_message_seconds", "The age of the oldest waiting message that is not held."
)
BATCH_SIZE = Histogram(
    "steerq_batch_size",
    "Commands in one batch.",
    buckets=(1, 2, 4, 8, 16, 32, 64, 128, 256, 500),
    registry=REGISTRY,
)
STEER_TO_ACK = Histogram(
    "steerq_steer_to_ack_seconds",
    "From a steer's admission until the runtime acknowledged it.",
    buckets=(0.005, 0.025, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
    registry=REGISTRY,
)


def count_admissions(results: Sequence[object]) -> None:
    admissions = folds = 0
    for each in results:
        if isinstance(each, Outcome) and not each.replayed:
            admissions += 1
            folds += each.folded
            if each.degraded:
                DEGRADES.labels(ErrorReason.Name(each.degraded).removeprefix("ERROR_REASON_")).inc()
    ADMISSIONS.inc(admissions)
    if folds:
        FOLDS.inc(folds)


@cache
def _runs_ended(outcome: session_pb2.RunOutcome.ValueType) -> Counter:
    return RUNS.labels(outcome_name(outcome))


def count_changes(changes: Sequence[Change]) -> None:
    for change in changes:
        kind = change.event.kind
        if kind == session_pb2.EVENT_KIND_RUN_ENDED:
            _runs_ended(change.event.run.outcome).inc()
        elif kind == session_pb2.EVENT_KIND_STEER_APPLIED:
            now = microseconds(change.event.time)
            for entry in change.entries:
                if entry.head.boundary:
                    STEER_TO_ACK.observe((now - microseconds(entry.head.queued_at)) / 1e6)
