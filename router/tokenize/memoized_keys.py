"""Memoizes block keys in chunks, so that a long prefix that many prompts share is hashed only once."""

from functools import lru_cache

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.state.index.keys import Prompt, stride_of

_CHUNK_TOKENS = 1024
# A chunk holds at most 4 KiB of tokens and 64 keys, so the whole cache takes under 8 MiB.
_MAX_CHUNKS = 1024
_STRIDES = range(16, 257)


def _keys_after(parent: int, tokens: bytes, block_size: int) -> list[int]:
    rest = Prompt(tokens)
    rest.root = parent
    return rest.keys(block_size)


_memoized_keys_after = lru_cache(_MAX_CHUNKS)(_keys_after)


class MemoizedPrompt(Prompt):
    __slots__ = ()

    def keys(self, block_size: int) -> list[int]:
        if block_size in self._keys:
            return self._keys[block_size]
        tokens, stride = self.tokens, stride_of(block_size)
        chunk_bytes = _CHUNK_TOKENS // stride * stride * TOKEN_BYTES
        if stride not in _STRIDES or len(tokens) < chunk_bytes:
            return super().keys(block_size)
        keys: list[int] = []
        parent, end = self.root, len(tokens) // chunk_bytes * chunk_bytes
        for start in range(0, end, chunk_bytes):
            keys += _memoized_keys_after(parent, tokens[start : start + chunk_bytes], block_size)
            parent = keys[-1]
        self._keys[block_size] = keys = keys + _keys_after(parent, tokens[end:], block_size)
        return keys
