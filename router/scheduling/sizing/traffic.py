"""What has lately been asked of one model, through any replica.

Replicas share their bookings, so each sees all that is served. They tell each other of what is not.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import starmap
from random import Random
from typing import Generic, NamedTuple, TypeVar

from kvrouter.router.scheduling.sizing.reuse import LONGEST_AGE_S, STEP_TOKENS, Reuse, ReuseAges
from kvrouter.state.index.keys import stride_of
from kvrouter.state.load.ledger import Entry

PERIOD_S = 10
WINDOW_S = 600
# At first every prefix looks new.
_WARM_UP_S = 120
_SAMPLES_PER_PERIOD = 128
_MAX_MAY_RETRY = 2**15
_FORGOTTEN_PER_PERIOD = 4096

Item = TypeVar("Item")
PromptId = tuple[int, int]
"""A prompt's last key and its length."""
_Group = tuple[int, int]
"""A period's number, and a prompt's length in half octaves."""


class Asked(NamedTuple):
    tokens: int
    reuse: Reuse


class Reply(NamedTuple):
    prompt_tokens: int
    tokens: int
    first_s: float
    """From its arrival to its first token, or to the whole reply if that is not streamed."""
    rest_s: float


class Unserved(NamedTuple):
    """Requests that still wait, were shed, or whose clients gave up. Part of the Redis format."""

    ago_s: float
    tokens: int
    requests: int


class Sample(Generic[Item]):
    """A count, and a uniform sample of what was counted."""

    def __init__(self, random: Random) -> None:
        self.count = 0
        self.items: list[Item] = []
        self._random = random.random

    def add(self, item: Item) -> None:
        self.count += 1
        if self.count <= _SAMPLES_PER_PERIOD:
            self.items.append(item)
        elif (place := int(self._random() * self.count)) < _SAMPLES_PER_PERIOD:
            self.items[place] = item

    @property
    def weight(self) -> float:
        return self.count / (len(self.items) or 1)


@dataclass(slots=True)
class Period:
    asked: Sample[Asked]
    """By the time of arrival."""
    replies: Sample[Reply]
    """By the time of their end."""
    prefills: Sample[Reply]
    """Legs that generate nothing: those of prefill ranks, and embeddings."""


@dataclass
class Traffic:
    since: float
    """When we began to see all of the traffic."""
    follows_prefixes: bool = True
    """False if requests are not routed to their prefixes. The hits that they get are then taken as given."""
    _periods: dict[int, Period] = field(default_factory=dict)
    _ages: ReuseAges = field(default_factory=ReuseAges)
    _times: dict[Entry, tuple[float, float]] = field(default_factory=dict)
    """Of each open leg's arrival and first token."""
    _turned_away: Counter[_Group] = field(default_factory=Counter)
    _may_retry: OrderedDict[PromptId, _Group] = field(default_factory=OrderedDict)
    _random: Random = field(default_factory=lambda: Random(0))

    def opened(self, entry: Entry, now: float) -> None:
        arrived_at = now - entry.held_s
        self._times[entry] = arrived_at, now
        if entry.prefill is None:
            return
        if self._may_retry:
            self._take_back(prompt_id(entry.keys, entry.prompt_tokens))
        cached = entry.prefill.cached_tokens
        if self.follows_prefixes:
            reuse = self._ages.visit(entry.keys, stride_of(entry.block_size), now)
            known, age_s = reuse[-1] if reuse else (0, 0.0)
            if cached > known:
                # A little more is the end of that prefix, or its reply. Much more was cached before our time.
                is_same = cached - known < max(STEP_TOKENS, known)
                reuse.append((cached, age_s if is_same else now - self.since))
        else:
            reuse = [(cached, 0.0)]
        self._period(arrived_at).asked.add(Asked(entry.prompt_tokens, reuse))

    def prefilled(self, entry: Entry, now: float) -> None:
        if times := self._times.get(entry):
            self._times[entry] = times[0], now

    def closed(self, entry: Entry, now: float) -> None:
        if (times := self._times.pop(entry, None)) is None or not entry.is_prefilled:
            return
        (arrived_at, began_at), period = times, self._period(now)
        generated = entry.own_tokens + len(entry.keys) * stride_of(entry.block_size) - entry.prompt_tokens
        legs = period.prefills if entry.is_first_leg and not generated else period.replies
        legs.add(Reply(entry.prompt_tokens, generated, began_at - arrived_at, now - began_at))

    def turned_away(self, prompt: PromptId, arrived_at: float) -> None:
        """A client that tries again is counted once, and not here if it is served in the end."""
        self._take_back(prompt)
        group = self._may_retry[prompt] = _group_of(prompt[1], arrived_at)
        self._turned_away[group] += 1
        if len(self._may_retry) > _MAX_MAY_RETRY:
            self._may_retry.popitem(last=False)

    def unserved(self, waiting: Iterable[tuple[int, float]], now: float) -> list[Unserved]:
        """Of this replica. `waiting` has the length and the arrival of each request that it holds."""
        counts = self._turned_away + Counter(starmap(_group_of, waiting))
        return [
            Unserved(now - (period + 0.5) * PERIOD_S, round(2 ** (size / 2)), requests)
            for (period, size), requests in counts.items()
        ]

    def periods(self, now: float) -> list[Period]:
        """The whole periods of the window, the latest first. Our first ones are left out when we can."""
        start = max(self.since, min(self.since + _WARM_UP_S, now - _WARM_UP_S / 2), now - WINDOW_S - PERIOD_S)
        numbers = range(math.ceil(start / PERIOD_S), int(now // PERIOD_S))
        return [self._period(number * PERIOD_S) for number in reversed(numbers)]

    def forget_old(self, now: float) -> None:
        cutoff = now - WINDOW_S - 2 * PERIOD_S
        self._periods = {
            number: each for number, each in self._periods.items() if number * PERIOD_S >= cutoff
        }
        self._ages.forget_before(now - LONGEST_AGE_S, _FORGOTTEN_PER_PERIOD)
        self._turned_away = Counter(
            {group: count for group, count in self._turned_away.items() if group[0] * PERIOD_S >= cutoff}
        )
        if not self._turned_away:
            self._may_retry.clear()

    def _take_back(self, prompt: PromptId) -> None:
        if (group := self._may_retry.pop(prompt, None)) and group in self._turned_away:
            self._turned_away[group] -= 1

    def _period(self, moment: float) -> Period:
        if (period := self._periods.get(number := int(moment // PERIOD_S))) is None:
            random = self._random
            period = self._periods[number] = Period(Sample(random), Sample(random), Sample(random))
        return period


def prompt_id(keys: list[int], tokens: int) -> PromptId:
    return keys[-1] if keys else 0, tokens


def _group_of(tokens: int, arrived_at: float) -> _Group:
    return int(arrived_at // PERIOD_S), round(2 * math.log2(tokens or 1))
