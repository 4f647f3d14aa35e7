"""Metadata as JSON values: its limits, and what makes two of them equal."""

import json

from google.protobuf.struct_pb2 import Struct, Value

from steerq_server.rules import limits
from steerq_server.rules.errors import invalid, over_limit

# From here on a double stands for several integers, so the sender's may have been rounded.
_FIRST_INEXACT = 2.0**53


def check_metadata(field: str, metadata: Struct) -> None:
    if (size := metadata.ByteSize()) > limits.METADATA_BYTES:
        raise over_limit(field, size, limits.METADATA_BYTES, "bytes")
    _object(field, metadata, depth=1)


def canonical(metadata: Struct) -> str:
    """Text that is the same exactly when the values are: 1 is 1.0, but is not true."""
    return json.dumps(_object("metadata", metadata, depth=1), sort_keys=True)


def _object(field: str, struct: Struct, depth: int) -> dict[str, object]:
    return {key: _value(field, value, depth) for key, value in struct.fields.items()}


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
            raise over_limit(field, depth + 1, limits.METADATA_DEPTH, "levels")
        case "struct_value":
            return _object(field, value.struct_value, depth + 1)
        case _:
            return [_value(field, item, depth + 1) for item in value.list_value.values]
