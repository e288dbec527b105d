"""A request, whose prompt is a list of seeded segments until someone needs its tokens."""

import sys
from array import array
from dataclasses import dataclass
from functools import lru_cache
from hashlib import shake_128
from typing import NamedTuple

# Ids 1,024 to 3,071 are ordinary tokens in the common vocabularies, clear of their special ones.
FIRST_TOKEN = 1024
TOKEN_KINDS = 2048
_HIGH_BYTE = bytes((FIRST_TOKEN + byte * 256 % TOKEN_KINDS) // 256 for byte in range(256))


class Segment(NamedTuple):
    """A run of tokens generated from `key`. Of two with the same key, one is a prefix of the other."""

    key: str
    length: int
    role: str = "user"

    def tokens(self) -> "array[int]":
        return _unpacked(_packed(self.key, self.length))


@dataclass(frozen=True, slots=True)
class Request:
    arrival_s: float
    """Seconds after its stage began or, in a closed loop, after its agent's previous reply ended."""
    output_tokens: int
    segments: tuple[Segment, ...]
    session: str | None = None
    """The id of an agent's conversation."""
    ends_session: bool = False

    @property
    def prompt_tokens(self) -> int:
        return sum(segment.length for segment in self.segments)

    def tokens(self) -> "array[int]":
        return _unpacked(b"".join([_packed(segment.key, segment.length) for segment in self.segments]))


@lru_cache(maxsize=512)
def _packed(key: str, length: int) -> bytes:
    noise = shake_128(key.encode()).digest(2 * length)
    packed = bytearray(4 * length)
    packed[0::4] = noise[0::2]
    packed[1::4] = noise[1::2].translate(_HIGH_BYTE)
    return bytes(packed)


def _unpacked(packed: bytes) -> "array[int]":
    tokens = array("I", packed)
    if sys.byteorder == "big":
        tokens.byteswap()
    return tokens
