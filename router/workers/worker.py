"""A worker and its ranks, as the scheduler and the admin API see them."""

import logging
from dataclasses import dataclass, field

from events.subscriber import Subscriber
from events.types import EngineKind
from router.config.worker_spec import WorkerSpec
from router.workers.facts import EngineFacts
from state.rank import RankState
from state.store import RankId

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Rank:
    worker: "Worker"
    number: int
    state: RankState
    pin: int | None = None
    """The value of the header that sends a request to this rank. None if the worker has no other."""
    subscriber: Subscriber | None = None
    routed_requests: int = 0
    last_turn: int = 0
    """The number of the last booking that used it."""

    @property
    def id(self) -> RankId:
        return RankId(self.worker.id, self.number)


@dataclass(eq=False)
class Worker:
    spec: WorkerSpec
    facts: EngineFacts = field(default_factory=lambda: EngineFacts(EngineKind.VLLM, (), ranks={}))
    ranks: list[Rank] = field(default_factory=list)
    """Empty until a probe has succeeded. `facts` means nothing before then."""
    healthy: bool = False
    draining: bool = False
    warnings: dict[str, str] = field(default_factory=dict)
    """What is wrong now, by reason."""
    added_at: int = 0
    """When the admin API added it, in Unix milliseconds. 0 if it did not."""
    resynced_at: int = 0

    def __post_init__(self) -> None:
        self.id = self.spec.id

    @property
    def state(self) -> str:
        return "draining" if self.draining else "ready" if self.healthy else "down"

    @property
    def connector(self) -> str:
        return self.spec.connector or ("sglang" if self.facts.kind is EngineKind.SGLANG else "nixl")

    def cache_identity(self) -> str:
        """Blocks stored under another value are not this worker's. It is part of the Redis format."""
        facts = self.facts
        return f"{self.spec.address.url} {facts.kind} {facts.base_model} {self.added_at} {self.resynced_at}"

    def warn(self, reason: str, message: str | None) -> None:
        """Set the warning of this reason, or lift it if there is no message."""
        if message is None:
            self.warnings.pop(reason, None)
            return
        if reason not in self.warnings:
            log.warning(message, extra={"worker": self.id, "reason": reason})
        self.warnings[reason] = message
