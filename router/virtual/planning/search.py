"""Brackets every split's capacity roughly, and then narrows those that could be the best."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvrouter.router.virtual.planning.guess import Guess
from kvrouter.router.virtual.planning.trial import (
    HIGHEST_RATE,
    Setting,
    Split,
    requests_to_measure,
    sustained,
)
from kvrouter.simulator.loadgen.summary import Summary
from kvrouter.simulator.workloads.parameters import WorkloadError

MOST_ENGINES = 16
"""A trial runs no more. A larger fleet is tried as a part of itself, with as large a part of the traffic."""
MOST_RANKS = 1024
LEAST_REQUESTS = 20
WORTH_SPLITTING = 1.02
"""A split that gains less than this over unsplit workers is not worth its hand-offs."""
_ROUGH = 1.25
_FINE = 1.03
_FIRST_LOAD = 0.9
# A split is given up at this share of the best one's load, or of its own guess if no split has passed.
_HOPELESS = 1 / 16
_LOADS = 1e-4, HIGHEST_RATE

_TRIAL_S = 90
_REQUESTS = 2000, 8000
_TURNS_PER_AGENT = 40
_MOST_AGENTS = 10_000


@dataclass
class Candidate:
    split: Split
    """In workers."""
    tried_as: Split
    """In simulated engines."""
    guess: float
    sustains: float = 0.0
    """The highest load that passed, in agents or else in requests per second."""
    fails_at: float = math.inf
    summary: Summary | None = None
    """Of the trial at that load."""
    trials: int = 0


class Trial(NamedTuple):
    split: Split
    load: float
    requests: int


RunTrials = Callable[[Setting, list[Trial]], Iterable[Summary | None]]


def one_by_one(setting: Setting, trials: list[Trial]) -> Iterable[Summary | None]:
    return (sustained(setting, *each) for each in trials)


class Search:
    def __init__(self, setting: Setting, workers: int, ranks: int = 1, requests: int | None = None) -> None:
        """`ranks` is for each worker, and `requests` for each full trial. Raises WorkloadError."""
        if workers * ranks > MOST_RANKS:
            raise WorkloadError(
                f"--workers times --ranks is {workers * ranks:,}, and may be at most {MOST_RANKS:,}"
            )
        self.engines = engines = min(workers * ranks, MOST_ENGINES)
        self.setting = setting = replace(setting, share=engines / (workers * ranks))
        if (length := setting.workload.length) and length < (
            least := math.ceil(LEAST_REQUESTS / setting.share)
        ):
            raise WorkloadError(
                f"the trace has {length:,} requests, and a fleet of this size needs {least:,}"
            )
        guess = Guess(setting, engines)
        prefills = {round(prefill * engines / workers) for prefill in range(workers)}
        self.candidates = []
        for prefill in prefills - {engines}:
            tried_as, whole = Split(prefill, engines - prefill), round(prefill * workers / engines)
            self.candidates.append(Candidate(Split(whole, workers - whole), tried_as, guess.load(tried_as)))
        self.candidates.sort(key=lambda each: each.split)
        self._peak = max(each.guess for each in self.candidates)
        usual = self._peak * setting.share * (_TURNS_PER_AGENT if setting.has_agents else _TRIAL_S)
        # One part of a trace can be unlike the next, so as much as possible is played.
        usual = math.inf if length else usual
        self.requests = requests or round(min(max(usual, _REQUESTS[0]), _REQUESTS[1]))
        if length:
            self.requests = min(self.requests, requests_to_measure(length * setting.share))

    @property
    def best(self) -> Candidate | None:
        best = max(self.candidates, key=_merit)
        return best if best.sustains else None

    def run(
        self, run_trials: RunTrials = one_by_one, on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        """The result does not depend on how trials are run. Progress is those done, and a guess at all."""
        while pending := self._next_round():
            trials = [Trial(each.tried_as, load, self._requests_at(load)) for each, load in pending]
            for (each, load), summary in zip(pending, run_trials(self.setting, trials), strict=True):
                each.trials += 1
                if summary:
                    each.sustains, each.summary = load, summary
                else:
                    each.fails_at = load
                if on_progress:
                    done = sum(each.trials for each in self.candidates)
                    on_progress(done, done + self._trials_left())

    def _next_round(self) -> list[tuple[Candidate, float]]:
        """The heaviest first, so that processes finish together."""
        rough = [(each, load) for each in self.candidates if (load := self._rough_load(each))]
        fine = [(each, load) for each in self.candidates if (load := self._fine_load(each))]
        return sorted(rough or fine, key=lambda each: -each[1])

    def _rough_load(self, each: Candidate) -> float | None:
        step = _ROUGH ** max(1, each.trials - 1)
        if not each.trials:
            load = _FIRST_LOAD * each.guess
        elif each.fails_at == math.inf:
            load = each.sustains * step
        elif not each.sustains:
            load = each.fails_at / step
            if each.fails_at < _HOPELESS * (self.best.sustains if self.best else each.guess):
                return None
        elif each.fails_at > 1.05 * _ROUGH * each.sustains:
            load = math.sqrt(each.sustains * each.fails_at)
        else:
            return None
        return self._untried(each, load)

    def _fine_load(self, each: Candidate) -> float | None:
        """A rival is first tried just above the best, since one failure there rules it out."""
        if not ((best := self.best) and each.sustains) or each.fails_at == math.inf:
            return None
        to_win = _merit(best) / _merit(replace(each, sustains=1.0))
        if each.fails_at <= 1.001 * _FINE * max(each.sustains, to_win):
            return None
        return self._untried(each, max(math.sqrt(each.sustains * each.fails_at), to_win * _FINE))

    def _untried(self, each: Candidate, load: float) -> float | None:
        load = min(max(load, _LOADS[0]), _LOADS[1])
        if self.setting.has_agents:
            share, (low, high) = self.setting.share, (each.sustains, each.fails_at)
            agents = min(max(round(load * share), round(low * share) + 1), high * share - 1, _MOST_AGENTS)
            load = round(agents) / share
        return load if each.sustains < load < each.fails_at else None

    def _requests_at(self, load: float) -> int:
        """A split that is far from the best needs no long trial to show it."""
        peak = self.best.sustains if self.best else _FIRST_LOAD * self._peak
        return max(min(self.requests, 500), self.requests // (1 if load > 0.7 * peak else 3))

    def _trials_left(self) -> int:
        rough = sum(max(1, 2 - each.trials) for each in self.candidates if self._rough_load(each))
        return rough + (6 if rough else 2 * sum(bool(self._fine_load(each)) for each in self.candidates))


def _merit(each: Candidate) -> float:
    return each.sustains * (1 if each.split.prefill else WORTH_SPLITTING)
