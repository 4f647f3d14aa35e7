"""Metadata as JSON values: its limits, and what makes two of them equal."""

import json
from functools import lru_cache

from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import Struct, Value

from steerq_server.rules import limits
from steerq_server.rules.errors import Refusal, invalid, over_limit

# From here on a double stands for several integers, so the sender's may have been rounded.
_FIRST_INEXACT = 2.0**53
_REMEMBERED_BYTES = limits.KIB
_JSON = json.JSONEncoder(sort_keys=True, check_circular=False)


def check_metadata(field: str, metadata: Struct) -> None:
    encoded = metadata.SerializeToString(deterministic=True)
    if len(encoded) > limits.METADATA_BYTES:
        raise over_limit(field, len(encoded), limits.METADATA_BYTES, "bytes")
    _as_json(field, encoded)


def canonical(metadata: Struct) -> str:
    """Text that is the same exactly when the values are: 1 is 1.0, but is not true."""
    return _as_json("metadata", metadata.SerializeToString(deterministic=True))


def _as_json(field: str, encoded: bytes) -> str:
    return (_walk_remembered if len(encoded) <= _REMEMBERED_BYTES else _walk)(field, encoded)


def _walk(field: str, encoded: bytes) -> str:
    try:
        struct = Struct.FromString(encoded)
    except DecodeError:  # JSON can bring deeper nesting than protobuf parses.
        raise _too_deep(field) from None
    return _JSON.encode(_object(field, struct, depth=1))


# A message's metadata is checked, fingerprinted, and compared with the tail's and the next one's.
_walk_remembered = lru_cache(maxsize=2048)(_walk)


def _object(field: str, struct: Struct, depth: int) -> dict[str, object]:
    fields = struct.fields
    return {key: _value(field, fields[key], depth) for key in fields}


def _value(field: str, value: Value, depth: int) -> object:
    match value.WhichOneof("kind"):
        case "string_value":
            return value.string_value
        case "bool_value":
            return value.bool_value
        case "null_value":
            return None
        case "number_value" if abs(value.number_value) < _FIRST_INEXACT:
            return value.number_value + 0.0  # Makes -0 equal 0.
        case "number_value":
            raise invalid(field, "has a number that is not finite or not below 2^53; use a string")
        case None:
            raise invalid(field, "has a value of no kind")
        case _ if depth == limits.METADATA_DEPTH:
            raise _too_deep(field)
        case "struct_value":
            return _object(field, value.struct_value, depth + 1)
        case _:
            return [_value(field, item, depth + 1) for item in value.list_value.values]


def _too_deep(field: str) -> Refusal:
    return over_limit(field, limits.METADATA_DEPTH + 1, limits.METADATA_DEPTH, "levels")
