"""Assembles the context in which a batch of commands is decided."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import lru_cache
from time import monotonic_ns

import structlog

from steerq_server.engine.backlog import Batch
from steerq_server.engine.cache import CachedSession
from steerq_server.rules.context import Context, Key
from steerq_server.rules.expiry import is_due
from steerq_server.rules.settings import Settings, in_force, parse_settings
from steerq_server.store import history, reading, uploads
from steerq_server.store.database import Link, Source
from steerq_server.store.settings import who_prefers_queue
from steerq_server.store.writing import CLOCK_TOLERANCE, Assumed

log = structlog.get_logger()

GoneStreams = Callable[[Source, Collection[str]], Awaitable[set[str]]]


@lru_cache(maxsize=1)  # Also keeps an invalid record to one warning.
def stored_settings(record: str | None) -> Settings | None:
    settings = parse_settings(record) if record is not None else None
    if record is not None and not settings:
        log.warning("the stored settings are invalid, so the defaults apply", key="message_queue")
    return settings


class Facts:
    def __init__(self, locked_capacity: int | None, gone_streams: GoneStreams) -> None:
        self._locked_capacity = locked_capacity
        self._gone_streams = gone_streams
        self._settings_record: str | None = None
        self._settings = in_force(None, locked_capacity)
        self._clock_offset = 0  # The database's time, less this machine's monotonic time.

    def assume(
        self, batch: Batch, sessions: Sequence[CachedSession]
    ) -> tuple[Context, Assumed] | None:
        """A context from memory, if these commands need nothing that the write cannot check."""
        now = _monotonic() + self._clock_offset
        will_write = False
        for session in sessions:
            if not session.is_ours or is_due(session, now + CLOCK_TOLERANCE):
                return None
            for job in batch[session.key]:
                command = job.command
                if command.only_reads or command.upload_ids or command.preference_of:
                    return None
                if command.needs_holder or job.losses or job.failures:
                    return None
                if command.message_ids and not session.entries.keys() >= set(command.message_ids):
                    return None
                will_write = will_write or command.seems_to_change(session)
        if not will_write:
            return None
        return Context(now, self._settings), Assumed(self._settings_record)

    async def read(
        self, link: Link, batch: Batch, sessions: Sequence[CachedSession]
    ) -> tuple[Context, set[Key]]:
        """Updates the sessions. Also returns those that are behind, and must be read again."""
        commands = [job.command for jobs in batch.values() for job in jobs]
        asked = [(each.key, each.receipt_key) for each in commands if each.receipt_key]
        cached = [session.revision for session in sessions]
        expect_changes = not all(session.is_ours for session in sessions)
        now, record, receipts, behind = await reading.read(link, sessions, asked, expect_changes)
        for session, revision in zip(sessions, cached, strict=True):
            session.is_ours = session.revision == revision and session.key not in behind
        self._note(now, record)
        context = Context(now, self._settings, receipts)

        # Most batches need none of the rest.
        by_key = {session.key: session for session in sessions}
        finals, upload_ids, users = [], [], set()
        holders = {session.hold.stream for session in sessions if is_due(session, now)}
        for command in commands:
            key = command.key
            if command.message_ids:
                entries = by_key[key].entries
                finals += [(key, each) for each in command.message_ids if each not in entries][:1]
            if command.upload_ids:
                upload_ids += [(key, each) for each in command.upload_ids]
            if command.preference_of:
                users.add((key[0], command.preference_of))
            if command.needs_holder:
                holders.add(by_key[key].hold.stream)

        if finals:
            for key, revision, entry in await history.read_messages(link, finals):
                context.finals[key, entry.id] = entry
                if revision > by_key[key].revision:
                    behind.add(key)
        if upload_ids:
            context.uploads = await uploads.read_uploads(link, upload_ids)
        if users:
            context.prefer_queue = await who_prefers_queue(link, users)
        if holders := holders - {""}:
            context.gone_streams = await self._gone_streams(link, holders)
        return context, behind

    def _note(self, now: int, record: str | None) -> None:
        if record != self._settings_record:
            self._settings_record = record
            self._settings = in_force(stored_settings(record), self._locked_capacity)
        # A slow reply makes the offset seem smaller, so the largest is the truest.
        offset = now - _monotonic()
        if not 0 < self._clock_offset - offset < CLOCK_TOLERANCE / 2:
            self._clock_offset = offset


def _monotonic() -> int:
    return monotonic_ns() // 1000
