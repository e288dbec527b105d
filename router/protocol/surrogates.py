"""Mends half an emoji, which JavaScript leaves when it cuts a string. Both engines refuse such a request."""

import re
from collections.abc import Generator

from kvrouter.router.protocol.nesting import SLICE_BYTES

# An escaped backslash, a whole surrogate pair, or half of a pair.
_ESCAPES = re.compile(
    rb"""\\(?: \\ | u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
    | (?P<lone>u[dD][89a-fA-F][0-9a-fA-F]{2}) )""",
    re.VERBOSE,
)
_PAIR_BYTES = 12


def replace_lone_surrogates(raw: bytes) -> Generator[None, None, bytes]:
    """Returns the JSON text with U+FFFD in place of each lone surrogate. Yields after each slice."""
    pieces, at = [], 0
    while at < len(raw):
        start, end = at, at + SLICE_BYTES
        piece = bytearray(raw[start : end + _PAIR_BYTES])
        for escape in _ESCAPES.finditer(raw, start, end + _PAIR_BYTES):
            if escape.start() >= end:
                break
            at = escape.end()
            if escape["lone"]:
                piece[escape.start() - start : at - start] = rb"\ufffd"
        at = max(at, end)
        pieces.append(piece[: at - start])
        yield
    return b"".join(pieces)
