"""Measures JSON's nesting and size without parsing it, since a parser recurses and cannot be paused."""

from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

SLICE_BYTES = 64 * 1024
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{}:'))
# As signed bytes, an opening bracket becomes +1 and a closing one -1.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class JsonShape(NamedTuple):
    depth: int
    fields: int
    brackets: int


def measure(raw: bytes, slice_bytes: int = SLICE_BYTES) -> Iterator[JsonShape]:
    """Yields the running totals after each slice."""
    level = depth = fields = brackets = 0
    for punctuation in _punctuation_outside_strings(raw, slice_bytes):
        steps = array("b", punctuation.translate(_DEPTH_STEPS, b":"))
        depth = max(depth, max(accumulate(steps, initial=level)))
        level += sum(steps)
        fields += len(punctuation) - len(steps)
        brackets += len(steps)
        yield JsonShape(depth, fields, brackets)


def _punctuation_outside_strings(raw: bytes, slice_bytes: int) -> Iterator[bytes]:
    at = in_string = 0
    while piece := raw[at : at + slice_bytes]:
        at += slice_bytes
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            at += piece.endswith(b"\\")  # Skip the escaped character, which begins the next slice.
        # Dropping two adjacent quotes does not move any bracket into or out of a string.
        parts = piece.translate(None, _NOT_PUNCTUATION).replace(b'""', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
