"""One sample of one prompt on its way through a rank, and the blocks that it holds."""

import zlib
from array import array
from dataclasses import dataclass, field

from kvrouter.simulator.core.changes import Stored, TierName
from kvrouter.simulator.core.prompt import Prompt


@dataclass(slots=True, eq=False)
class Block:
    id: int
    references: int = 0
    digest: bytes | None = None
    corrupt: bool = False
    # Neighbours within one node of SGLang's tree.
    previous: "Block | None" = field(default=None, repr=False)
    following: "Block | None" = field(default=None, repr=False)


@dataclass(slots=True, eq=False)
class Sequence:
    prompt: Prompt
    max_tokens: int
    sample: int = 0
    reads_cache: bool = True
    announces_hits: bool = False
    awaits_remote_kv: bool = False
    keeps_blocks: bool = False
    embeds: bool = False
    seed: int | None = None

    tokens: list[int] = field(init=False)
    # A running checksum of `tokens`, so that sampling does not have to read them all.
    checksum: int = field(init=False)
    digests: list[bytes] = field(init=False, default_factory=list)
    blocks: list[Block] = field(init=False, default_factory=list)
    stored_blocks: int = field(init=False, default=0)
    computed: int = field(init=False, default=0)
    cached_tokens: int | None = field(init=False, default=None)
    # The parts of `cached_tokens` that came from below the device.
    host_tokens: int = field(init=False, default=0)
    storage_tokens: int = field(init=False, default=0)
    # Tokens whose KV came from another engine, beyond `cached_tokens`.
    received_tokens: int = field(init=False, default=0)
    # The time to load from the lower tiers, which is added to the step that admits the sequence.
    load_seconds: float = field(init=False, default=0.0)
    corrupt: bool = field(init=False, default=False)
    stops_at_once: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.tokens)
        self.checksum = zlib.crc32(array("I", self.tokens))

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def finished(self) -> bool:
        return self.generated >= self.max_tokens

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.uncomputed == 1

    @property
    def cached_by_tier(self) -> dict[str, int]:
        device = (self.cached_tokens or 0) - self.host_tokens - self.storage_tokens
        return {"device": device, "host": self.host_tokens, "storage": self.storage_tokens}

    def stored(self, first: int, end: int, block_size: int, tier: TierName = "device") -> Stored:
        """The change which reports that a tier has stored this sequence's blocks `first` to `end`."""
        start = first * block_size
        parent = self.digests[first - 1] if first else None
        tokens = self.tokens[start : end * block_size]
        return Stored(self.digests[first:end], parent, tokens, start, self.prompt, tier)

    def stop_at_once(self) -> None:
        """Make the first token the end of the sequence."""
        self.stops_at_once = True
        self.max_tokens = 1

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.checksum = zlib.crc32(array("I", [token]), self.checksum)
