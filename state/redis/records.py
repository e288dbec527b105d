"""The framing of every binary record: a format byte, a checksum, then msgpack."""

from typing import TypeVar

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvrouter.state.reasons import StoreProblem

FORMAT = 1
_HEADER_BYTES = 9

Content = TypeVar("Content")


class RecordError(Exception):
    def __init__(self, problem: StoreProblem) -> None:
        super().__init__(problem)
        self.problem = problem


def damaged() -> RecordError:
    return RecordError(StoreProblem.DAMAGED_RECORD)


def encode_record(content: object, place: str) -> bytes:
    """The checksum also covers the record's place in Redis, so a misplaced record reads as damaged."""
    body = msgspec.msgpack.encode(content)
    return b"%c%b%b" % (FORMAT, _checksum(body, place), body)


def decode_record(record: bytes, place: str, decoder: msgspec.msgpack.Decoder[Content]) -> Content:
    body = memoryview(record)[_HEADER_BYTES:]
    if len(record) > _HEADER_BYTES and FORMAT < record[0] < ord(" "):
        raise RecordError(StoreProblem.NEWER_RECORD)
    if record[:_HEADER_BYTES] != b"%c%b" % (FORMAT, _checksum(body, place)):
        raise damaged()
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        raise damaged() from None


def _checksum(body: bytes | memoryview, place: str) -> bytes:
    return xxh3_64_digest(body, xxh3_64_intdigest(place.encode()))
