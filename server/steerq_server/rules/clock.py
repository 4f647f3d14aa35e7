"""Converts between the rules' times, in microseconds since 1970, and the API's."""

from google.protobuf.timestamp_pb2 import Timestamp


def timestamp(microseconds: int) -> Timestamp:
    seconds, rest = divmod(microseconds, 1_000_000)
    return Timestamp(seconds=seconds, nanos=rest * 1000)


def microseconds(time: Timestamp) -> int:
    return time.seconds * 1_000_000 + time.nanos // 1000
