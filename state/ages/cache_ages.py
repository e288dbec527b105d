"""One rank's cache ages. They observe the rank's index and load, and never affect routing."""

from collections.abc import Iterator

from kvrouter.events.types import DEVICE, Tier
from kvrouter.state.ages.evictors import Evictors
from kvrouter.state.ages.reuse import HitDepths, PrefixReuse
from kvrouter.state.ages.tally import RankTallies
from kvrouter.state.ages.tracker import AgeTracker
from kvrouter.state.index.keys import Prompt
from kvrouter.state.index.rank_index import RankIndex
from kvrouter.state.load.ledger import Entry
from kvrouter.state.load.rank_load import RankLoad


class CacheAges:
    def __init__(self, index: RankIndex, load: RankLoad) -> None:
        self.tallies = RankTallies()
        self.pending: dict[Entry, PrefixReuse] = {}
        """What each booked request hit, until the rank has prefilled it."""
        self._index = index
        self._shares_evictions = False
        self.tracker = self._observe_blocks()
        index.on_rebuilt = self._start_over
        load.on_outcome = self._settle

    def share_evictions(self, evictors: Evictors[AgeTracker]) -> None:
        """Ranks that share a table learn when a prefix that they evicted is requested from another rank."""
        # A worker that lists no model is given each model's table. It cleans up one, so it keeps that.
        if not self._shares_evictions:
            self._shares_evictions, self.tracker.runs.evictors = True, evictors

    def hit_depths(self, prompt: Prompt) -> HitDepths:
        """For a request's first attempt on this rank. Call it before the request is booked."""
        index = self._index
        search = prompt.search(index.block_size)
        cached = index.match(prompt).tokens // search.stride if index.geometry.window else search.limit
        return cached, index.provisional.depth(search.keys, search.limit)

    def track(self, entry: Entry, depths: HitDepths, now: float) -> None:
        """Note the hits of a request that is about to be booked."""
        if entry.keys and self._index.has_live_events and self._index.keeps_cache:
            self.pending[entry] = PrefixReuse(self.tracker, entry.keys, entry.prompt_tokens, depths, now)

    def _settle(self, entry: Entry) -> None:
        if (reuse := self.pending.pop(entry, None)) is None:
            return
        if entry.is_prefilled:
            reuse.count(entry.prompt_tokens, is_exported=entry.is_ours and entry.is_first_leg)
        else:
            reuse.undo()

    def _observe_blocks(self) -> AgeTracker:
        index = self._index
        tracker = AgeTracker(index.tree, index.block_size, self.tallies, self._capacity_blocks)
        index.blocks.observer = tracker
        return tracker

    def _capacity_blocks(self, tier: Tier, leaving: int) -> int:
        index = self._index
        reported = (index.capacity_tokens or 0) // index.block_size if tier is DEVICE else 0
        return max(reported, index.blocks.blocks_in(tier) + leaving)

    def _start_over(self) -> Iterator[None]:
        """Blocks that survive a flush, or come from a restore, have unknown ages until their next hit."""
        old = self.tracker
        self.tracker = self._observe_blocks()
        self.tracker.runs.evictors = old.runs.evictors
        return old.runs.free()


class ReuseHistory(dict[CacheAges, tuple[Entry, HitDepths]]):
    """Where one request has been booked so far, so that a retry counts no hit twice."""

    __slots__ = ()

    def hit_depths(self, ages: CacheAges, prompt: Prompt, is_first_leg: bool) -> HitDepths | None:
        """None if an earlier attempt has been counted."""
        depths = None
        for earlier_ages, (entry, earlier_depths) in self.items():
            if entry.is_prefilled and (earlier_ages is ages or is_first_leg):
                return None
            if earlier_ages is ages:  # Any deeper blocks were stored by the earlier attempt itself.
                depths = earlier_depths
        return depths or ages.hit_depths(prompt)

    def remember(self, ages: CacheAges, entry: Entry) -> None:
        if reuse := ages.pending.get(entry):
            self[ages] = entry, reuse.depths
