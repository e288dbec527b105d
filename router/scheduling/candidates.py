"""What a policy is given, and what it must provide."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from router.scheduling.popularity import Popularity
from router.scheduling.speed import Speed, reference_prefill_s
from router.workers.worker import Rank
from state.keys import Prompt

# The share of a block's prefill time that is saved by loading it from a lower tier.
HOST_CREDIT = 0.8
STORAGE_CREDIT = 0.5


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
        "terms",
    )

    def __init__(self, rank: Rank, prompt: Prompt, is_whole: bool = False) -> None:
        self.rank = rank
        self.prompt = prompt
        self.is_whole = is_whole
        """It would both prefill and decode."""
        self.match = match = rank.state.match(prompt)
        provisional, recorded = rank.state.guessed_tokens(prompt)
        self.held_tokens = max(match.tokens, recorded)
        """Cached already, as opposed to being on its way there."""
        self.cached_tokens = max(self.held_tokens, provisional)
        weighted = match.device + HOST_CREDIT * match.host + STORAGE_CREDIT * match.storage
        self.credit = max(weighted, provisional, recorded)
        """Cached tokens, with those in lower tiers counting for less."""
        self.cost = 0.0
        self.terms: dict[str, float] = {}

    @property
    def reference_s(self) -> float:
        return reference_prefill_s(self.credit, self.prompt.length - self.credit)


@dataclass
class Traffic:
    """What we have learnt from one model's requests."""

    speed: Speed = field(default_factory=Speed)
    popularity: Popularity = field(default_factory=Popularity)


@dataclass(slots=True)
class Situation:
    now: float
    ttft_target_s: float
    traffic: Traffic


class Policy(Protocol):
    """Sets each candidate's `cost` and `terms`, and picks one. Explain calls it too: keep no state."""

    def choose_prefill(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        """Among prefill ranks, and ranks that would serve the request whole."""

    def choose_decode(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate: ...
