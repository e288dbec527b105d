"""The interface of a policy: the candidates and the scheduling context that it is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvrouter.router.scheduling.popularity import PrefixPopularity
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.workers.worker import Rank
from kvrouter.state.ages.evictors import Evictors
from kvrouter.state.ages.tracker import AgeTracker
from kvrouter.state.index.keys import Prompt

# The share of a block's prefill time that is saved by loading it from a lower tier.
HOST_CREDIT = 0.8
STORAGE_CREDIT = 0.5

_NO_TERMS: dict[str, float] = {}


class Candidate:
    """One rank for one prompt: how much of the prompt it has cached, and what the policy charges for it."""

    __slots__ = (
        "backlog_version",
        "cached_tokens",
        "cost",
        "credit",
        "is_whole",
        "match",
        "prompt",
        "rank",
        "stored_tokens",
        "terms",
    )

    def __init__(self, rank: Rank, prompt: Prompt, is_whole: bool = False) -> None:
        state = rank.state
        self.rank = rank
        self.prompt = prompt
        self.is_whole = is_whole
        """This rank would both prefill and decode."""
        self.match = match = state.index.match(prompt)
        provisional, recorded = state.index.provisional_tokens(prompt)
        self.stored_tokens = stored = max(match.device + match.host + match.storage, recorded)
        """Leading tokens that are in some tier of the cache now."""
        self.cached_tokens = max(stored, provisional)
        """The same, counting also the prompts that were just sent here and are not yet stored."""
        weighted = match.device + HOST_CREDIT * match.host + STORAGE_CREDIT * match.storage
        self.credit = max(weighted, provisional, recorded)
        """Cached tokens, with those in lower tiers counting for less."""
        self.backlog_version = state.load.backlog.changes
        self.cost = 0.0
        self.terms = _NO_TERMS
        """The parts of `cost` by name, as /admin/explain shows them."""

    def prefill_s(self, speed: SpeedModel) -> float:
        return speed.scale_of(self.rank) * speed.prefill_s(self.credit, self.prompt.length - self.credit)


@dataclass(eq=False)
class ModelStats:
    """What has been learnt from one base model's requests."""

    speed: SpeedModel
    popularity: PrefixPopularity = field(default_factory=PrefixPopularity)
    evictors: Evictors[AgeTracker] = field(default_factory=Evictors)
    """Shared by the model's ranks, so that each learns when a block that it evicted is asked of another."""


@dataclass(slots=True)
class SchedulingContext:
    """What a decision depends on, besides the request and the state of its candidate ranks."""

    now: float
    ttft_target_s: float
    stats: ModelStats
    utilisation: float
    """Of the ranks that could prefill the request, from 0 to 1."""
    replicas: int = 1
    explains: bool = False
    """For /admin/explain: every candidate's `terms` will be read, and not only the chosen one's."""
    waited_s: float = 0.0
    """How long the request has been held."""
    held_ahead_s: dict[Rank, float] = field(default_factory=dict)
    """The prefill time of the requests ahead of it in the queue, by the rank that they wait for."""
    compared: Sequence[Candidate] = ()
    """The candidates of the latest choice of a first leg."""

    def prefill_s(self, candidate: Candidate) -> float:
        return candidate.prefill_s(self.stats.speed)


class Policy(Protocol):
    """Sets each candidate's `cost` and `terms`, and picks one.

    A policy must keep no state, since /admin/explain calls it too. If it sets `WEIGHS_CACHE_AND_WAIT`,
    requests are held until its choice is about to be free, and a large fleet is cut down to a shortlist.
    """

    def choose_prefill(self, candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
        """Among prefill ranks, and ranks that would serve the request whole."""

    def choose_decode(self, candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate: ...
