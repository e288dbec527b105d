"""Where vLLM's pool differs for a model that has only sliding-window layers."""

from dataclasses import replace

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.pool import BlockPool
from kvrouter.simulator.core.sequence import Block, Sequence
from kvrouter.simulator.core.tiers import Tier


class WindowPool(BlockPool):
    """A hit needs only the window of blocks before it, and only a prompt's last window is cached."""

    def __init__(self, config: EngineConfig, storage: Tier | None = None) -> None:
        super().__init__(config, storage)
        self._window_blocks = max(1, -(-(config.sliding_window - 1) // self.block_size))
        # A placeholder for the blocks before a hit's window. A permanent reference keeps it from reuse.
        self._null = Block(0, references=1)

    def _match(self, sequence: Sequence) -> list[Block]:
        limit = (len(sequence.tokens) - 1) // self.block_size
        self._hash(sequence, limit)
        for end in range(limit, 0, -1):
            window = sequence.digests[max(0, end - self._window_blocks) : end]
            if all(digest in self._copies for digest in window):
                return [self._null] * (end - len(window)) + [self._copies[digest][0] for digest in window]
        return []

    def _insert(self, sequence: Sequence, first: int, end: int) -> None:
        # Both a repeat of the prompt and a continuation of it must find their window.
        length, size = len(sequence.prompt.tokens), self.block_size
        kept = range(max(first, (length - 1) // size - self._window_blocks), min(end, length // size))
        for position in kept:
            self._cache(sequence, position)
        digests = [sequence.digests[position] for position in kept]
        self.changes.append(replace(sequence.stored(first, end, size), digests=digests, kept=kept))
