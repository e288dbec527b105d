"""A block's key: our own hash of its parent's key and its tokens, rooted in the LoRA adapter and cache salt.

Engine hashes differ with seed, algorithm and release, so keys do not depend on them. Nor do they depend
on the model: each rank has its own index, and serves one base model.
"""

import itertools
import struct
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from operator import add

import msgspec
from xxhash import xxh3_64_intdigest

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.state.index.prefixes import Search

PAGE_STRIDE = 16
"""Tokens between the keys that are compared on a rank whose blocks are single tokens."""

# CPython can hold an integer of up to 60 bits in 32 bytes, and a longer one in 48.
KEY_BITS = 60
_SPARE_BITS = 64 - KEY_BITS
_PRIME = 0xE3779B97F4A7C45
_PIECES_AT_ONCE = 64


def root_key(adapter: str | None, salt: str | None) -> int:
    return xxh3_64_intdigest(msgspec.msgpack.encode((adapter or None, salt or None))) >> _SPARE_BITS


def stride_of(block_size: int) -> int:
    return PAGE_STRIDE if block_size == 1 else block_size


def chain(parent: int, tokens: bytes, block_size: int, media: Sequence[bytes] | None = None) -> list[int]:
    """The key of each full block of `tokens`."""
    if block_size == 1:
        return _token_chain(parent, tokens, 1)
    width = block_size * TOKEN_BYTES
    if len(tokens) == width and not media:
        return [xxh3_64_intdigest(tokens, parent) >> _SPARE_BITS]
    blocks = _split(tokens, width)
    if media:
        blocks = map(add, blocks, media)
    return [parent := xxh3_64_intdigest(block, parent) >> _SPARE_BITS for block in blocks]


def _split(tokens: bytes, width: int) -> Iterable[bytes]:
    """Every whole piece of that width. Unpacking many at a time is several times faster than slicing."""
    count = len(tokens) // width
    if count <= _PIECES_AT_ONCE:
        return _cutter(width, count).unpack_from(tokens)
    return itertools.chain.from_iterable(
        _cutter(width, min(count - first, _PIECES_AT_ONCE)).unpack_from(tokens, first * width)
        for first in range(0, count, _PIECES_AT_ONCE)
    )


@lru_cache(4 * _PIECES_AT_ONCE)
def _cutter(width: int, count: int) -> struct.Struct:
    return struct.Struct(f"{width}s" * count)


def _token_chain(parent: int, tokens: bytes, stride: int) -> list[int]:
    """Keys for single-token blocks, every `stride` tokens.

    One step is (key + token) / 2**32 modulo a prime. Steps compose, so a prompt can take 16 at a time
    and still get the same keys as events that begin or end at any token.
    """
    if stride == 1:
        steps = [token for (token,) in struct.iter_unpack("<I", tokens)]
    else:
        steps = [int.from_bytes(piece, "little") for piece in _split(tokens, stride * TOKEN_BYTES)]
    factor = _step_factor(stride)
    return [parent := (parent + step) * factor % _PRIME for step in steps]


@cache
def _step_factor(stride: int) -> int:
    return pow(2, -32 * stride, _PRIME)


class Prompt:
    """A request's tokens in its namespace. Keys are computed once per block size."""

    __slots__ = (
        "_keys",
        "_positions",
        "_searches",
        "adapter",
        "has_stand_ins",
        "is_exact",
        "length",
        "root",
        "salt",
        "tokens",
    )

    def __init__(
        self, tokens: bytes, adapter: str | None = None, salt: str | None = None, length: int = 0
    ) -> None:
        """`length` is for a prompt of which only the start is known, such as a batch."""
        self.tokens = tokens
        self.adapter = adapter
        self.salt = salt
        self.root = root_key(adapter, salt)
        self.length = max(length, len(tokens) // TOKEN_BYTES)
        self.is_exact = False
        """`length` is the engine's count for one whole prompt, not a guess or the sum of a batch."""
        self.has_stand_ins = False
        """Its tokens stand in for images that we cannot name as the engine does, so no event confirms it."""
        self._keys: dict[int, list[int]] = {}
        self._searches: dict[int, Search] = {}
        self._positions: dict[int, dict[int, int]] = {}

    def keys(self, block_size: int) -> list[int]:
        """One key for every `stride_of(block_size)` tokens."""
        keys = self._keys.get(block_size)
        if keys is None:
            if block_size == 1:
                keys = _token_chain(self.root, self.tokens, PAGE_STRIDE)
            else:
                keys = chain(self.root, self.tokens, block_size)
            self._keys[block_size] = keys
        return keys

    def hit_limit(self, block_size: int) -> int:
        """How many of the keys can hit. Engines always recompute the last token."""
        return min(len(self.tokens) // TOKEN_BYTES, max(0, self.length - 1)) // stride_of(block_size)

    def search(self, block_size: int) -> Search:
        search = self._searches.get(block_size)
        if search is None:
            search = Search(self.keys(block_size), self.hit_limit(block_size), stride_of(block_size))
            self._searches[block_size] = search
        return search

    def positions(self, block_size: int) -> dict[int, int]:
        """For the key of every block, how many strides of the prompt lie wholly before it."""
        positions = self._positions.get(block_size)
        if positions is None:
            if block_size == 1:
                every = chain(self.root, self.tokens, 1)
                positions = {key: position // PAGE_STRIDE for position, key in enumerate(every)}
            else:
                positions = {key: position for position, key in enumerate(self.keys(block_size))}
            self._positions[block_size] = positions
        return positions
