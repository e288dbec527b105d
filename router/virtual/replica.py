"""One router in virtual time: its scheduler, its view of the ranks, and its link to the other replicas."""

import math
from functools import partial

from kvrouter.events.types import Event
from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.engines.connector_traits import connectors_for
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.handoff.connector import all_connectors
from kvrouter.router.http.address import Address
from kvrouter.router.scheduling.dispatcher import Dispatcher
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.load.bulletin import TenantBulletin
from kvrouter.state.load.ledger import Entry
from kvrouter.state.rank import RankState
from kvrouter.state.redis.bookings import Bookings

MODEL = "virtual"
_CONNECTOR = "nixl"


class VirtualReplica:
    def __init__(
        self, name: str, scheduler: Scheduler, shed: bool, fleet: VirtualFleet, clock: VirtualClock
    ) -> None:
        self.scheduler = scheduler
        tenants = TenantBulletin()
        self.dispatcher = Dispatcher(scheduler, shed, lambda: self._wake(clock.now), tenants.shares)
        scheduler.replicas = fleet.replicas
        self._wake_at = math.inf
        self.ranks: dict[str, Rank] = {}
        self._clock = clock
        self._lag_s = fleet.replica_lag_s
        self._peers: list[VirtualReplica] = []
        for port, (worker_name, config) in enumerate(fleet.engines().items(), 1):
            spec = WorkerSpec(
                Address("http", "127.0.0.1", port),
                Role(config.role),
                worker_name,
                connector=None if config.role == "worker" else _CONNECTOR,
            )
            worker = Worker(
                spec,
                EngineFacts("vllm", (MODEL,), supported_connectors=connectors_for("vllm", all_connectors())),
                healthy=True,
            )
            state = RankState(
                worker.engine.event_dialect, config.block_size, config.usable_blocks * config.block_size
            )
            state.index.has_live_events = True
            worker.ranks.append(Rank(worker, 0, state))
            self.ranks[worker_name] = worker.ranks[0]
        self.pool = Catalog(rank.worker for rank in self.ranks.values()).pool(MODEL)
        self._bookings = Bookings(
            name, {rank.id: rank.state for rank in self.ranks.values()}, scheduler.waiting_list, tenants
        )
        scheduler.follow_fleet([rank.worker for rank in self.ranks.values()])

    def join(self, peers: list["VirtualReplica"]) -> None:
        """Shares bookings with the peers, in the messages that would pass through Redis."""
        self._peers = peers
        if peers:
            for rank in self.ranks.values():
                rank.state.load.on_entry_change = partial(self._entry_changed, rank)
            self._broadcast()

    def apply(self, worker: str, events: list[Event]) -> None:
        for _ in self.ranks[worker].state.apply(events, self._clock.now):
            pass

    def tick(self) -> None:
        now = self._clock.now
        for rank in self.ranks.values():
            rank.state.tick(now)
        self.scheduler.tick(now, [MODEL])
        self.dispatcher.tick(now)
        self._bookings.note_progress()
        self._broadcast()

    def _wake(self, when: float) -> None:
        if when < self._wake_at:
            self._wake_at = when
            self._clock.at(when, self._advance)

    def _advance(self) -> None:
        if self._clock.now >= self._wake_at:
            self._wake_at = math.inf
            self.dispatcher.advance(self._clock.now)
            self._wake(self.dispatcher.wake_at)

    def _entry_changed(self, rank: Rank, entry: Entry) -> None:
        self._bookings.entry_changed(rank.id, rank.state, entry)
        self._clock.at(self._clock.now, self._broadcast)

    def _broadcast(self) -> None:
        while self._peers and self._bookings.has_news:
            message, received_at = self._bookings.next_message(self._clock.now), self._clock.now + self._lag_s
            for peer in self._peers:
                self._clock.at(received_at, peer._bookings.receive, message, received_at)
