"""A prompt that takes the block keys of its start from earlier prompts that began alike."""

from functools import lru_cache

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.state.index.keys import Prompt, stride_of

_RUN_TOKENS = 1024
# A run holds at most 4 KiB of tokens and 64 keys, so all of them take under 8 MiB.
_MAX_RUNS = 1024
_STRIDES = range(16, 257)


def _keys_after(parent: int, tokens: bytes, block_size: int) -> list[int]:
    rest = Prompt(tokens)
    rest.root = parent
    return rest.keys(block_size)


_remembered_keys_after = lru_cache(_MAX_RUNS)(_keys_after)


class RecurringPrompt(Prompt):
    __slots__ = ()

    def keys(self, block_size: int) -> list[int]:
        if block_size in self._keys:
            return self._keys[block_size]
        tokens, stride = self.tokens, stride_of(block_size)
        width = _RUN_TOKENS // stride * stride * TOKEN_BYTES
        if stride not in _STRIDES or len(tokens) < width:
            return super().keys(block_size)
        keys: list[int] = []
        parent, end = self.root, len(tokens) // width * width
        for start in range(0, end, width):
            keys += _remembered_keys_after(parent, tokens[start : start + width], block_size)
            parent = keys[-1]
        self._keys[block_size] = keys = keys + _keys_after(parent, tokens[end:], block_size)
        return keys
