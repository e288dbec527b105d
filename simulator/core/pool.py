"""The reference-counted prefix cache, as vLLM keeps it."""

import hashlib
from array import array
from collections import OrderedDict

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.changes import Change, Inactive, Removed, short_hash
from kvrouter.simulator.core.sequence import Block, Sequence
from kvrouter.simulator.core.tiers import LowerTiers, Tier


class BlockPool:
    """Blocks are empty, held, or cached and evictable. Equal blocks are separate copies."""

    _SPARE_BLOCKS = 0

    def __init__(self, config: EngineConfig, storage: Tier | None = None) -> None:
        self.capacity = config.usable_blocks
        self.block_size = config.block_size
        self.changes: list[Change] = []
        self.lower = LowerTiers(config, storage) if config.host_blocks and config.caches_prefixes else None
        self._reports_inactive = config.block_inactive and config.role != "prefill"
        self._caches = config.caches_prefixes
        self._root = hashlib.sha256(str(config.seed).encode()).digest()
        # Blocks are made on first use, so that a large pool starts at once.
        self._made = 0
        self._empty: list[Block] = []
        self._evictable: OrderedDict[Block, None] = OrderedDict()
        self._copies: dict[bytes, list[Block]] = {}

    @property
    def active_blocks(self) -> int:
        return self._made - len(self._empty) - len(self._evictable)

    @property
    def free_blocks(self) -> int:
        return self.capacity - self.active_blocks

    @property
    def cached_hashes(self) -> set[int]:
        return {short_hash(digest) for digest in self._copies}

    def take_changes(self) -> list[Change]:
        changes, self.changes = self.changes, []
        return changes

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence its cached prefix and room for its other tokens, or change nothing."""
        hits = self._match(sequence) if sequence.reads_cache else []
        missing = self._blocks_for(sequence) - len(hits)
        if missing + sum(block.references == 0 for block in hits) > self.free_blocks:
            return False
        self._reuse(sequence, hits)
        self._clear_space(min(missing + self._SPARE_BLOCKS, self.free_blocks))
        sequence.blocks += self._allocate(missing)
        if self.lower and sequence.reads_cache and not sequence.awaits_remote_kv:
            self.lower.load(sequence)
            # The host announces what it takes from storage before the device does.
            self.changes += self.lower.write(sequence, 0, sequence.computed // self.block_size)
            self.store(sequence, sequence.computed)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Make room for a sequence's newest token, or change nothing."""
        missing = self._blocks_for(sequence) - len(sequence.blocks)
        if missing > self.free_blocks:
            return False
        if missing:
            sequence.blocks += self._allocate(missing)
        return True

    def store(self, sequence: Sequence, tokens: int) -> None:
        """Cache the full blocks among a sequence's first `tokens` tokens."""
        end = tokens // self.block_size
        if self._caches and end > sequence.stored_blocks:
            self._hash(sequence, end)
            self._insert(sequence, sequence.stored_blocks, end)
            if self.lower:
                self.changes += self.lower.write(sequence, sequence.stored_blocks, end)
            sequence.stored_blocks = end

    def release(self, sequence: Sequence) -> None:
        # Last block first, so that a chain is evicted from its tail.
        idle = [block for block in reversed(sequence.blocks) if self._drop(block)]
        digests = [block.digest for block in idle if block.digest]
        if digests and self._reports_inactive:
            self.changes.append(Inactive(digests))
        sequence.blocks = []
        sequence.stored_blocks = sequence.computed = 0

    def clear(self) -> None:
        """Forget every cached block. No block may be held."""
        self._made = 0
        self._empty.clear()
        self._evictable.clear()
        self._copies.clear()
        if self.lower:
            self.lower.reset()

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def _hash(self, sequence: Sequence, blocks: int) -> None:
        digests, size = sequence.digests, self.block_size
        for start in range(len(digests) * size, blocks * size, size):
            content = array("I", sequence.tokens[start : start + size]).tobytes()
            extra = ascii(sequence.prompt.extra_keys(start, start + size)).encode()
            parent = digests[-1] if digests else self._root
            digests.append(hashlib.sha256(parent + content + extra).digest())

    def _match(self, sequence: Sequence) -> list[Block]:
        # The last token is always computed, because its logits are needed.
        limit = (len(sequence.tokens) - 1) // self.block_size
        self._hash(sequence, limit)
        hits = []
        for digest in sequence.digests[:limit]:
            if digest not in self._copies:
                break
            hits.append(self._copies[digest][0])
        return hits

    def _reuse(self, sequence: Sequence, hits: list[Block]) -> None:
        for block in hits:
            self._hold(block)
        sequence.blocks = list(hits)
        sequence.stored_blocks = len(hits)
        sequence.computed = len(hits) * self.block_size
        sequence.corrupt |= any(block.corrupt for block in hits)
        if hits and sequence.announces_hits:
            self.changes.append(sequence.stored(0, len(hits), self.block_size))

    def _insert(self, sequence: Sequence, first: int, end: int) -> None:
        for position in range(first, end):
            self._cache(sequence, position)
        self.changes.append(sequence.stored(first, end, self.block_size))

    def _cache(self, sequence: Sequence, position: int) -> None:
        block, digest = sequence.blocks[position], sequence.digests[position]
        block.digest, block.corrupt = digest, sequence.corrupt
        self._copies.setdefault(digest, []).append(block)

    def _hold(self, block: Block) -> None:
        self._evictable.pop(block, None)
        block.references += 1

    def _drop(self, block: Block) -> bool:
        """Give up one reference, and say whether it was the last."""
        block.references -= 1
        if block.references:
            return False
        if block.digest:
            self._evictable[block] = None
        else:
            self._empty.append(block)
        return True

    def _clear_space(self, count: int) -> None:
        while len(self._empty) < count and self._made < self.capacity:
            self._made += 1
            self._empty.append(Block(self._made))
        while len(self._empty) < count:
            self._evict(next(iter(self._evictable)))

    def _allocate(self, count: int) -> list[Block]:
        self._clear_space(count)
        blocks = [self._empty.pop() for _ in range(count)]
        for block in blocks:
            block.references = 1
        return blocks

    def _evict(self, oldest: Block) -> None:
        self.changes.append(Removed([self._forget(oldest)]))

    def _forget(self, block: Block) -> bytes:
        digest = block.digest
        assert digest is not None
        del self._evictable[block]
        self._copies[digest].remove(block)
        if not self._copies[digest]:
            del self._copies[digest]
        self._empty.append(Block(block.id))
        return digest
