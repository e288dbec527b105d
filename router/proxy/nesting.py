"""Measures how deeply JSON is nested without parsing it, since parsers recurse."""

from array import array
from itertools import accumulate

_MAX_MARKS = 1_600_000
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class TooManyValuesError(Exception):
    """Measuring it would hold up other requests, and so would parsing it."""


def is_deeper_than(limit: int, raw: bytes) -> bool:
    marks = raw.translate(None, _NOT_MARKS)
    if len(marks) <= limit or marks.count(b"[") + marks.count(b"{") <= limit:
        return False
    if b'\\"' in raw:
        marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    # Two quotes in a row change nothing about which of the other marks are inside a string.
    marks = marks.replace(b'""', b"")
    if marks.count(b'"') > _MAX_MARKS:
        raise TooManyValuesError
    brackets = b"".join(marks.split(b'"')[::2])
    if len(brackets) > _MAX_MARKS:
        raise TooManyValuesError
    return max(accumulate(array("b", brackets.translate(_STEPS))), default=0) > limit
