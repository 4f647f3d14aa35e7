"""What all views share."""

import dataclasses
from datetime import datetime
from typing import Any, ClassVar

from steerq._errors import SteerqError


class View:
    """A value whose fields are its dataclass fields or, if it is lazy, its properties."""

    __slots__ = ()
    _shown: ClassVar[tuple[str, ...]] = ()

    def to_dict(self) -> dict[str, Any]:
        """All of its fields, ready for `json.dumps`. Times are in ISO 8601."""
        return self._to_dict()

    def _to_dict(self, without: str | None = None) -> dict[str, Any]:
        names = (name for name in _fields(type(self)) if name != without)
        return {name: _plain(getattr(self, name)) for name in names}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, View) or type(other) is not type(self):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in _fields(type(self)))

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)
        return f"{type(self).__name__}({fields})"


def _fields(kind: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return tuple(name for name, member in vars(kind).items() if isinstance(member, property))


def _plain(value: object) -> object:
    match value:
        case View():
            return value.to_dict()
        case datetime():
            return value.isoformat()
        case list():
            return [_plain(item) for item in value]
        case SteerqError():
            return {"reason": value.reason, "message": value.message, "metadata": value.metadata}
    return value
