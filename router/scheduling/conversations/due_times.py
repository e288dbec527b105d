"""How long a conversation waits for room. Longer waits mean fewer swaps, and more work done."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from kvrouter.router.workers.worker import Rank

# Each admission computes a whole context. Waits are long enough to keep that to this share of prefill time.
_SWAP_SHARE = 0.1
# But the first token is due within the 300 s after which clients commonly give up, or sooner in proportion
# if the target is below its default.
_MAX_WAIT_S = 280.0
_MAX_WAIT_TARGETS = _MAX_WAIT_S / 5
# Swaps are spread out so that they never take more than this share, whatever that does to the waits.
_PEAK_SWAP_SHARE = 0.7
# Where thrashing would break that limit too, waits may be this many times as long as with thrashing.
_WAIT_OVER_THRASHING = 2.5
# A tenant is owed if it has had less than this share of the greatest use, given their weights.
_OWED_BELOW = 0.5
MARGIN = 1.25
"""A prefill or a pause may take this many times as long as expected."""


@dataclass(eq=False, slots=True)
class Waiter:
    """A context that waits for room, on this replica or another. Requests that share it wait as one."""

    tokens: int
    prefill_s: float
    since: float
    priority: int
    ranks: Collection[Rank]
    """Those that could take it. Waiters with the same ranks share one object."""
    is_returning: bool = True
    """False for what may be a single request, which is no sign that conversations need the cache."""
    tenant: str | None = None
    due_at: float = math.inf
    """When it is admitted even if no room has been made."""


@dataclass(frozen=True, slots=True)
class Contention:
    """The state of a model whose conversations do not all fit."""

    short_tokens: float
    """A request that adds less than this never waits."""
    prefill_ranks: int
    thrashing_s: float
    """What each turn would take if all were let in: the time to compute every conversation's context."""
    ttft_target_s: float
    standings: Mapping[str | None, float] = field(default_factory=dict)
    """Each tenant's recent use of the fleet, as a share of the greatest. An unknown one counts as 1."""

    @property
    def max_wait_s(self) -> float:
        limit_s = min(_MAX_WAIT_S, _MAX_WAIT_TARGETS * self.ttft_target_s)
        # It rises steeply but without a jump, which would make the whole line fall due at once.
        return max(limit_s, min(_WAIT_OVER_THRASHING * self.thrashing_s, 8 * (self.thrashing_s - limit_s)))


def line_up(waiters: list[Waiter], contention: Contention) -> tuple[list[Waiter], float]:
    """Sets the due times. Returns the waiters in that order, and the longest wait.

    Tenants that are owed have a line of their own, so that the others' numbers do not lengthen their waits.
    """
    lines: tuple[list[Waiter], list[Waiter]] = [], []
    for waiter in sorted(waiters, key=lambda each: (-each.priority, each.since)):
        lines[contention.standings.get(waiter.tenant, 1.0) < _OWED_BELOW].append(waiter)
    wait_s = max([set_due_times(line, contention) for line in lines])
    return sorted(waiters, key=attrgetter("due_at")), wait_s


def set_due_times(line: list[Waiter], contention: Contention) -> float:
    """Requests that would fall due together are spread out. Returns the longest wait."""
    ranks = contention.prefill_ranks
    work_s = sum([each.prefill_s for each in line]) / ranks
    limit_s = max(contention.max_wait_s, work_s / _PEAK_SWAP_SHARE)
    wait_s, next_due_at = min(work_s / _SWAP_SHARE, limit_s), math.inf
    for waiter in reversed(line):
        own_wait_s = min(wait_s, limit_s - MARGIN * waiter.prefill_s)
        spacing_s = waiter.prefill_s / ranks / _PEAK_SWAP_SHARE
        next_due_at = waiter.due_at = min(waiter.since + own_wait_s, next_due_at - spacing_s)
    return wait_s
