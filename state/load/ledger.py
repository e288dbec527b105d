"""The requests in flight on a rank, and the device blocks that running requests hold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from kvrouter.state.index.chains import Chains, ChainSegment
from kvrouter.state.index.keys import stride_of
from kvrouter.state.index.prefixes import PrefixCounts
from kvrouter.state.index.provisional import ProvisionalEntry
from kvrouter.state.load.backlog import Prefill, PrefillEnd


@dataclass(eq=False, slots=True)
class Entry:
    """One request on one rank."""

    keys: list[int]
    prompt_tokens: int
    block_size: int
    own_tokens: int
    """Tokens in blocks that it shares with nobody: the end of its prompt, and what it has generated."""
    own_blocks: int = 0
    prefill: Prefill | None = None
    """Its place in the rank's backlog, until that ends."""
    prefill_end: PrefillEnd | None = None
    is_prefilled: bool = False
    is_decoding: bool = False
    """It is prefilled, or is taken to be. An unstreamed reply shows that only at its end."""
    is_ours: bool = True
    """False for a request that another replica routed."""
    is_first_leg: bool = True
    """False for the decode leg of a split request."""
    provisional: ProvisionalEntry | None = None
    copied_keys: list[int] | None = None
    """Prompt blocks that the engine duplicated for this request."""
    session: int = 0
    """A hash of the client's name for its conversation, or 0."""
    held_s: float = 0.0
    """How long it waited in a router before it was booked."""


class Ledger:
    """Counts active blocks from the bookings, or from events once the engine has sent a BlockInactive."""

    def __init__(self) -> None:
        self.entries: dict[Entry, ChainSegment] = {}
        self.prompt_tokens = 0
        self.decoding_requests = 0
        self.decoding_tokens = 0
        """The contexts of those requests."""
        self.chains = Chains()
        self._holders: PrefixCounts | None = None
        self._own_blocks = 0
        self._copied_keys = PrefixCounts()
        self._second_copies = 0
        # Once the rank has sent a BlockInactive: its active hashes, and the booked keys not among them.
        self._announced: dict[int, int | None] | None = None
        self._announced_keys = PrefixCounts()
        self._only_booked: set[int] = set()

    @property
    def requests(self) -> int:
        return len(self.entries)

    @property
    def holders(self) -> PrefixCounts:
        """How many requests hold each key. Keeping this costs time per block, so it is built on demand."""
        if self._holders is None:
            self._holders = PrefixCounts(chain.from_iterable(entry.keys for entry in self.entries))
        return self._holders

    @property
    def follows_events(self) -> bool:
        return self._announced is not None

    @property
    def announced(self) -> dict[int, int | None]:
        """The hashes that events show as active, with their keys."""
        return self._announced or {}

    def active_blocks(self, block_size: int) -> int:
        blocks_per_key = stride_of(block_size) // block_size
        if self._announced is None:
            return self.chains.distinct_keys * blocks_per_key + self._own_blocks + self._second_copies
        # Events cover generated blocks once they are full. Each request is also filling one more.
        only_booked = len(self._only_booked) * blocks_per_key
        return len(self._announced) + only_booked + self.requests + self._second_copies

    def is_active(self, engine_hash: int, key: int | None) -> bool:
        return key in self.holders or (self._announced is not None and engine_hash in self._announced)

    def open(self, entry: Entry) -> None:
        self.entries[entry] = self.chains.add(entry.keys)
        self.prompt_tokens += entry.prompt_tokens
        if self._holders is not None:
            self._holders.update(entry.keys)
        self.grow(entry, 0)
        if self._announced is not None:
            self._only_booked.update(key for key in entry.keys if key not in self._announced_keys)

    def grow(self, entry: Entry, generated_tokens: int) -> None:
        entry.own_tokens += generated_tokens
        if entry.is_decoding:
            self.decoding_tokens += generated_tokens
        blocks = -(-entry.own_tokens // entry.block_size)
        self._own_blocks += blocks - entry.own_blocks
        entry.own_blocks = blocks

    def begin_decoding(self, entry: Entry) -> None:
        """Safe to repeat, even after `close`."""
        if not entry.is_decoding and entry in self.entries:
            self._set_decoding(entry, True)

    def _set_decoding(self, entry: Entry, is_decoding: bool) -> None:
        entry.is_decoding, sign = is_decoding, 1 if is_decoding else -1
        self.decoding_requests += sign
        self.decoding_tokens += sign * (len(entry.keys) * stride_of(entry.block_size) + entry.own_tokens)

    def close(self, entry: Entry) -> None:
        if entry.is_decoding:
            self._set_decoding(entry, False)
        self.chains.remove(self.entries.pop(entry))
        self.prompt_tokens -= entry.prompt_tokens
        self._own_blocks -= entry.own_blocks
        if not (self._copied_keys or self.follows_events):
            self._holders = None
        if self._holders is not None:
            self._holders.discard(entry.keys)
        if self._copied_keys:
            self._copied_keys.discard(entry.copied_keys or [])
            self._count_second_copies()
        if self._only_booked:
            self._only_booked.difference_update([key for key in entry.keys if key not in self.holders])

    def note_copies(self, last_key: int | None, copied_keys: list[int]) -> bool:
        """A store ending in `last_key` repeated these blocks. True if that was one of our requests.

        Requests that fetch one new prefix from prefill at the same time each get a copy of it.
        """
        for entry in self.entries:
            if entry.keys and entry.keys[-1] == last_key and entry.copied_keys is None:
                entry.copied_keys = list(copied_keys)
                self._copied_keys.update(copied_keys)
                self._count_second_copies()
                return True
        return False

    def _count_second_copies(self) -> None:
        holders = self.holders
        self._second_copies = sum(
            max(0, min(count, holders[key] - 1)) for key, count in self._copied_keys.items()
        )

    def follow_events(self, stored: Mapping[int, int | None]) -> None:
        """Count active blocks from events from now on. If we did not yet, all of `stored` start as active."""
        if self._announced is None:
            self._restart_announced()
            self.activate(list(stored), list(stored.values()))

    def cache_cleared(self) -> None:
        if self._announced is not None:
            self._restart_announced()

    def _restart_announced(self) -> None:
        self._announced = {}
        self._announced_keys = PrefixCounts()
        self._only_booked = set(self.holders)

    def adopt_events(self, other: "Ledger") -> None:
        self._announced, self._announced_keys = other._announced, other._announced_keys
        self._only_booked = (
            self.holders.keys() - self._announced_keys.keys() if self.follows_events else set()
        )

    def forget_events(self) -> None:
        self._announced = None
        self._announced_keys = PrefixCounts()
        self._only_booked = set()

    def activate(self, hashes: list[int], keys: Sequence[int | None]) -> None:
        if self._announced is None:
            return
        for engine_hash, key in zip(hashes, keys, strict=True):
            if self._announced.get(engine_hash) is None:
                self._announced[engine_hash] = key
                if key is not None:
                    self._announced_keys[key] += 1
                    self._only_booked.discard(key)

    def deactivate(self, hashes: Iterable[int]) -> None:
        if self._announced is None:
            return
        keys = [key for engine_hash in hashes if (key := self._announced.pop(engine_hash, None)) is not None]
        self._announced_keys.discard(keys)
        self._only_booked.update(
            key for key in keys if key in self.holders and key not in self._announced_keys
        )
