"""One rank's load: the requests booked on it, its prefill backlog, and traffic that bypasses the router."""

from collections.abc import Callable
from typing import Protocol

from kvrouter.state.index.keys import Prompt, stride_of
from kvrouter.state.index.rank_index import RankIndex
from kvrouter.state.load.backlog import Backlog, PrefillEnd
from kvrouter.state.load.ledger import Entry, Ledger

PrefillWork = tuple[int, float]
"""Uncached tokens, and the estimated seconds to compute them."""


class EntryObserver(Protocol):
    """Is told of every replica's requests on one rank."""

    def opened(self, entry: Entry, now: float) -> None: ...

    def closed(self, entry: Entry, now: float) -> None: ...


class Meter(EntryObserver, Protocol):
    def prefilled(self, entry: Entry, now: float) -> None: ...


class RankLoad:
    def __init__(self, index: RankIndex, ledger: Ledger) -> None:
        self.ledger = ledger
        self.backlog = Backlog()
        self.unseen_blocks = 0
        """Active blocks that the engine's usage gauge shows and no booking explains."""
        self.on_entry_change: Callable[[Entry], None] = lambda entry: None
        self.on_outcome: Callable[[Entry], None] = lambda entry: None
        """Called when a request is prefilled, or released before that."""
        self.observer: EntryObserver | None = None
        self.meter: Meter | None = None
        """Records the traffic, for sizing."""
        self._index = index
        self._unseen_until = 0.0

    @property
    def known_active_blocks(self) -> int:
        return self.ledger.active_blocks(self._index.block_size)

    @property
    def active_blocks(self) -> int:
        return self.ledger.active_blocks(self._index.block_size) + self.unseen_blocks

    @property
    def context_tokens(self) -> int:
        """What a decode step reads. Active blocks include generated tokens, but a shared prefix only once."""
        size = self._index.block_size
        return max(self.ledger.prompt_tokens + self.unseen_blocks * size, self.active_blocks * size)

    def tokens_in_use(self, prompt: Prompt) -> int:
        """Leading tokens whose blocks a request in flight already holds."""
        block_size = self._index.block_size
        keys = prompt.keys(block_size)
        return self.ledger.chains.depth(keys, len(keys)) * stride_of(block_size)

    def note_usage(self, used_tokens: float, known_when_asked: int, valid_until: float) -> None:
        """Take a reading of the engine's KV usage gauge."""
        # The engine read its gauge at some moment between our request and now.
        known = max(known_when_asked, self.known_active_blocks)
        self.unseen_blocks = max(0, round(used_tokens / self._index.block_size) - known)
        self._unseen_until = valid_until
        self._note_change()

    def expire(self, now: float) -> None:
        if now > self._unseen_until:
            self.unseen_blocks = 0

    def _note_change(self) -> None:
        if self.backlog.on_change:
            self.backlog.on_change()

    # The steps of one request, in order. Those after `open` are safe to repeat.

    def new_entry(self, prompt: Prompt) -> Entry:
        block_size = self._index.block_size
        keys = prompt.keys(block_size)
        return Entry(keys, prompt.length, block_size, prompt.length - len(keys) * stride_of(block_size))

    def open(self, entry: Entry, prompt: Prompt | None, work: PrefillWork | None, now: float) -> None:
        """Another replica's request has no `prompt`, and a decode leg has no `work`."""
        index = self._index
        entry.is_first_leg = work is not None
        self.ledger.open(entry)
        if work is not None:
            entry.prefill = self.backlog.add(*work, now, entry.is_ours, max(0, entry.prompt_tokens - work[0]))
        else:
            self._note_change()
        if index.keeps_cache and entry.keys and not index.tree.is_on_device(entry.keys[-1]):
            entry.provisional = index.provisional.add(prompt, entry.keys, now)
        if self.observer:
            self.observer.opened(entry, now)
        if self.meter:
            self.meter.opened(entry, now)
        self.on_entry_change(entry)

    def end_prefill(self, entry: Entry, how: PrefillEnd, now: float) -> None:
        """Take the request out of the backlog."""
        if entry.prefill is None:
            return
        prefill, entry.prefill, entry.prefill_end = entry.prefill, None, how
        self.on_entry_change(entry)
        self.backlog.end(prefill, how, now)

    def prefilled(self, entry: Entry, now: float) -> None:
        """The engine has the prompt's KV, so its store events should follow shortly."""
        if entry.is_prefilled:
            return
        index, entry.is_prefilled = self._index, True
        self.ledger.begin_decoding(entry)
        if self.meter:
            self.meter.prefilled(entry, now)
        self.on_outcome(entry)
        if entry.provisional is not None:
            index.provisional.prefilled(entry.provisional, now)
        if index.keeps_cache and (index.has_seen_stand_ins or not index.has_live_events):
            index.record_sent(entry.keys)
        self.on_entry_change(entry)

    def release(self, entry: Entry, now: float) -> None:
        if entry not in self.ledger.entries:
            return
        if entry.prefill is not None:
            self.end_prefill(entry, PrefillEnd.UNSEEN, now)
        self.ledger.close(entry)
        self._note_change()
        if self.observer:
            self.observer.closed(entry, now)
        if self.meter:
            self.meter.closed(entry, now)
        if not entry.is_prefilled:
            self.on_outcome(entry)
            if entry.provisional is not None:
                self._index.provisional.withdraw(entry.provisional)
        self.on_entry_change(entry)
