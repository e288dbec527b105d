"""The caches below a rank's device: its own host memory, and storage that ranks and engines share."""

from collections import OrderedDict

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.changes import Change, Removed, Stored, TierName, short_hash
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.core.timing import load_seconds

# SGLang recomputes fewer tokens than this rather than fetch them from storage.
_SGLANG_LEAST_PREFETCH_TOKENS = 256


class Tier:
    """An LRU cache of blocks. A prompt's chain of blocks is evicted from its tail, so it has no holes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._is_corrupt: OrderedDict[bytes, bool] = OrderedDict()

    @property
    def cached_hashes(self) -> set[int]:
        return {short_hash(digest) for digest in self._is_corrupt}

    def run_end(self, chain: list[bytes], first: int = 0) -> int:
        """The position of the chain's first missing block, from `first` onwards."""
        while first < len(chain) and chain[first] in self._is_corrupt:
            first += 1
        return first

    def any_corrupt(self, digests: list[bytes]) -> bool:
        return any(self._is_corrupt[digest] for digest in digests)

    def write(self, chain: list[bytes], *, corrupt: bool) -> tuple[range, list[bytes]]:
        """Hold as much of a chain as fits. Returns the positions that are new, and what was evicted."""
        chain, blocks = chain[: self.capacity], self._is_corrupt
        new = range(self.run_end(chain), len(chain))
        for digest in reversed(chain):
            blocks.setdefault(digest, corrupt)
            blocks.move_to_end(digest)
        return new, [blocks.popitem(last=False)[0] for _ in range(len(blocks) - self.capacity)]

    def clear(self) -> None:
        self._is_corrupt.clear()


def storage_for(config: EngineConfig, shared: Tier | None = None) -> Tier | None:
    """The storage that `config` asks for: `shared` if that is given, or else a new one."""
    if shared and shared.capacity != config.storage_blocks:
        raise ValueError(
            f"the shared storage holds {shared.capacity} blocks, "
            f"but storage_blocks is {config.storage_blocks}"
        )
    return shared or (Tier(config.storage_blocks) if config.storage_blocks else None)


class LowerTiers:
    """Blocks are written through to every tier, and come back from storage by way of the host."""

    def __init__(self, config: EngineConfig, storage: Tier | None) -> None:
        self.host = Tier(config.host_blocks)
        self.storage = storage_for(config, storage)
        self._config = config
        self._is_vllm = config.kind == "vllm"

    def load(self, sequence: Sequence) -> None:
        """Extend the device hit of a sequence that has just been given its blocks."""
        config, size = self._config, self._config.block_size
        chain = sequence.digests[: (len(sequence.tokens) - 1) // size]
        device_end = sequence.stored_blocks
        end = host_end = self.host.run_end(chain, device_end)
        sequence.corrupt |= self.host.any_corrupt(chain[device_end:host_end])
        if self.storage:
            end = self.storage.run_end(chain, host_end)
            if not self._is_vllm and (end - host_end) * size < _SGLANG_LEAST_PREFETCH_TOKENS:
                end = host_end
            sequence.corrupt |= self.storage.any_corrupt(chain[host_end:end])
        from_host, from_storage = (host_end - device_end) * size, (end - host_end) * size
        sequence.computed = end * size
        sequence.load_seconds = load_seconds(from_host, config.host_gb_per_sec)
        sequence.load_seconds += load_seconds(from_storage, config.storage_gb_per_sec)
        if sequence.cached_tokens is None:
            sequence.host_tokens, sequence.storage_tokens = from_host, from_storage

    def write(self, sequence: Sequence, first: int, end: int) -> list[Change]:
        """Store a sequence's blocks up to `end`, if that is past `first`. Returns the changes to publish."""
        if self._is_vllm:
            # vLLM offloads no generated block.
            end = min(end, len(sequence.prompt.tokens) // self._config.block_size)
        if first >= end:
            return []
        chain = sequence.digests[:end]
        new, evicted = self.host.write(chain, corrupt=sequence.corrupt)
        changes: list[Change] = [Removed(evicted, "host")] if evicted else []
        changes += self._stored(sequence, new, "host")
        if self.storage:
            # No engine announces an eviction from a file system, and SGLang not even a store.
            new, _ = self.storage.write(chain, corrupt=sequence.corrupt)
            changes += self._stored(sequence, new, "storage") if self._is_vllm else []
        return changes

    def reset(self) -> None:
        """vLLM's reset concerns the device alone. SGLang's flush empties the host too."""
        if not self._is_vllm:
            self.host.clear()

    def _stored(self, sequence: Sequence, new: range, tier: TierName) -> list[Stored]:
        return [sequence.stored(new.start, new.stop, self._config.block_size, tier)] if new else []
