"""Requests and replies as protobuf or JSON. A malformed request is refused like any other."""

import json
import textwrap
from typing import TypeVar

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto

from steerq_server.rules.errors import invalid
from steerq_server.web.errors import RefusalError

_P = TypeVar("_P", bound=Proto)


class BinaryCodec:
    def name(self) -> str:
        return "proto"

    def encode(self, message: Proto) -> bytes:
        return message.SerializeToString()

    def decode(self, data: bytes | bytearray, message_class: type[_P]) -> _P:
        try:
            return message_class.FromString(bytes(data))
        except DecodeError:
            refusal = invalid("request", "is not valid protobuf, or is nested too deeply")
            raise RefusalError(refusal) from None


class JsonCodec:
    """Unknown fields are refused: a misspelt `requestId` or `runId` must not be dropped quietly."""

    def name(self) -> str:
        return "json"

    def encode(self, message: Proto) -> bytes:
        fields = json_format.MessageToDict(message)
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()

    def decode(self, data: bytes | bytearray, message_class: type[_P]) -> _P:
        try:
            fields = json.loads(data or b"{}")
            if not isinstance(fields, dict):
                raise ValueError("it must be a JSON object")
            return json_format.ParseDict(fields, message_class())
        except Exception as error:  # The parser raises many kinds, for bad input alone.
            cause = textwrap.shorten(str(error)[:1000].encode(errors="replace").decode(), 400)
            problem = f"is not a {message_class.DESCRIPTOR.name} in JSON: {cause.rstrip('.')}"
            raise RefusalError(invalid("request", problem)) from None
