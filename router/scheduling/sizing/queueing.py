"""Predicts the share of a demand that a number of ranks would serve late.

Counts of ranks are fractions here, so that a small change of traffic gives a small change of figure.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvrouter.router.scheduling.candidates import HOST_CREDIT
from kvrouter.router.scheduling.sizing.costs import Costs
from kvrouter.router.scheduling.sizing.demand import SHORTEST_AGE_S, Demand, Prompts
from kvrouter.router.scheduling.sizing.reuse import LONGEST_AGE_S
from kvrouter.state.load.backlog import BATCH_TOKENS

USABLE_CACHE = 0.9
"""Ranks are not filled evenly."""
# This share of requests is sent away from its prefix for the sake of load, and so copies it.
_STRAY_SHARE = 0.03
# Short prompts go first, so a busier fleet would meet the target only by starving the long ones.
_MOST_BUSY = 0.92
# Requests are drawn to their caches, so n ranks share a queue only as well as n to this power would.
_POOLING = 0.75
# The wait that matters to the target, over the wait in order of arrival. Hopeless requests go last.
_ORDERED_WAIT = 0.5
# The engines' usual limits on running requests, and on the prompt tokens of a step that also decodes.
_MOST_RUNNING = 256
_CHUNK_BESIDE_DECODING = 2048
# A target for the gap is raised to this many times a lone request's, or no fleet could meet it.
_LEAST_GAP_STEPS = 1.5


class Targets(NamedTuple):
    ttft_s: float
    gap_s: float

    def reachable_gap_s(self, costs: Costs, context: float) -> float:
        return max(self.gap_s, _LEAST_GAP_STEPS * (costs.decode_fixed + costs.decoding_s(context)))


class Cache(NamedTuple):
    """One rank's, in tokens."""

    device: float = math.inf
    all_tiers: float = math.inf


class Forecast(NamedTuple):
    late_share: float
    """Infinite if the ranks cannot keep up."""
    busy_share: float = 0.0
    """Of the ranks' time, without the fixed time of decode steps."""
    stall_factor: float = 1.0
    """A prefill on a rank that decodes costs all of its requests this many times its own time."""


def smallest(is_enough: Callable[[float], bool], low: float, high: float) -> float:
    """To within 0.5%, or `high` if nothing is enough."""
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def hit_rate(prompts: list[Prompts]) -> float:
    cached = sum([each.rate * each.cached for each in prompts])
    return cached and cached / (cached + sum([each.rate * each.missing for each in prompts]))


@dataclass
class QueueingModel:
    demand: Demand
    costs: Costs
    targets: Targets

    def prompts(self, ranks: float, cache: Cache) -> list[Prompts]:
        """The prompts, with the hits that they would get on these ranks."""
        tiers, ranks = [(1.0, cache.device)], max(1.0, ranks)
        if cache.all_tiers > cache.device:
            tiers = [(1 - HOST_CREDIT, cache.device), (HOST_CREDIT, cache.all_tiers)]
        stray, caches = _STRAY_SHARE * (1 - 1 / ranks), []
        for share, tokens in tiers:
            kept_s = self._kept_s(ranks, tokens, stray)
            caches += [(share * (1 - stray), kept_s), (share * stray, kept_s * stray / ranks)]
        return self.demand.prompts(*caches)

    def _kept_s(self, ranks: float, tokens: float, stray: float) -> float:
        """For how long LRU caches keep a prefix. Each rank also holds what its part of the strays brought."""
        footprint = self.demand.footprint

        def overflows(kept_s: float) -> bool:
            held = (1 - stray) * footprint(kept_s) + ranks * footprint(kept_s * stray / ranks)
            return held > USABLE_CACHE * ranks * tokens

        return smallest(overflows, SHORTEST_AGE_S, LONGEST_AGE_S)

    def first_tokens(self, ranks: float, prompts: list[Prompts], is_split: bool) -> Forecast:
        """As an M/G/n queue, with Sakasegawa's chance of waiting and an exponential wait."""
        costs, work, squares, slacks = self.costs, 0.0, 0.0, []
        for rate, cached, missing in prompts:
            own_s = costs.prefill_s(cached, missing)
            slack_s = self.targets.ttft_s - own_s - costs.prefill_trip
            if is_split:
                slack_s -= costs.transfer_fixed + costs.transfer_token * (cached + missing)
                # On a busy prefill rank, short prompts share the fixed time of a step.
                own_s -= costs.prefill_fixed * max(0.0, 1 - 2 * missing / BATCH_TOKENS)
            work += rate * own_s
            squares += rate * own_s * own_s
            slacks.append((rate, slack_s))
        if not 0 < (busy := work / ranks) <= _MOST_BUSY:
            return Forecast(busy and math.inf, busy)
        servers = max(1.0, ranks) ** _POOLING
        waits = busy ** (math.sqrt(2 * (servers + 1)) - 1)
        wait_s = _ORDERED_WAIT * squares / (2 * work) / (servers * (1 - busy))
        late = sum(
            [rate * (waits * math.exp(-slack_s / wait_s) if slack_s > 0 else 1) for rate, slack_s in slacks]
        )
        return Forecast(late / self.demand.rate, busy)

    def gaps(self, ranks: float, cache: Cache, prompts: list[Prompts]) -> Forecast:
        """`prompts` are those that these ranks prefill themselves, which stalls their replies."""
        costs, demand = self.costs, self.demand
        if not demand.replies:
            return Forecast(0.0)
        prefilling = squares = drawn_squares = chunks = 0.0
        for rate, cached, missing in prompts:
            own_s = costs.prefill_s(cached, missing)
            prefilling += rate * own_s / ranks
            squares += rate * own_s * own_s / ranks
            drawn_squares += rate * own_s * own_s / ranks * cached / (cached + missing)
            chunks += rate * math.ceil(missing / _CHUNK_BESIDE_DECODING) / ranks
        token_rate, empty_s = demand.rate * demand.reply_tokens / ranks, costs.decode_fixed
        decoding = token_rate * costs.decoding_s(demand.context)
        # A reply gains a token in each chunk of prefill, and in each decode step of the time that is left:
        # 1 / gap = chunks + (1 - prefilling) / step, where step = empty + decoding * gap by Little's law.
        linear = 1 - prefilling - decoding + chunks * empty_s
        root = linear + math.sqrt(linear**2 + 4 * chunks * decoding * empty_s)
        if prefilling >= 1 or root <= 0:
            return Forecast(math.inf, decoding)
        gap_s = 2 * empty_s / root
        running, step_s = token_rate * gap_s, empty_s + decoding * gap_s
        # The relative deviation of the fleet's running requests. A crowd slows the steps, and so lingers.
        swing = math.sqrt(step_s / empty_s / (running * max(1.0, ranks)))
        if running > 1 and not self._fit(running * (1 + swing), cache, gap_s / max(1.0, ranks)):
            return Forecast(math.inf, decoding)
        spare_s, crowding = self.targets.reachable_gap_s(costs, demand.context) - gap_s, 1 - empty_s / step_s
        # A stalled reply runs on, and can meet more stalls until its target. Routing steers a new prompt away
        # from a stalled rank, but a prompt is drawn there as far as it is cached.
        exposed_gap_s = gap_s + (squares and drawn_squares / squares * max(0.0, spare_s))
        late = 0.0
        for share, tokens in demand.replies:
            seconds, exposed_s = tokens * gap_s, tokens * exposed_gap_s
            delay_s = seconds * (prefilling + (1 - prefilling) * crowding)
            variance = squares * exposed_s + (seconds * crowding * swing) ** 2
            mean_s = delay_s + prefilling * (exposed_s - seconds)
            late += share * _gamma_tail(mean_s, variance, delay_s + tokens * spare_s)
        return Forecast(late, decoding, 1 + max(1.0, running) * step_s / empty_s)

    def _fit(self, running: float, cache: Cache, gap_per_rank_s: float) -> bool:
        """Whether a rank has room for so many. A prefix that recurs there within one reply is held once."""
        demand = self.demand
        if running > _MOST_RUNNING:
            return False
        if running * demand.context < cache.device:
            return True
        shared = hit_rate(demand.prompts((1, gap_per_rank_s * demand.reply_tokens)))
        return running * demand.context * (1 - shared) < cache.device


def _gamma_tail(mean: float, variance: float, bound: float) -> float:
    """The chance that a gamma variable exceeds the bound, by Wilson and Hilferty's approximation."""
    spread = variance / (9 * mean * mean)
    deviations = (math.cbrt(bound / mean) - 1 + spread) / math.sqrt(spread)
    return math.erfc(deviations / math.sqrt(2)) / 2
