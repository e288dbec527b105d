"""What the router knows about one data-parallel rank: its index, its load and its cache ages."""

from collections.abc import Iterator

from kvrouter.events.dialect import EventDialect
from kvrouter.events.types import Event
from kvrouter.state.ages.cache_ages import CacheAges
from kvrouter.state.ages.reuse import HitDepths
from kvrouter.state.index.keys import Prompt
from kvrouter.state.index.rank_index import RankIndex
from kvrouter.state.index.resolver import EventResolver
from kvrouter.state.load.ledger import Entry, Ledger
from kvrouter.state.load.rank_load import PrefillWork, RankLoad


class RankState:
    """Builds the three parts, and runs the operations that involve more than one of them.

    `apply`, `reset` and `restore_from` return short steps, which the caller must iterate to the end.
    """

    def __init__(
        self, dialect: EventDialect, block_size: int | None = None, capacity_tokens: int | None = None
    ) -> None:
        ledger = Ledger()
        self.dialect = dialect
        self.index = RankIndex(dialect, block_size, capacity_tokens, ledger)
        self.load = RankLoad(self.index, ledger)
        self.ages = CacheAges(self.index, self.load)
        self._resolver = EventResolver(self.index)

    def book(
        self,
        prompt: Prompt,
        now: float,
        work: PrefillWork | None = None,
        depths: HitDepths | None = None,
        session: int = 0,
        held_s: float = 0.0,
    ) -> Entry:
        """Add a request to the load. It counts in the cache ages only if `depths` is given."""
        entry = self.load.new_entry(prompt)
        entry.session, entry.held_s = session, held_s
        if depths:
            self.ages.track(entry, depths, now)
        self.load.open(entry, prompt, work, now)
        return entry

    def tick(self, now: float) -> None:
        self.load.expire(now)
        self.index.expire(now)

    def link_changed(self, is_linked: bool) -> None:
        self.index.has_live_events = is_linked

    def apply(self, events: list[Event], now: float, late_s: float = 0.0) -> Iterator[None]:
        return self.index.apply(self._resolver.resolve(events), now, now - late_s)

    def reset(self, new_incarnation: bool) -> Iterator[None]:
        """Forget every block. After an engine restart, also forget what was learnt about the engine."""
        if new_incarnation:
            self.load.ledger.forget_events()
            self.ages.tallies.start_incarnation()
        return self.index.reset(new_incarnation)

    def restore_from(self, restored: "RankState") -> Iterator[None]:
        """Take over the blocks of a state that was rebuilt from Redis. Our bookings stay."""
        self.load.ledger.adopt_events(restored.load.ledger)
        return self.index.replace_with(restored.index)
