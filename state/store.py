"""Where the state of each rank lives. Routing always reads a `RankState` in this process."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from events.types import EngineKind
from state.rank import RankState


class RankId(NamedTuple):
    worker: str
    rank: int


class Store(Protocol):
    name: str

    def open(
        self, rank_id: RankId, engine: EngineKind, block_size: int | None, capacity_tokens: int | None
    ) -> RankState:
        """Start keeping a rank."""

    def drop(self, rank_id: RankId) -> Iterator[None]:
        """Forget a rank for good. Its blocks stop counting at once; iterating frees them in steps."""


class MemoryStore:
    """Keeps the index in this process alone. A new router rebuilds it from the engines' replay."""

    name = "memory"

    def __init__(self) -> None:
        self._ranks: dict[RankId, RankState] = {}

    def open(
        self, rank_id: RankId, engine: EngineKind, block_size: int | None, capacity_tokens: int | None
    ) -> RankState:
        state = self._ranks[rank_id] = RankState(engine, block_size, capacity_tokens)
        return state

    def drop(self, rank_id: RankId) -> Iterator[None]:
        return self._ranks.pop(rank_id).reset(new_life=True)
