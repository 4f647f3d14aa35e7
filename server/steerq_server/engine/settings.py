"""Reads and changes the install's settings and users' preferences."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from steerq.v1 import settings_pb2
from steerq.v1.settings_pb2 import (
    GetSettingsResponse,
    Preferences,
    UpdatePreferencesRequest,
    UpdateSettingsRequest,
)
from steerq_server.engine.facts import stored_settings
from steerq_server.rules import settings
from steerq_server.rules.access import (
    Action,
    authorize_outside_sessions,
    denied,
    may_change_settings,
)
from steerq_server.rules.callers import Caller
from steerq_server.rules.command import fingerprint, request_id_reused
from steerq_server.rules.validation import check_enum, check_optional_id
from steerq_server.store import settings as store
from steerq_server.store.database import Database, Link, Source

_Reply = TypeVar("_Reply", GetSettingsResponse, Preferences)


class SettingsKeeper:
    def __init__(self, database: Database, locked_capacity: int | None) -> None:
        self._database = database
        self._locked_capacity = locked_capacity

    async def get(self) -> GetSettingsResponse:
        stored = stored_settings(await store.read_settings(self._database))
        return settings.describe(stored, self._locked_capacity)

    async def update(self, caller: Caller, request: UpdateSettingsRequest) -> GetSettingsResponse:
        if not may_change_settings(caller.principal):
            raise denied(Action.CHANGE_SETTINGS)

        async def change(link: Link) -> GetSettingsResponse:
            stored = stored_settings(await store.read_settings(link))
            updated = settings.updated(stored, request, self._locked_capacity)
            await store.save_settings(link, updated.to_json())
            return settings.describe(updated, self._locked_capacity)

        return await self._once(caller, request, "settings", GetSettingsResponse, change)

    async def preferences(self, caller: Caller) -> Preferences:
        authorize_outside_sessions(caller, Action.KEEP_PREFERENCES)
        return await _read_preferences(self._database, caller)

    async def update_preferences(
        self, caller: Caller, request: UpdatePreferencesRequest
    ) -> Preferences:
        during_run = request.preferences.during_run
        check_enum("during_run", during_run, settings_pb2.DuringRun.DESCRIPTOR)
        authorize_outside_sessions(caller, Action.KEEP_PREFERENCES)

        async def change(link: Link) -> Preferences:
            if during_run:
                await store.save_preference(link, caller.principal.tenant, caller.name, during_run)
            return await _read_preferences(link, caller)

        request.ClearField("actor")
        return await self._once(caller, request, f"preferences\n{caller.name}", Preferences, change)

    async def _once(
        self,
        caller: Caller,
        request: UpdateSettingsRequest | UpdatePreferencesRequest,
        what: str,
        reply_type: type[_Reply],
        change: Callable[[Link], Awaitable[_Reply]],
    ) -> _Reply:
        request.DiscardUnknownFields()
        request_id = check_optional_id("request_id", request.request_id)
        whose = caller.principal.tenant, request_id, caller.identity
        mark = fingerprint(request.DESCRIPTOR.name, request.SerializeToString())
        async with self._database.transaction() as link:
            await store.take_turns(link, what)
            if request_id and (receipt := await store.read_receipt(link, *whose)):
                if receipt[0] != mark:
                    raise request_id_reused()
                return reply_type.FromString(receipt[1])
            reply = await change(link)
            if request_id:
                await store.keep_receipt(link, *whose, mark, reply.SerializeToString())
            return reply


async def _read_preferences(source: Source, caller: Caller) -> Preferences:
    queues = await store.who_prefers_queue(source, [(caller.principal.tenant, caller.name)])
    return Preferences(
        during_run=settings_pb2.DURING_RUN_QUEUE if queues else settings_pb2.DURING_RUN_STEER
    )
