"""What one tier has evicted, in order: a ghost list, which shows what a larger tier would still hold."""

from operator import attrgetter
from typing import Any

from kvrouter.state.ages.runs import Cohort, Runs
from kvrouter.state.ages.tally import CAPACITY_FACTORS

_COHORTS_PER_CAPACITY = 16
_MAX_COHORTS = 256
# A run takes as much memory as some 80 keys, so many short ones are remembered less far back.
_KEYS_PER_RUN = 4
_SPARE_RUNS = 1024

_keys_of = attrgetter("keys")
_runs_of = attrgetter("runs")


class EvictionHistory:
    def __init__(self, runs: Runs[Any], level: int) -> None:
        self.newest = Cohort()
        self.room = 0
        """Keys that the newest cohort may still take."""
        self._cohorts: list[Cohort] = []
        self._capacity = 1
        self._runs = runs
        self._level = level

    def __del__(self) -> None:
        """If a rank is dropped whole, nothing else would part its cohorts from their runs."""
        for cohort in (self.newest, *self._cohorts):
            cohort.runs.clear()

    def open_cohort(self, held_keys: int) -> None:
        """Start a cohort, and drop the oldest. The most that the tier has held counts as its capacity."""
        self._capacity = capacity = max(self._capacity, held_keys)
        self._cohorts = cohorts = list(filter(_runs_of, self._cohorts))
        keys, runs = sum(map(_keys_of, cohorts)), sum(map(len, map(_runs_of, cohorts)))
        while cohorts and (
            keys - cohorts[0].keys >= (CAPACITY_FACTORS[-1] - 1) * capacity
            or runs > _SPARE_RUNS + capacity // _KEYS_PER_RUN
            or len(cohorts) >= _MAX_COHORTS
        ):
            oldest = cohorts.pop(0)
            keys, runs = keys - oldest.keys, runs - len(oldest.runs)
            for run in list(oldest.runs):
                self._runs.leave(run, self._level)
                self._runs.prune(run)
        self.newest, self.room = Cohort(), max(1, capacity // _COHORTS_PER_CAPACITY)
        cohorts.append(self.newest)

    def shares_kept(self, cohort: Cohort) -> list[float]:
        """How much of a cohort the tier would hold at each of CAPACITY_FACTORS."""
        newer = sum(map(_keys_of, self._cohorts[self._cohorts.index(cohort) + 1 :]))
        spare = [(factor - 1) * self._capacity - newer for factor in CAPACITY_FACTORS]
        return [1.0 if keys >= cohort.keys else keys / cohort.keys if keys > 0 else 0.0 for keys in spare]
