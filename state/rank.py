"""All that we know of one data-parallel rank: its cache, our guesses about it, and its load."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from kvrouter.events.dialect import EventDialect
from kvrouter.events.types import DEVICE, Event, Tier
from kvrouter.state.ages.clocks import Clocks
from kvrouter.state.ages.reuse import Reach, Visit
from kvrouter.state.ages.runs import Evictors
from kvrouter.state.ages.tally import Books
from kvrouter.state.index.blocks import BlockIndex
from kvrouter.state.index.changes import (
    Anchored,
    Change,
    Cleared,
    Copied,
    Deactivated,
    Geometry,
    Removed,
    Stored,
)
from kvrouter.state.index.keys import Prompt, stride_of
from kvrouter.state.index.provisional import ProvisionalBlocks, SentRecord
from kvrouter.state.index.resolver import STEP_BLOCKS, resolve
from kvrouter.state.index.tree import Match
from kvrouter.state.load.backlog import Backlog, PrefillEnd
from kvrouter.state.load.ledger import Entry, Ledger

_DEFAULT_BLOCK_SIZE = 16
_ASSUMED_CAPACITY_TOKENS = 500_000
_MAX_RECORDED_KEYS = 262_144

PrefillWork = tuple[int, float]
"""Uncached tokens, and the estimated seconds to compute them."""


class RankState:
    def __init__(
        self, dialect: EventDialect, block_size: int | None = None, capacity_tokens: int | None = None
    ) -> None:
        self.dialect = dialect
        self.reported_block_size = block_size
        self.capacity_tokens = capacity_tokens
        self.keeps_cache = True
        self.hears_events = False
        """While this is false, a record of the prompts that we sent stands in for the events."""
        self.geometry = Geometry(block_size)
        self.index = BlockIndex(counts_copies=dialect.announces_copies)
        self.recent_roots: dict[int, None] = {}
        self.unnamed_chain: list[int] = []
        """The keys so far of a prompt whose stores have named no block yet."""
        self.is_hybrid = False
        self.overflow: tuple[str, int] | None = None
        """Which blocks last outgrew their bound, and that bound."""
        self.provisional = ProvisionalBlocks()
        self.ledger = Ledger()
        self.backlog = Backlog()
        self.unseen_blocks = 0
        self.ages = Books()
        self.clocks = self.index.clocks = self._new_clocks()

        self.journal: list[Change] | None = None
        """While a store writes this rank behind, each change is added here."""
        self.is_being_copied = False
        self.on_entry_change: Callable[[Entry], None] = lambda entry: None

        self.skipped: Counter[str] = Counter()
        self.orphans = 0
        self.expired_provisional = 0
        self.unmatched_streak = 0
        """Served prompts in a row of which events announced nothing."""
        self._sent = SentRecord()
        self._unseen_until = 0.0
        self._shares_evictions = False

    # What a request would find here

    @property
    def block_size(self) -> int:
        return self.geometry.block_size or _DEFAULT_BLOCK_SIZE

    def match(self, prompt: Prompt) -> Match:
        """What events have announced."""
        geometry = self.geometry
        return self.index.tree.match(prompt, geometry.block_size or _DEFAULT_BLOCK_SIZE, geometry.window)

    def provisional_tokens(self, prompt: Prompt) -> tuple[int, int]:
        """Leading tokens shared with prompts just sent here, and with the record of older ones."""
        search = prompt.search(self.block_size)
        recorded = 0 if self.hears_events else self._sent.depth(search.keys, search.limit)
        return self.provisional.depth(search.keys, search.limit) * search.stride, recorded * search.stride

    def tokens_in_use(self, prompt: Prompt) -> int:
        """Leading tokens whose blocks a request in flight already holds."""
        keys = prompt.keys(self.block_size)
        return self.ledger.chains.depth(keys, len(keys)) * stride_of(self.block_size)

    def share_evictions(self, evictors: Evictors) -> None:
        """Each rank with the same table learns when what it evicted is asked of another."""
        # A worker that lists no model is offered several tables. It clears its rows only from the one it has.
        if not self._shares_evictions:
            self._shares_evictions, self.clocks.runs.evictors = True, evictors

    def cached_blocks(self, tier: Tier = Tier.DEVICE) -> int:
        return len(self.index.tiers[tier].keys)

    # Load

    @property
    def known_active_blocks(self) -> int:
        return self.ledger.active_blocks(self.block_size)

    @property
    def active_blocks(self) -> int:
        return self.known_active_blocks + self.unseen_blocks

    def note_usage(self, used_tokens: float, known_when_asked: int, valid_until: float) -> None:
        """Take the engine's usage gauge. What it shows beyond our own figure is load that bypasses us."""
        # The gauge was read at some moment between asking and now.
        known = max(known_when_asked, self.known_active_blocks)
        self.unseen_blocks = max(0, round(used_tokens / self.block_size) - known)
        self._unseen_until = valid_until

    # A request's stay. Each step after the first is safe to repeat.

    def reach(self, prompt: Prompt) -> Reach:
        """For a request that has not been here before."""
        search = prompt.search(self.block_size)
        most = self.match(prompt).tokens // search.stride if self.geometry.window else search.limit
        return most, self.provisional.depth(search.keys, search.limit)

    def book(
        self, prompt: Prompt, now: float, work: PrefillWork | None = None, reach: Reach | None = None
    ) -> Entry:
        """Without a reach, it leaves the cache ages alone."""
        keys = prompt.keys(self.block_size)
        entry = Entry(
            keys, prompt.length, self.block_size, prompt.length - len(keys) * stride_of(self.block_size)
        )
        self.admit(entry, prompt, work, now, reach)
        return entry

    def admit(
        self, entry: Entry, prompt: Prompt | None, work: PrefillWork | None, now: float, reach: Reach | None
    ) -> None:
        if reach and entry.keys and self.hears_events and self.keeps_cache:
            entry.visit = Visit(self.clocks, entry.keys, entry.prompt_tokens, reach, now)
        entry.is_first_leg = work is not None
        self.ledger.open(entry)
        if work is not None:
            entry.prefill = self.backlog.add(*work, now, entry.is_ours, max(0, entry.prompt_tokens - work[0]))
        is_to_be_stored = self.keeps_cache and entry.keys and not entry.is_prefilled
        if is_to_be_stored and not self.index.tree.is_on_device(entry.keys[-1]):
            entry.guess = self.provisional.add(prompt, entry.keys, now)
        self.on_entry_change(entry)

    def end_prefill(self, entry: Entry, how: PrefillEnd, now: float) -> None:
        """Take it out of the backlog."""
        if entry.prefill is None:
            return
        prefill, entry.prefill, entry.prefill_end = entry.prefill, None, how
        self.on_entry_change(entry)
        self.backlog.end(prefill, how, now)

    def prefilled(self, entry: Entry, now: float) -> None:
        """The engine has the prompt's KV, so its events are due."""
        if entry.is_prefilled:
            return
        entry.is_prefilled = True
        if entry.visit and entry in self.ledger.entries:
            entry.visit.count(entry.prompt_tokens, is_exported=entry.is_ours and entry.is_first_leg)
        if entry.guess is not None:
            self.provisional.prefilled(entry.guess, now)
        if self.keeps_cache and not self.hears_events:
            capacity = (self.capacity_tokens or _ASSUMED_CAPACITY_TOKENS) // stride_of(self.block_size)
            self._sent.add(entry.keys, min(capacity, _MAX_RECORDED_KEYS))
        self.on_entry_change(entry)

    def release(self, entry: Entry, now: float) -> None:
        if entry not in self.ledger.entries:
            return
        self.end_prefill(entry, PrefillEnd.UNSEEN, now)
        self.ledger.close(entry)
        if entry.visit and not entry.is_prefilled:
            entry.visit.take_back()
        if entry.guess is not None and not entry.is_prefilled:
            self.provisional.withdraw(entry.guess)
        self.on_entry_change(entry)

    def tick(self, now: float) -> None:
        """Let go of whatever has outlived its time."""
        if now > self._unseen_until:
            self.unseen_blocks = 0
        if not self.is_being_copied:
            for change in self.index.timed_out(now, STEP_BLOCKS):
                self.skipped["expired_offload"] += len(change.hashes)
                list(self.change([change], now, now))
        for guess in self.provisional.expire(now):
            if self.hears_events and guess.prompt is not None:
                self.expired_provisional += 1
                self.unmatched_streak = 0 if guess.keys[0] in self.index.tree else self.unmatched_streak + 1

    def forget_sent(self) -> None:
        """The cache is gone. Only prompts that the engine has yet to prefill will still be stored."""
        self._sent = SentRecord()
        self.provisional.withdraw_prefilled()

    # The cache. These work in short steps, and are done when their result has been iterated.

    def apply(self, events: list[Event], now: float, late_s: float = 0.0) -> Iterator[None]:
        return self.change(resolve(events, self), now, now - late_s)

    def change(self, changes: Iterable[Change], now: float, sent_at: float) -> Iterator[None]:
        repeated: list[int] = []
        for change in changes:
            if self.journal is not None:
                self.journal.append(change)
            if type(change) is Stored:
                if clocks := self.index.clocks:
                    clocks.storing(change.parent, change.keys, change.tier, sent_at)
                self.index.tree.grow(change.parent, change.keys, change.tier)
                yield  # The tree and the table of hashes resize together, and each can take a while.
                self._store(change, repeated, now)
            elif type(change) is Removed:
                gone = self.index.remove(change, sent_at)
                if change.tier is DEVICE:
                    self.ledger.deactivate(gone)
            elif isinstance(change, Deactivated):
                if not self.ledger.follows_events:
                    self.ledger.follow_events(self.index.device)
                self.ledger.deactivate(change.hashes)
            elif isinstance(change, Copied):
                self.orphans += self.index.copy(change, now)
            elif isinstance(change, Anchored):
                self.index.anchor(change)
                continue  # Its keys stand only with the store that follows.
            elif isinstance(change, Cleared | Geometry):
                yield from self._start_over(change)
            yield

    def reset(self, new_incarnation: bool) -> Iterator[None]:
        """Forget every block. After a restart, also forget what we had learnt about the engine."""
        self.overflow = None
        if new_incarnation:
            self.geometry = Geometry(self.reported_block_size)
            self.ledger.forget_events()
            self.ages.start_incarnation()
            self.unmatched_streak, self.is_hybrid = 0, False
        return self._start_over(Cleared(device_only=False))

    def adopt(self, restored: "RankState") -> Iterator[None]:
        """Take over another state's cache at once, and keep our own load."""
        old, self.index, self.geometry = self.index, restored.index, restored.geometry
        self.ledger.adopt_events(restored.ledger)
        return chain(self._restart_clocks(), old.dismantle(STEP_BLOCKS * 4))

    def _store(self, change: Stored, repeated: list[int], now: float) -> None:
        """`repeated` gathers second copies over the parts of one long store."""
        keys = self.index.store(change, now)
        if not change.keys:
            self.orphans += len(change.hashes)
        if change.tier is DEVICE:
            self.index.adopt(change.hashes, keys)
            self.ledger.activate(change.hashes, keys)
            repeated += self.index.repeated_keys(change.hashes)
            if repeated and (self.ledger.note_copies(keys[-1], repeated) or len(keys) < STEP_BLOCKS):
                repeated.clear()
            if self.provisional.confirm(keys):
                self.unmatched_streak = 0

    def _start_over(self, change: Cleared | Geometry) -> Iterator[None]:
        if isinstance(change, Geometry):
            block_size, window, self.geometry = self.block_size, self.geometry.window, change
            if self.block_size == block_size and window in (None, change.window):
                return iter(())
        self.forget_sent()
        if self.ledger.follows_events:
            self.ledger.follow_events({})
        if isinstance(change, Cleared) and change.device_only:
            return self._clear_device()
        old, self.index = self.index, BlockIndex(counts_copies=self.dialect.announces_copies)
        return chain(self._restart_clocks(), old.dismantle(STEP_BLOCKS * 4))

    def _clear_device(self) -> Iterator[None]:
        """A flush is no eviction. The ages of what stays in lower tiers go with it."""
        self.index.clocks = None
        yield from self.index.clear_device(STEP_BLOCKS)
        yield from self._restart_clocks()

    def _new_clocks(self) -> Clocks:
        def blocks_of(tier: Tier, leaving: int) -> int:
            reported = (self.capacity_tokens or 0) // self.block_size if tier is DEVICE else 0
            return max(reported, self.index.blocks_in(tier) + leaving)

        return Clocks(self.index.tree, self.block_size, self.ages, blocks_of)

    def _restart_clocks(self) -> Iterator[None]:
        old = self.clocks
        old.catch_up()
        self.clocks = self.index.clocks = self._new_clocks()
        self.clocks.runs.evictors = old.runs.evictors
        return old.runs.dismantle()
