"""The install's settings, each user's preferences, and whose token this is."""

from dataclasses import dataclass
from typing import Literal

from steerq._caller import Caller, new_request_id
from steerq._values import Names, build
from steerq._views.base import View
from steerq.v1 import message_pb2
from steerq.v1 import settings_pb2 as pb

DuringRun = Literal["steer", "queue"]
SettingSource = Literal["default", "setting", "environment"]

_DURING_RUN: Names[DuringRun] = Names(pb.DuringRun)
_SOURCES: Names[SettingSource] = Names(pb.SettingSource)


@dataclass(frozen=True)
class StoredSettings(View):
    """The settings as they were saved."""

    max_per_session: int
    """How many queued messages a session may have, not counting held ones; 0 is no limit."""
    merge_enabled: bool
    """Whether entries may be merged by hand."""
    auto_merge_enabled: bool
    """Whether consecutive messages fold on admission."""


@dataclass(frozen=True)
class EffectiveSettings(StoredSettings):
    """The settings in force."""

    source: SettingSource
    """Where the capacity comes from."""
    locked: bool
    """The server's environment fixes the capacity."""


@dataclass(frozen=True)
class Settings(View):
    """The install's settings, as stored and in force."""

    settings: StoredSettings
    effective: EffectiveSettings


@dataclass(frozen=True)
class Preferences(View):
    """One user's choices."""

    during_run: DuringRun
    """What `send` does while a run is live."""


@dataclass(frozen=True)
class Identity(View):
    """Whose a token is."""

    tenant: str
    subject: str
    role: str
    may_update_settings: bool


class AsyncSettingsClient:
    """The install's settings: `client.settings`."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def get(self) -> Settings:
        """Reads the settings. Any caller may."""
        method = self._caller.transport.settings.GetSettings
        return _settings_view(await self._caller.call(method, pb.GetSettingsRequest()))

    async def update(
        self,
        *,
        max_per_session: int | None = None,
        merge_enabled: bool | None = None,
        auto_merge_enabled: bool | None = None,
        request_id: str | None = None,
    ) -> Settings:
        """Changes the settings that are named. For admins of the default tenant."""
        request = build(
            pb.UpdateSettingsRequest,
            request_id=request_id or new_request_id(),
            max_per_session=max_per_session,
            merge_enabled=merge_enabled,
            auto_merge_enabled=auto_merge_enabled,
        )
        method = self._caller.transport.settings.UpdateSettings
        return _settings_view(await self._caller.call(method, request))


def _settings_view(response: pb.GetSettingsResponse | pb.UpdateSettingsResponse) -> Settings:
    stored, effective = response.settings, response.effective
    return Settings(
        StoredSettings(stored.max_per_session, stored.merge_enabled, stored.auto_merge_enabled),
        EffectiveSettings(
            effective.max_per_session,
            effective.merge_enabled,
            effective.auto_merge_enabled,
            _SOURCES.name(effective.source),
            effective.locked,
        ),
    )


class AsyncPreferencesClient:
    """One user's preferences: `client.preferences(user)`."""

    def __init__(self, caller: Caller, actor: message_pb2.Actor | None) -> None:
        self._caller = caller
        self._actor = actor

    async def get(self) -> Preferences:
        """Reads the user's preferences."""
        method = self._caller.transport.settings.GetPreferences
        response = await self._caller.call(method, pb.GetPreferencesRequest(actor=self._actor))
        return Preferences(_DURING_RUN.name(response.preferences.during_run))

    async def update(self, *, during_run: DuringRun, request_id: str | None = None) -> Preferences:
        """Chooses whether `send` steers a live run or waits for a turn."""
        request = build(
            pb.UpdatePreferencesRequest,
            actor=self._actor,
            request_id=request_id or new_request_id(),
            preferences=pb.Preferences(during_run=_DURING_RUN.number("during_run", during_run)),
        )
        method = self._caller.transport.settings.UpdatePreferences
        response = await self._caller.call(method, request)
        return Preferences(_DURING_RUN.name(response.preferences.during_run))
