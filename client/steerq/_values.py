"""Python values into protobuf and back. A value that would change on the way is refused."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar, cast

from google.protobuf import struct_pb2
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from steerq._errors import invalid, too_large

M = TypeVar("M", bound=Message)
T = TypeVar("T")
Name = TypeVar("Name", bound=str)

_MAX_JSON_BYTES = 64 * 1024
_MAX_JSON_DEPTH = 16
_MAX_EXACT_NUMBER = 2**53
_NUMBERS = (int, float)
_LISTS = (list, tuple)
_OBJECTS = (dict, Mapping)  # Checking for a dict is much quicker.
_UNFIT = (TypeError, ValueError, AttributeError, OverflowError)


def build(kind: Callable[..., M], /, **fields: Any) -> M:
    """Makes a protobuf message, or raises an error that names the field but not its value."""
    try:
        return kind(**fields)
    except _UNFIT:
        for name, value in fields.items():
            try:
                kind(**{name: value})
            except _UNFIT:
                raise invalid(name, f"{name} {_flaw(value)}.") from None
        raise


def _flaw(value: object) -> str:
    if isinstance(value, str) and any("\ud800" <= char <= "\udfff" for char in value):
        return "has a lone surrogate, so it is not valid Unicode"
    return f"cannot be this {type(value).__name__}"


def listed(field: str, values: Iterable[T]) -> list[T]:
    """Refuses a lone string, which would otherwise be taken as a list of its characters."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise invalid(field, f"{field} must be a list, not a {type(values).__name__}.")
    return list(values)


def to_struct(field: str, value: Mapping[str, Any] | None) -> struct_pb2.Struct | None:
    return None if value is None else fill_struct(struct_pb2.Struct(), field, value)


def fill_struct(
    struct: struct_pb2.Struct, field: str, value: Mapping[str, Any]
) -> struct_pb2.Struct:
    if not isinstance(value, _OBJECTS):
        raise invalid(field, f"{field} must be a dict, not a {type(value).__name__}.")
    try:
        _fill_object(struct, value, field, 1)
    except (UnicodeError, SystemError):
        raise invalid(field, f"{field} has a lone surrogate, which is not Unicode.") from None
    if (size := struct.ByteSize()) > _MAX_JSON_BYTES:
        raise too_large(field, _MAX_JSON_BYTES, size, "bytes")
    return struct


def _fill_object(
    struct: struct_pb2.Struct, value: Mapping[str, Any], field: str, depth: int
) -> None:
    struct.SetInParent()
    fields = struct.fields
    for key, item in value.items():
        if not isinstance(key, str):
            raise invalid(field, f"Keys in {field} must be strings, not {type(key).__name__}.")
        key.encode()  # Raises on a lone surrogate.
        _fill(fields[key], item, field, depth + 1)


def _fill(target: struct_pb2.Value, value: object, field: str, depth: int) -> None:
    if isinstance(value, str):
        target.string_value = cast(str, value.encode())
    elif value is None:
        target.null_value = struct_pb2.NULL_VALUE
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, _NUMBERS):
        if not abs(value) < _MAX_EXACT_NUMBER:
            raise invalid(
                field, f"Numbers in {field} must be finite and below 2^53. Send others as strings."
            )
        target.number_value = value
    elif not isinstance(value, _LISTS + _OBJECTS):
        raise invalid(field, f"{field} holds a {type(value).__name__}, which is not a JSON value.")
    elif depth > _MAX_JSON_DEPTH:
        raise too_large(field, _MAX_JSON_DEPTH, depth, "levels or more")
    elif isinstance(value, _LISTS):
        (items := target.list_value).SetInParent()
        add = items.values.add
        for item in value:
            _fill(add(), item, field, depth + 1)
    else:
        _fill_object(target.struct_value, value, field, depth)


def from_struct(struct: struct_pb2.Struct) -> dict[str, Any]:
    return {key: _from_value(struct.fields[key]) for key in sorted(struct.fields)}


def _from_value(value: struct_pb2.Value) -> Any:
    match value.WhichOneof("kind"):
        case "struct_value":
            return from_struct(value.struct_value)
        case "list_value":
            return [_from_value(item) for item in value.list_value.values]
        case "number_value":
            number = value.number_value
            return int(number) if number.is_integer() else number
        case "string_value":
            return value.string_value
        case "bool_value":
            return value.bool_value
    return None


def from_timestamp(time: Timestamp) -> datetime:
    return time.ToDatetime(UTC)


def optional_time(time: Timestamp) -> datetime | None:
    return from_timestamp(time) if time.seconds or time.nanos else None


class Names(Generic[Name]):
    """A protobuf enum as lower-case strings, without its prefix."""

    def __init__(self, enum: Any) -> None:
        prefix = enum.Name(0).removesuffix("UNSPECIFIED")
        self._names = {
            number: name.removeprefix(prefix).lower() for name, number in enum.items() if number
        }
        self._numbers = {name: number for number, name in self._names.items()}

    def name(self, number: int) -> Name:
        """A value from a newer server reads as "unknown"."""
        return cast(Name, self._names.get(number, "unknown"))

    def number(self, field: str, name: Name) -> Any:
        check_choice(field, name, self._numbers)
        return self._numbers[name]


def check_choice(field: str, value: object, choices: Iterable[str]) -> None:
    if value not in (names := tuple(choices)):
        raise invalid(field, f"{field} must be one of {', '.join(names)}, not {value!r}.")
