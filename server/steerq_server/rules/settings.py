"""The install-wide settings: what a stored record means, and what an update does to it."""

import json
from dataclasses import asdict, dataclass, fields, replace

from steerq.v1 import settings_pb2
from steerq_server.rules.errors import Refusal, invalid

_LARGEST_CAPACITY = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Settings:
    max_per_session: int = 10
    merge_enabled: bool = True
    auto_merge_enabled: bool = True

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def parse_settings(record: str) -> Settings | None:
    """A missing field takes its default. None if the record is invalid."""
    try:
        stored = json.loads(record)
    except (ValueError, RecursionError):  # Postgres takes longer numbers, and deeper nesting.
        return None
    if not isinstance(stored, dict):
        return None
    values = {each.name: stored.get(each.name, each.default) for each in fields(Settings)}
    if any(type(values[each.name]) is not type(each.default) for each in fields(Settings)):
        return None
    settings = Settings(**values)
    return settings if 0 <= settings.max_per_session <= _LARGEST_CAPACITY else None


def in_force(stored: Settings | None, locked_capacity: int | None) -> Settings:
    settings = stored or Settings()
    if locked_capacity is None:
        return settings
    return replace(settings, max_per_session=locked_capacity)


def updated(
    stored: Settings | None,
    request: settings_pb2.UpdateSettingsRequest,
    locked_capacity: int | None,
) -> Settings:
    if request.max_per_session < 0:
        raise invalid("max_per_session", "must not be negative; 0 means no limit")
    if request.HasField("max_per_session") and locked_capacity is not None:
        raise Refusal(
            "SETTING_LOCKED",
            "STEERQ_MAX_PER_SESSION fixes the capacity. Change it in the server's environment.",
            field="max_per_session",
        )
    named = {field.name: value for field, value in request.ListFields()}
    named.pop("request_id", None)
    return replace(stored or Settings(), **named)


def describe(
    stored: Settings | None, locked_capacity: int | None
) -> settings_pb2.GetSettingsResponse:
    if locked_capacity is not None:
        source = settings_pb2.SETTING_SOURCE_ENVIRONMENT
    elif stored:
        source = settings_pb2.SETTING_SOURCE_SETTING
    else:
        source = settings_pb2.SETTING_SOURCE_DEFAULT
    return settings_pb2.GetSettingsResponse(
        settings=settings_pb2.Settings(**asdict(stored or Settings())),
        effective=settings_pb2.EffectiveSettings(
            **asdict(in_force(stored, locked_capacity)),
            source=source,
            locked=locked_capacity is not None,
        ),
    )
