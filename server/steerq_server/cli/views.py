"""Messages, sessions and events as lines for a person."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice

from rich.filesize import decimal
from rich.text import Text

import steerq
from steerq_server.cli.terminal import Part, line, lines_of, table

_PREVIEW_LENGTH = 100
STYLES = {
    "queued": "cyan",
    "steering": "magenta",
    "claimed": "magenta",
    "injected": "green",
    "delivered": "green",
    "running": "green",
    "parked": "yellow",
    "paused": "yellow",
    "stopping": "yellow",
    "failed": "red",
}
_DEGRADED = {
    "NO_ACTIVE_RUN": "no run is live",
    "RUN_REPLACED": "another run is live",
    "RUN_PAUSED": "the run is paused",
    "STEER_UNSUPPORTED": "the run cannot take it",
    "STEER_QUEUE_FULL": "the run has too many steers waiting",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def age(since: datetime) -> str:
    seconds = max(int((datetime.now(UTC) - since).total_seconds()), 0)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


def preview(content: str) -> str:
    text = " / ".join(filter(None, map(str.strip, lines_of(content.lstrip()[:1000]))))
    return text if len(text) <= _PREVIEW_LENGTH else f"{text[:_PREVIEW_LENGTH]}..."


def styled(state: str, width: int = 0) -> Part:
    return (state.ljust(width), STYLES.get(state, "dim"))


def outcome(sent: steerq.Sent) -> str:
    """What became of a message, in a few words."""
    if sent.stopped_run_id:
        return "Stopped the run; this is the next turn"
    if sent.message.interrupt:
        return "Queued as the next turn"
    if sent.message.state == "steering":
        return "Steering; the agent gets it at its next boundary"
    what = "Queued"
    if sent.folded:
        what = "Folded into the last queued entry"
    elif sent.coalesced:
        what = "Replaced the queued entry with that key"
    return f"{what}, since {_DEGRADED.get(sent.degraded, sent.degraded)}" if sent.degraded else what


def brief(message: steerq.Message) -> Iterator[Text]:
    marks = {
        f"version {message.version}": message.version > 1,
        "held": message.held,
        "send-now": message.send_now,
        "preempt": message.preempt,
        f"attempt {message.attempt}": message.attempt > 1,
        count(len(message.attachments), "attachment"): message.attachments,
        f"reason: {message.failure_reason}": message.failure_reason,
    }
    facts = [message.queued_by, f"{age(message.queued_at)} ago", *filter(marks.get, marks)]
    yield line(styled(message.state, 11), preview(message.content) or ("(no text)", "dim"))
    yield line(" " * 11, (f"{message.id}  {', '.join(facts)}", "dim"))


def listing(messages: Sequence[steerq.Message], none: str) -> Iterator[Text]:
    if not messages:
        yield line(none)
    for message in messages:
        yield from brief(message)


def whole(message: steerq.Message) -> Iterator[Text]:
    """Every field that is set, and then all of the text."""
    shown = message.to_dict()
    for apart in ("content", "attachments", "position", "max_attempts"):
        del shown[apart]
    yield from fields((name, value) for name, value in shown.items() if _is_set(name, value))
    for each in message.attachments:
        where = each.uri or f"{decimal(each.size_bytes)}, {each.upload_id}"
        yield from fields([("attachment", f"{each.name} ({each.mime_type}, {where})")])
    yield line()
    yield from map(line, lines_of(message.content))


def _is_set(name: str, value: object) -> bool:
    return value is not None if name == "index" else bool(value)


def fields(pairs: Iterable[tuple[str, object]]) -> Iterator[Text]:
    for name, value in pairs:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield line((name.ljust(20), "dim"), text)


def status(session: steerq.Status, limit: int | None = None) -> Iterator[Text]:
    config, run = session.config, session.run
    facts = [f"revision {session.revision}", f"pool {config.pool}" if config.pool else "no pool"]
    if config.owner:
        facts.append(f"owner {config.owner}")
    if not session.revision:
        facts = ["nothing has been sent to it"]
    yield line(("Session    ", "bold"), session.id, (f"  {', '.join(facts)}", "dim"))
    if run:
        reason = f": {preview(run.pause_reason)}" if run.pause_reason else ""
        since = f" for {age(run.state_since or run.started_at)}{reason}"
        yield line(("Run        ", "bold"), styled(run.state), since, (f"  {run.id}", "dim"))
    else:
        yield line(("Run        ", "bold"), "none")
    held = sum(message.held for message in session.queue)
    yield line(
        ("Queue      ", "bold"),
        f"{len(session.queue) - held:,}",
        f" of {session.capacity:,}" if session.capacity else "",
        (f", and {held:,} held" if held else "", "yellow"),
        (", paused" if session.paused else "", "yellow"),
    )
    # In the order in which the agent gets them.
    messages = session.injected + session.claimed + session.steers + session.queue + session.parked
    if messages:
        yield line()
    for message in islice(messages, limit):
        yield from brief(message)
    if limit is not None and len(messages) > limit:
        yield line((f"and {len(messages) - limit:,} more", "dim"))


def event(happened: steerq.Event) -> Text:
    details = []
    if (run := happened.run) and happened.kind.startswith(("run_", "stop_")):
        details.append(" ".join(filter(None, [run.id, run.outcome, run.failure_reason])))
    messages = happened.messages
    details += [f"{each.id} {each.state}: {preview(each.content)}" for each in messages[:3]]
    if len(messages) > 3:
        details.append(f"and {len(messages) - 3:,} more")
    time = (happened.time or datetime.now(UTC)).astimezone()
    text = line(
        (f"{time:%H:%M:%S} {happened.revision:>4}  ", "dim"),
        (f"{'reset' if happened.reset else happened.kind:<19}", "bold"),
        "; ".join(details),
    )
    text.rstrip()
    return text


def sessions(summaries: Sequence[steerq.SessionSummary]) -> Iterator[Text]:
    if not summaries:
        yield line("No sessions.")
        return
    yield from table(
        ["SESSION", "STATE", "QUEUED", "HELD", "STEERS", "PARKED", "WAITING", "OWNER", "POOL"],
        (
            [
                each.id,
                styled(_activity(each)),
                *map(str, (each.queued, each.held, each.steering, each.parked)),
                age(each.waiting_since) if each.waiting_since else "-",
                each.config.owner or "-",
                each.config.pool or "-",
            ]
            for each in summaries
        ),
    )


def _activity(session: steerq.SessionSummary) -> str:
    if session.run:
        return "approval" if session.run.state == "paused" else session.run.state
    if session.ready_since:
        return "ready"
    if session.paused:
        return "paused"
    return "held" if session.held else "idle"
