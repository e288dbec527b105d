"""Where the state of each rank lives. Routing always reads a `RankState` in this process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrouter.events.subscriber import Subscriber
from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.state.load.bulletin import TenantBulletin
from kvrouter.state.load.waiting_list import WaitingList
from kvrouter.state.questions import Questions
from kvrouter.state.rank import RankState
from kvrouter.state.readings import Readings
from kvrouter.state.reasons import RestoreOutcome, StoreProblem, StoreState
from kvrouter.state.registry import Registry


class RankId(NamedTuple):
    worker: str
    rank: int


@dataclass
class StoreStatus:
    kind: str
    state: StoreState = StoreState.OK
    address: str | None = None
    fleet: str | None = None
    error: str | None = None
    lag_seconds: float = 0.0
    replica: str | None = None
    replicas: list[str] = field(default_factory=list)
    processes: list[str] = field(default_factory=list)
    """Of all the replicas. One of several is named `<replica>/<number>`."""
    problems: dict[StoreProblem, int] = field(default_factory=dict)
    skipped_workers: dict[str, str] = field(default_factory=dict)
    """Stored workers that this replica cannot use, with the reason."""


@dataclass
class StoredRank:
    """The status of one rank's copy in Redis."""

    lease_holder: str | None
    stored_seq: int | None
    lag_seconds: float
    stored_bytes: int
    checkpoints: int
    restores: dict[RestoreOutcome, int]
    """Attempts to load it, by outcome."""
    is_other_worker: bool
    """The lease holder has a different worker under the same name, so ours is not stored."""
    started_cold: RestoreOutcome | None
    """Why the stored copy could not be used at start-up. None once the rank's history is complete."""


class Store(Protocol):
    registry: Registry
    slicer: TimeSlicer
    waiting: WaitingList
    tenants: TenantBulletin
    questions: Questions
    readings: Readings
    on_notice: Callable[[str], None]
    """Called with the transfer id of each LMCache completion notice that another replica passes on."""

    @property
    def is_starting(self) -> bool:
        """The store is still reading the workers and bookings that a router needs before it serves."""

    @property
    def has_peers(self) -> bool: ...

    @property
    def processes(self) -> int:
        """The live ones of all replicas, with this one."""

    @property
    def is_down(self) -> bool: ...

    def pass_on_notice(self, transfer_id: str) -> bool:
        """Tell the other replicas that one TP rank has finished an LMCache transfer. False if we cannot."""

    def status(self) -> StoreStatus: ...

    def rank_status(self, rank_id: RankId) -> StoredRank | None: ...

    def open(self, rank_id: RankId, state: RankState) -> None:
        """Start sharing a rank's load."""

    async def follow(self, rank_id: RankId, subscriber: Subscriber, identity: Callable[[], str]) -> None:
        """Run an open rank's subscriber until cancelled. A copy stored under another identity is ignored."""

    async def close_rank(self, rank_id: RankId, forget: bool) -> None:
        """With `forget`, the rank has left the fleet, and nothing of it is kept."""

    async def save_registry(self) -> None:
        """Wait briefly for the registry's changes to be stored. If they are not, they will be later."""

    async def close(self) -> None: ...


class MemoryStore:
    """Keeps everything in this process alone. A new router rebuilds the index from the engines' replay."""

    def __init__(self) -> None:
        self.registry = Registry()
        self.slicer = TimeSlicer()
        self.waiting = WaitingList()
        self.tenants = TenantBulletin()
        self.questions = Questions()
        self.readings = Readings()
        self.ranks: dict[RankId, RankState] = {}
        self.on_notice: Callable[[str], None] = lambda transfer_id: None

    @property
    def is_starting(self) -> bool:
        return False

    @property
    def has_peers(self) -> bool:
        return False

    @property
    def processes(self) -> int:
        return 1

    @property
    def is_down(self) -> bool:
        return False

    def pass_on_notice(self, transfer_id: str) -> bool:
        return False

    def status(self) -> StoreStatus:
        return StoreStatus("memory")

    def rank_status(self, rank_id: RankId) -> StoredRank | None:
        return None

    def open(self, rank_id: RankId, state: RankState) -> None:
        self.ranks[rank_id] = state

    async def follow(self, rank_id: RankId, subscriber: Subscriber, identity: Callable[[], str]) -> None:
        await subscriber.run()

    async def close_rank(self, rank_id: RankId, forget: bool) -> None:
        state = self.ranks.pop(rank_id)
        if forget:
            await self.slicer.run(state.reset(new_incarnation=True))

    async def save_registry(self) -> None:
        """There is nowhere to save it."""

    async def close(self) -> None:
        self.ranks.clear()
