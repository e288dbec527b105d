"""A worker and its ranks, as the scheduler and the admin API see them."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrouter.events.subscriber import Subscriber
from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.engines.profile import EngineProfile
from kvrouter.router.engines.registry import DEFAULT_KIND, profile_of
from kvrouter.router.engines.scrapes import Scrapes
from kvrouter.router.stats.advice import with_advice
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers import roles
from kvrouter.router.workers.handoff_history import HandoffHistory
from kvrouter.router.workers.outlier_detector import OutlierDetector
from kvrouter.router.workers.progress import ProgressTracker
from kvrouter.state.rank import RankState
from kvrouter.state.store import RankId

log = logging.getLogger(__name__)

_BOOTSTRAP_PORT = 8998


class QueueReading(NamedTuple):
    """One health check's view of a rank's own queue."""

    at: float
    waiting: int
    booked: int
    """The sequences that all replicas had on the rank."""
    routed: int


@dataclass(eq=False)
class Rank:
    """One data-parallel rank of a worker. It has a KV cache of its own."""

    worker: "Worker"
    number: int
    state: RankState
    pin: int | None = None
    """The value of the engine's rank header that selects this rank. None if the worker has one rank."""
    subscriber: Subscriber | None = None
    routed_requests: int = 0
    last_turn: int = 0
    """The sequence number of the last booking on this rank. It breaks ties, round robin."""
    work_done: int | None = None
    """A hash of counters from the last health check, which change only when the engine does work."""
    queue: QueueReading | None = None
    extra_sequences: int = 0
    """Those of our tenants' requests here, beyond one for each. An engine's queue counts sequences."""
    progress: ProgressTracker = field(default_factory=ProgressTracker)
    is_suspect: bool = False
    """The rank has stopped making progress, so it gets only requests that no other rank can take."""
    is_hung: bool = False
    """The rank has made no progress for --hang-timeout."""
    engine_id: tuple[str, float] | None = None
    """Mooncake's engine id for this rank, and when that cached id expires."""
    # Totals over the requests that this rank prefilled and whose cache hit the engine reported.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    predicted_tokens: int = 0

    @property
    def id(self) -> RankId:
        return RankId(self.worker.id, self.number)

    @property
    def capacity_blocks(self) -> int | None:
        index = self.state.index
        return index.capacity_tokens and index.capacity_tokens // index.block_size

    @property
    def waiting_blocks(self) -> int:
        """What the booked requests need beyond the rank's memory. They wait in the engine for it."""
        capacity = self.capacity_blocks
        return max(0, self.state.load.active_blocks - capacity) if capacity else 0

    @property
    def active_blocks(self) -> int:
        return self.state.load.active_blocks - self.waiting_blocks

    @property
    def sequences(self) -> int:
        return self.state.load.ledger.requests + self.extra_sequences

    @property
    def may_have_restarted(self) -> bool:
        """Its event link is down, or has changed since the last probe."""
        if self.subscriber is None:
            return False
        detector = self.subscriber.stream.restart_detector
        return detector.is_unverified or not (detector.is_probed and self.subscriber.status.linked)

    def note_queue(self, waiting: int | None, now: float) -> None:
        booked = self.sequences
        self.queue = None if waiting is None else QueueReading(now, waiting, booked, self.routed_requests)

    def observe_counters(self, now: float) -> None:
        """KV events and engine counters count as progress, even if other replicas' requests cause them."""
        self.progress.observe((self.work_done, self.subscriber.status.batches if self.subscriber else 0), now)


@dataclass(eq=False)
class Worker:
    """One engine server, reached at one URL."""

    spec: WorkerSpec
    facts: EngineFacts = field(default_factory=lambda: EngineFacts(DEFAULT_KIND, (), ranks={}))
    ranks: list[Rank] = field(default_factory=list)
    """Empty until a probe has succeeded. `facts` means nothing before then."""
    healthy: bool = False
    """The worker has passed a probe, and nothing has since proved that it cannot serve."""
    is_dead: bool = False
    """The engine reports that it has died."""
    prober: str | None = None
    """The other process whose probes stand in for ours."""
    failed_probes: int = 0
    """Consecutive failures."""
    recovered_at: float = -math.inf
    """When the worker last passed a probe after failing one."""
    is_suspect: bool = False
    """Probes fail and no rank makes progress, so it gets only requests that no other worker can take."""
    is_shown_down: bool = False
    """Reported as down, because it is suspect or hung while another worker of its role is sound."""
    draining: bool = False
    drain_deadline: float | None = None
    """When its running requests begin to move to other workers, in Unix seconds."""
    is_unready_pod: bool = False
    outliers: OutlierDetector = field(default_factory=OutlierDetector)
    faults: Counter[str] = field(default_factory=Counter)
    """Failed attempts, by kind of fault."""
    scrapes: Scrapes = field(default_factory=Scrapes)
    handoffs: HandoffHistory = field(default_factory=HandoffHistory)
    reports_hits: bool = False
    """The worker has reported cached tokens before, so a reply that omits them means 0."""
    warnings: dict[WorkerWarning, str] = field(default_factory=dict)
    """What is wrong now, by reason."""
    added_at: int = 0
    """When the admin API added it, in Unix milliseconds. 0 if it did not."""
    resynced_at: int = 0
    """When an operator last asked for a resync, likewise."""

    def __post_init__(self) -> None:
        self.id = self.spec.id

    @property
    def engine(self) -> EngineProfile:
        return profile_of(self.facts.kind)

    @property
    def weight(self) -> float:
        return 1.0 if self.spec.weight is None else self.spec.weight

    @property
    def state(self) -> str:
        return "draining" if self.draining else "ready" if self.is_up and not self.is_shown_down else "down"

    @property
    def is_stopped(self) -> bool:
        """The worker is drained and does not answer, as is planned while its engine is replaced."""
        return self.draining and (self.failed_probes > 0 or not self.healthy)

    @property
    def alarms(self) -> dict[WorkerWarning, str]:
        """The warnings that an operator is shown."""
        return {} if self.is_stopped else self.warnings

    @property
    def is_up(self) -> bool:
        """The worker may be sent requests, if only as the last resort."""
        return self.healthy and not (self.draining or self.is_unready_pod)

    @property
    def is_trusted(self) -> bool:
        """The worker is up and not suspect."""
        return self.is_up and not self.is_suspect and not all(rank.is_suspect for rank in self.ranks)

    @property
    def is_starting(self) -> bool:
        """The worker has not been discovered yet, and its warnings are those of an engine that is loading."""
        return not self.ranks and self.warnings.keys() <= {
            WorkerWarning.UNREACHABLE,
            WorkerWarning.UNHEALTHY,
            WorkerWarning.POD_NOT_READY,
        }

    @property
    def connector(self) -> str | None:
        return roles.connector_name(self.spec, self.facts)

    @property
    def is_ejected(self) -> bool:
        return self.outliers.ejected_until is not None

    @property
    def bootstrap_port(self) -> int:
        return self.spec.bootstrap_port or self.facts.bootstrap_port or _BOOTSTRAP_PORT

    @property
    def guesses_bootstrap_port(self) -> bool:
        """The engine should have reported its bootstrap port and has not, so the default is in use."""
        can_tell = self.engine.reports_bootstrap_port and self.spec.role is Role.PREFILL
        return can_tell and not (self.spec.bootstrap_port or self.facts.bootstrap_port)

    @property
    def can_pair(self) -> bool:
        return self.spec.role is not Role.WORKER and not (self.role_problem or self.connector_problem)

    @property
    def role_problem(self) -> str | None:
        return roles.role_problem(self.spec, self.facts)

    @property
    def connector_problem(self) -> str | None:
        return roles.connector_problem(self.spec, self.facts)

    def model_names(self) -> dict[str, str | None]:
        """Each model name that the worker serves, with the LoRA adapter that the name selects."""
        names: dict[str, str | None] = dict.fromkeys(self.facts.models)
        for adapter in self.facts.adapters:
            names |= self.engine.adapter_names(adapter, self.facts.models)
        return names

    def cache_identity(self) -> str:
        """Tags the worker's blocks in Redis, so its format is fixed. Blocks with another tag are ignored."""
        facts, origin = self.facts, self.spec.pod_uid or self.added_at
        return f"{self.spec.address.url} {facts.kind} {facts.base_model} {origin} {self.resynced_at}"

    def warn(self, reason: WorkerWarning, message: str | None) -> None:
        """Set the warning of this reason, or clear it if there is no message."""
        if message is None:
            self.warnings.pop(reason, None)
            return
        message = with_advice(reason, message)
        if reason not in self.warnings:
            level = logging.INFO if self.is_stopped else logging.WARNING
            log.log(level, message, extra={"worker": self.id, "reason": reason})
        self.warnings[reason] = message
