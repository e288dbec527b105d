"""Why an attempt went to its ranks, and which ranks came second. The field names are public."""

from collections.abc import Sequence
from enum import StrEnum, auto

from msgspec import Struct

from kvrouter.router.scheduling.booking import Decision
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.workers.worker import Rank


class Why(StrEnum):
    CHEAPEST = auto()
    ONLY_CANDIDATE = auto()
    CONVERSATION_HOME = auto()
    BYPASS = auto()
    """A decode rank serves the request whole. The runner-up is the prefill rank that it has spared."""
    SPREADING = auto()
    """The policy passed over a cheaper rank, as kv_aware does to copy a popular prefix."""


class Priced(Struct, gc=False):
    id: str
    rank: int
    cached_tokens: int
    cost: float
    terms: dict[str, float]
    """Empty if no other rank could have been chosen."""


class Choice(Priced, gc=False):
    why: Why
    runner_up: Priced | None


def choices_of(decision: Decision, home: Rank | None) -> tuple[Choice, Choice | None]:
    """For prefill and decode. There is no second if one rank serves the request whole."""
    prefill, decode = decision.prefill, decision.decode
    first = _choice(prefill, decision.prefill_rivals, home)
    if prefill is not decode:
        return first, _choice(decode, decision.decode_rivals, home)
    if decision.decode_rivals and first.why is not Why.CONVERSATION_HOME:
        first.why = Why.BYPASS
    return first, None


def _choice(chosen: Candidate, rivals: Sequence[Candidate], home: Rank | None) -> Choice:
    rank, second = chosen.rank, None
    for each in rivals:
        if each is not chosen and (second is None or each.cost < second.cost):
            second = each
    if second is None:
        why, runner_up = Why.ONLY_CANDIDATE, None
    else:
        why = Why.SPREADING if second.cost < chosen.cost else Why.CHEAPEST
        runner_up = Priced(
            second.rank.worker.id, second.rank.number, second.cached_tokens, second.cost, second.terms
        )
    if rank is home:
        why = Why.CONVERSATION_HOME
    return Choice(
        rank.worker.id, rank.number, chosen.cached_tokens, chosen.cost, chosen.terms, why, runner_up
    )
