"""Measures the structure of JSON without parsing it, since parsers recurse and cannot be paused."""

from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

SLICE_BYTES = 64 * 1024
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{}:'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class Shape(NamedTuple):
    depth: int
    fields: int
    brackets: int


def measure(raw: bytes, slice_bytes: int = SLICE_BYTES) -> Iterator[Shape]:
    """The shape so far, after each slice."""
    level = depth = fields = brackets = 0
    for marks in _marks_outside_strings(raw, slice_bytes):
        steps = array("b", marks.translate(_STEPS, b":"))
        depth = max(depth, max(accumulate(steps, initial=level)))
        level += sum(steps)
        fields += len(marks) - len(steps)
        brackets += len(steps)
        yield Shape(depth, fields, brackets)


def _marks_outside_strings(raw: bytes, slice_bytes: int) -> Iterator[bytes]:
    at = in_string = 0
    while piece := raw[at : at + slice_bytes]:
        at += slice_bytes
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            at += piece.endswith(b"\\")  # What it escapes is in the next slice.
        # Two quotes in a row change nothing about which of the other marks are inside a string.
        parts = piece.translate(None, _NOT_MARKS).replace(b'""', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
