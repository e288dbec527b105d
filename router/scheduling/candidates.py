"""What a policy is given, and what it must provide."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvrouter.router.scheduling.popularity import Popularity
from kvrouter.router.scheduling.speed import SpeedModel, reference_prefill_s
from kvrouter.router.workers.worker import Rank
from kvrouter.state.ages.tracker import Evictors
from kvrouter.state.index.keys import Prompt

# The share of a block's prefill time that is saved by loading it from a lower tier.
HOST_CREDIT = 0.8
STORAGE_CREDIT = 0.5

_NO_TERMS: dict[str, float] = {}


class Candidate:
    """One rank, as it would meet one prompt."""

    __slots__ = (
        "cached_tokens",
        "cost",
        "credit",
        "held_tokens",
        "is_whole",
        "match",
        "prompt",
        "rank",
        "reference_s",
        "seen_changes",
        "terms",
    )

    def __init__(self, rank: Rank, prompt: Prompt, is_whole: bool = False) -> None:
        state = rank.state
        self.rank = rank
        self.prompt = prompt
        self.is_whole = is_whole
        """It would both prefill and decode."""
        self.match = match = state.index.match(prompt)
        provisional, recorded = state.index.provisional_tokens(prompt)
        self.held_tokens = max(match.device + match.host + match.storage, recorded)
        """Cached already, as opposed to being on its way there."""
        self.cached_tokens = max(self.held_tokens, provisional)
        weighted = match.device + HOST_CREDIT * match.host + STORAGE_CREDIT * match.storage
        self.credit = credit = max(weighted, provisional, recorded)
        """Cached tokens, with those in lower tiers counting for less."""
        self.reference_s = reference_prefill_s(credit, prompt.length - credit)
        self.seen_changes = state.load.backlog.changes
        self.cost = 0.0
        self.terms = _NO_TERMS


@dataclass(eq=False)
class ModelStats:
    """What we have learnt from one model's requests."""

    speed: SpeedModel
    popularity: Popularity = field(default_factory=Popularity)
    evictors: Evictors = field(default_factory=dict)


@dataclass(slots=True)
class SchedulingContext:
    now: float
    ttft_target_s: float
    stats: ModelStats
    utilisation: float
    replicas: int = 1
    explains: bool = False
    """Someone will read every candidate's `terms`, not only those of the chosen one."""
    age_s: float = 0.0
    """How long the request has been held."""
    held_ahead_s: dict[Rank, float] = field(default_factory=dict)
    """The work of the held requests that go before it, by the rank that they wait for."""


class Policy(Protocol):
    """Sets each candidate's `cost` and `terms`, and picks one. Explain calls it too: keep no state.

    One that sets `WEIGHS_CACHE_AND_WAIT` has requests held for it, and sees only a large fleet's shortlist.
    """

    def choose_prefill(self, candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
        """Among prefill ranks, and ranks that would serve the request whole."""

    def choose_decode(self, candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate: ...
