"""All that we know of one data-parallel rank: its cache, our guesses about it, and its load."""

from collections import Counter
from collections.abc import Iterator

from events.types import AllBlocksCleared, BlockRemoved, BlockStored, EngineKind, Event, Tier
from state.geometry import Geometry
from state.guesses import CONFIRM_WITHIN_S, Guesses, SentRecord
from state.index import BlockIndex, slice_of
from state.keys import Prompt, stride_of
from state.ledger import Entry, Ledger
from state.prefixes import known_depth
from state.tree import Match

MAX_INDEXED_BLOCKS = 16_000_000
_STEP_BLOCKS = 1024
_ASSUMED_CAPACITY_TOKENS = 500_000
_MAX_RECORDED_KEYS = 262_144


class RankState:
    def __init__(
        self, engine: EngineKind, block_size: int | None = None, capacity_tokens: int | None = None
    ) -> None:
        self.engine = engine
        self.reported_block_size = block_size
        self.capacity_tokens = capacity_tokens
        self.hears_events = False
        """While this is false, a record of the prompts that we sent stands in for the events."""
        self.geometry = Geometry(block_size)
        self.ledger = Ledger()
        self._guesses = Guesses()
        self.index = self._new_index()
        self.skipped: Counter[str] = Counter()
        self.orphans = 0
        self.expired_guesses = 0
        self.unmatched_streak = 0
        """Served prompts in a row of which events announced nothing."""
        self._sent = SentRecord()
        self.unseen_blocks = 0
        self._unseen_until = 0.0

    def _new_index(self) -> BlockIndex:
        return BlockIndex(self.engine is EngineKind.VLLM, self._guesses.find_ancestors)

    # What a request would find here

    @property
    def block_size(self) -> int:
        return self.geometry.block_size

    def match(self, prompt: Prompt) -> Match:
        """What events have announced."""
        return self.index.tree.match(prompt, self.geometry.block_size)

    def guessed_tokens(self, prompt: Prompt) -> tuple[int, int]:
        """Leading tokens shared with prompts just sent here, and with the record of older ones."""
        block_size = self.geometry.block_size
        keys, limit, stride = prompt.keys(block_size), prompt.hit_limit(block_size), stride_of(block_size)
        recorded = 0 if self.hears_events else self._sent.depth(keys, limit)
        return self._guesses.depth(keys, limit) * stride, recorded * stride

    def tokens_in_use(self, prompt: Prompt) -> int:
        """Leading tokens whose blocks a request in flight already holds."""
        keys = prompt.keys(self.block_size)
        return known_depth(keys, self.ledger.keys, len(keys)) * stride_of(self.block_size)

    def cached_blocks(self, tier: Tier = Tier.DEVICE) -> int:
        return len(self.index.tiers[tier].keys)

    # Load

    @property
    def known_active_blocks(self) -> int:
        return self.ledger.active_blocks(self.geometry.block_size)

    @property
    def active_blocks(self) -> int:
        return self.known_active_blocks + self.unseen_blocks

    def note_usage(self, used_tokens: float, known_when_asked: int, valid_until: float) -> None:
        """Take the engine's usage gauge. What it shows beyond our own figure is load that bypasses us."""
        # The gauge was read at some moment between asking and now.
        known = max(known_when_asked, self.known_active_blocks)
        self.unseen_blocks = max(0, round(used_tokens / self.block_size) - known)
        self._unseen_until = valid_until

    # A request's stay

    def book(self, prompt: Prompt, now: float) -> Entry:
        entry = self.ledger.open(prompt, self.block_size)
        if entry.keys and not self.index.tree.is_on_device(entry.keys[-1]):
            entry.guess = self._guesses.add(prompt, entry.keys, now)
        return entry

    def prefilled(self, entry: Entry, now: float) -> None:
        """The engine has the prompt's KV, so its events are due."""
        if entry.guess is not None:
            entry.guess.prefilled, entry.guess.expires_at = True, now + CONFIRM_WITHIN_S
        if not self.hears_events:
            capacity = (self.capacity_tokens or _ASSUMED_CAPACITY_TOKENS) // stride_of(self.block_size)
            self._sent.add(entry.keys, min(capacity, _MAX_RECORDED_KEYS))

    def release(self, entry: Entry) -> None:
        self.ledger.close(entry)
        if entry.guess is not None and not entry.guess.prefilled:
            self._guesses.withdraw(entry.guess)

    def tick(self, now: float) -> None:
        """Let go of whatever has outlived its time."""
        if now > self._unseen_until:
            self.unseen_blocks = 0
        if dropped := self.index.expire(now, _STEP_BLOCKS):
            self.skipped["expired_offload"] += dropped
        for guess in self._guesses.expire(now):
            if self.hears_events:
                self.expired_guesses += 1
                self.unmatched_streak = 0 if guess.keys[0] in self.index.tree else self.unmatched_streak + 1

    def forget_sent(self) -> None:
        """The cache is gone. Only prompts that the engine has yet to prefill will still be stored."""
        self._sent = SentRecord()
        self._guesses.withdraw_prefilled()

    # Events

    def apply(self, events: list[Event], now: float) -> Iterator[None]:
        """Apply a batch, pausing at least every thousand blocks."""
        for event in events:
            if isinstance(event, BlockStored):
                yield from self._store(event, now)
            elif isinstance(event, AllBlocksCleared):
                yield from self._clear_device()
            elif not self.geometry.follows(event.group):
                self.skipped["other_group"] += 1
            elif isinstance(event, BlockRemoved):
                for start in range(0, len(event.hashes), _STEP_BLOCKS):
                    gone = self.index.remove(event.hashes[start : start + _STEP_BLOCKS], event.tier)
                    if event.tier is Tier.DEVICE:
                        self.ledger.deactivate(gone)
                    yield
            else:
                if not self.ledger.follows_events:
                    self.ledger.follow_events(self.index.device)
                self.ledger.deactivate(event.hashes)
                yield

    def reset(self, new_life: bool) -> Iterator[None]:
        """Forget every block. After a restart, also forget what we had learnt about the engine."""
        if new_life:
            self.geometry = Geometry(self.reported_block_size)
            self.ledger.forget_events()
            self.unmatched_streak = 0
        return self._drop_index()

    def _drop_index(self) -> Iterator[None]:
        old, self.index = self.index, self._new_index()
        self._device_emptied()
        return old.dismantle(_STEP_BLOCKS * 4)

    def _device_emptied(self) -> None:
        self.forget_sent()
        if self.ledger.follows_events:
            self.ledger.follow_events({})

    def _clear_device(self) -> Iterator[None]:
        # vLLM's reset concerns the GPU pool alone. SGLang's flush empties its host pool too.
        if self.engine is EngineKind.VLLM and len(self.index) > self.cached_blocks():
            self._device_emptied()
            return self.index.clear_device(_STEP_BLOCKS)
        return self._drop_index()

    def _store(self, event: BlockStored, now: float) -> Iterator[None]:
        block_size = self.block_size
        if reason := self.geometry.learn(event):
            self.skipped[reason] += 1
            return
        if self.block_size != block_size:
            yield from self._drop_index()
        if len(self.index) >= MAX_INDEXED_BLOCKS:
            self.skipped["index_full"] += 1
            return
        count = len(event.hashes)
        copied: list[int] = []
        step = max(1, _STEP_BLOCKS // max(1, event.block_size // self.block_size))
        for start in range(0, count, step):
            part = event if count <= step else slice_of(event, start, start + step)
            keys = self.index.store(part, self.block_size, now)
            self.orphans += keys.count(None)
            if event.tier is Tier.DEVICE:
                self.ledger.activate(part.hashes, keys)
                copied += self.index.repeated_keys(part.hashes)
                if self._guesses.confirm(keys):
                    self.unmatched_streak = 0
            yield
        if copied:
            self.ledger.note_copies(self.index.device.get(event.hashes[-1]), copied)
