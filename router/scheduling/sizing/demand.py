"""A window of traffic, condensed into a few kinds of prompt and reply with their rates."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add
from typing import NamedTuple

from kvrouter.router.scheduling.sizing.traffic import PERIOD_S, Asked, Period, Unserved

# Ages are kept in half octaves, from 4 ms to over an hour.
SHORTEST_AGE_S = 2.0**-8
_LEVELS = 41
# A shorter window is used if its traffic is higher than the whole one's by more than chance would make it.
_SHORT_WINDOWS_S = 30, 60, 120, 300
_CHANCE_DEVIATIONS = 3
_LEAST_RISE = 1.05
_LEAST_REPLIES_WINDOW_S = 120


class Prompts(NamedTuple):
    rate: float
    cached: float
    missing: float


class Replies(NamedTuple):
    share: float
    tokens: float


@dataclass(slots=True)
class _Kind:
    """Prompts of about one length, with about as much of it uncached."""

    weight: float = 0.0
    cached: float = 0.0
    missing: float = 0.0
    rates: list[float] = field(default_factory=lambda: [0.0] * (_LEVELS + 1))
    """By the level of age up to which prefixes are kept. Until it is filled, the change at each level."""


class Demand:
    """Iterate `fill` to the end before use. Rates are per second."""

    def __init__(self) -> None:
        self.window_s = 0.0
        self.rate = self.unserved_rate = 0.0
        self.replies: list[Replies] = []
        self.reply_tokens = 0.0
        self.context = 0.0
        """The mean length of the context that a generated token follows."""
        self._kinds: defaultdict[tuple[int, int], _Kind] = defaultdict(_Kind)
        self._token_rates = [0.0] * (_LEVELS + 1)
        """By the level of the tokens' age. The last is for new ones."""
        self._footprints: list[float] = []

    def fill(self, periods: Sequence[Period], unserved: Sequence[Unserved]) -> Iterator[None]:
        """`periods` has the latest first."""
        totals = []
        for period in periods:
            totals.append(_totals(period))
            yield
        for each in unserved:
            if (place := max(0, int(each.ago_s // PERIOD_S) - 1)) < len(totals):
                totals[place][0] = list(map(add, totals[place][0], (each.requests, each.requests)))
        window = periods[: _periods_to_use(totals)]
        self.window_s = len(window) * PERIOD_S
        yield from self._add_prompts(
            window, [each for each in unserved if each.ago_s < self.window_s + PERIOD_S]
        )
        # Under a burst, the first replies to end are the short ones.
        yield from self._add_replies(periods[: max(len(window), _LEAST_REPLIES_WINDOW_S // PERIOD_S)])
        for kind in self._kinds.values():
            kind.rates = list(accumulate(kind.rates))
        younger, older = 0.0, sum(self._token_rates) + self.rate * self.reply_tokens
        for level, rate in enumerate(self._token_rates[:_LEVELS]):
            younger, older = younger + rate * _age_at(level - 0.5), older - rate
            self._footprints.append(younger + older * _age_at(level))

    def footprint(self, kept_s: float) -> float:
        """The distinct tokens that are used in so many seconds. So large an LRU cache keeps them so long."""
        level, part = _between_levels(kept_s)
        low, high = self._footprints[level : level + 2]
        return (low + (high - low) * (2 ** (part / 2) - 1) / (2**0.5 - 1)) * min(1, kept_s / SHORTEST_AGE_S)

    def prompts(self, *caches: tuple[float, float]) -> list[Prompts]:
        """Each of `caches` is a share of the requests, and for how long their cache keeps a prefix."""
        kinds, rates = self._kinds.values(), [0.0] * len(self._kinds)
        for share, kept_s in caches:
            if share:
                level, part = _between_levels(kept_s)
                low, high = share * (1 - part), share * part
                rates = [
                    rate + low * kind.rates[level] + high * kind.rates[level + 1]
                    for rate, kind in zip(rates, kinds, strict=True)
                ]
        return [
            Prompts(rate, kind.cached / kind.weight, kind.missing / kind.weight)
            for rate, kind in zip(rates, kinds, strict=True)
            if rate > 1e-9
        ]

    def _add_prompts(self, window: Sequence[Period], unserved: Sequence[Unserved]) -> Iterator[None]:
        """An unserved request is taken to be like the served ones of its length, or else to be all new."""
        served: defaultdict[int, float] = defaultdict(float)
        refused: Counter[int] = Counter()
        for each in unserved:
            refused[_octave(each.tokens)] += each.requests
        for period in window if refused else ():
            for asked in period.asked.items:
                served[_octave(asked.tokens)] += period.asked.weight
            yield
        self.unserved_rate = refused.total() / self.window_s
        for period in window:
            rate = period.asked.weight / self.window_s
            for asked in period.asked.items:
                size = _octave(asked.tokens)
                self._add(asked, rate * (1 + refused[size] / served[size]) if size in refused else rate)
            yield
        for each in unserved:
            if _octave(each.tokens) not in served:
                self._add(Asked(each.tokens, []), each.requests / self.window_s)

    def _add(self, asked: Asked, rate: float) -> None:
        self.rate += rate
        cached = since = 0
        for tokens, age_s in asked.reuse:
            level = min(_LEVELS, max(since, math.ceil(_level_of(age_s))))
            self._add_span(asked.tokens, cached, since, level, rate)
            self._token_rates[level] += rate * (tokens - cached)
            cached, since = tokens, level
        self._add_span(asked.tokens, cached, since, _LEVELS, rate)
        self._token_rates[_LEVELS] += rate * (asked.tokens - cached)

    def _add_span(self, tokens: int, cached: int, start: int, end: int, rate: float) -> None:
        """The prompt has so much cached if prefixes are kept up to any level from `start` to `end`."""
        if start < end:
            missing = max(1, tokens - cached)
            kind = self._kinds[_octave(tokens), int(3 * math.log2(64 + missing))]
            kind.weight += rate
            kind.cached += rate * cached
            kind.missing += rate * missing
            kind.rates[start] += rate
            kind.rates[end] -= rate

    def _add_replies(self, window: Sequence[Period]) -> Iterator[None]:
        counts: defaultdict[int, float] = defaultdict(float)
        sums: defaultdict[int, float] = defaultdict(float)
        read = 0.0
        for period in window:
            weight = period.replies.weight
            for prompt_tokens, tokens, _, _ in period.replies.items:
                counts[tokens.bit_length()] += weight
                sums[tokens.bit_length()] += weight * tokens
                read += weight * tokens * (prompt_tokens + tokens / 2)
            yield
        if generated := sum(sums.values()):
            total = sum(counts.values())
            self.replies = [Replies(counts[size] / total, sums[size] / counts[size]) for size in sums if size]
            self.reply_tokens, self.context = generated / total, read / generated


def _totals(period: Period) -> list[list[float]]:
    """The sum and the sum of squares of the requests, their new tokens, and the generated tokens."""
    new = [tokens - (reuse[-1][0] if reuse else 0) for tokens, reuse in period.asked.items]
    generated = [each.tokens for each in period.replies.items]
    return [[float(period.asked.count)] * 2] + [
        [weight * sum(values), weight**2 * sum([value * value for value in values])]
        for weight, values in ((period.asked.weight, new), (period.replies.weight, generated))
    ]


def _periods_to_use(totals: list[list[list[float]]]) -> int:
    best, best_rise = len(totals), _LEAST_RISE
    for series in zip(*totals, strict=True):
        usual = sum([total for total, _ in series]) / len(series)
        for count in (seconds // PERIOD_S for seconds in _SHORT_WINDOWS_S):
            if usual and count < len(series):
                total, squares = map(sum, zip(*series[:count], strict=True))
                if (rise := (total - _CHANCE_DEVIATIONS * math.sqrt(squares)) / count / usual) > best_rise:
                    best, best_rise = count, rise
    return best


def _octave(tokens: int) -> int:
    return round(math.log2(tokens or 1))


def _level_of(age_s: float) -> float:
    return 2 * math.log2(age_s / SHORTEST_AGE_S) if age_s > SHORTEST_AGE_S else 0.0


def _age_at(level: float) -> float:
    return SHORTEST_AGE_S * math.pow(2, level / 2)


def _between_levels(age_s: float) -> tuple[int, float]:
    level = min(_level_of(age_s), _LEVELS - 1.001)
    return int(level), level % 1
