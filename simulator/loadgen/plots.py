"""The report's plots, as coordinates for its template to draw."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from kvrouter.simulator.loadgen.agent_summary import AgentSummary
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.loadgen.results import Run, is_sweep, titles
from kvrouter.simulator.loadgen.summary import hit_rate, percentile, split_warm_up

LEFT, RIGHT, TOP, BOTTOM = 70, 500, 16, 236
_CURVE_POINTS = 200
_SLICES = 40
_LEAST_PER_SLICE = 10
_SHORTEST_S = 1e-5

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    label: Callable[[float], str]
    scale: Callable[[float], float] = float

    def share(self, value: float) -> float:
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        return (self.scale(max(value, self.ticks[0])) - low) / (high - low)


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    lines: list[Points]
    """One for each of the report's `line_names`."""
    x_target: float | None = None
    y_target: float | None = None
    has_dots: bool = False

    def across(self, value: float) -> float:
        return round(LEFT + self.x.share(value) * (RIGHT - LEFT), 1)

    def down(self, value: float) -> float:
        return round(BOTTOM - self.y.share(value) * (BOTTOM - TOP), 1)


def line_names(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(run.label for run in runs)) if is_sweep(runs) else titles(runs)


def plots(runs: Sequence[Run]) -> Iterator[Plot]:
    """The plots for which at least one run has data."""
    if is_sweep(runs) or any(len(run.agent_summaries) > 1 for run in runs):
        yield from _against_agents(runs)
    if not is_sweep(runs):
        yield from _within_runs(runs)


def _against_agents(runs: Sequence[Run]) -> Iterator[Plot]:
    names = [run.label for run in runs] if is_sweep(runs) else titles(runs)
    summaries: dict[str, list[AgentSummary]] = {name: [] for name in names}
    for name, run in zip(names, runs, strict=True):
        summaries[name] += run.agent_summaries
    for title, field, y_title in (
        ("Throughput against agents", "turns_per_s", "Turns per second"),
        ("Hit rate against agents", "hit_rate", "Prompt tokens cached"),
        ("Time per turn against agents", "mean_turn_s", "Mean seconds"),
        ("Worst wait against agents", "worst_wait_s", "Longest seconds to a first token"),
    ):
        lines = [
            sorted((float(each.agents), y) for each in own if (y := getattr(each, field)) is not None)
            for own in summaries.values()
        ]
        if any(lines):
            counts, values = zip(*(point for line in lines for point in line), strict=True)
            y_axis = _share_axis(y_title) if field == "hit_rate" else _linear_axis(y_title, max(values))
            yield Plot(title, _linear_axis("Agents", max(6, *counts)), y_axis, lines, has_dots=True)


def _within_runs(runs: Sequence[Run]) -> Iterator[Plot]:
    method = runs[0].method
    yield from _distribution("Time to first token", runs, lambda each: each.ttft_s, method.ttft_target_s)
    yield from _distribution("Mean token gap", runs, lambda each: each.token_gap_s, method.gap_target_s)
    if any(lines := [_over_time(run, _p90_ttft) for run in runs]):
        times = _time_axis("TTFT p90", [method.ttft_target_s, *(y for line in lines for _, y in line)])
        yield Plot("TTFT as the run goes on", _run_axis(lines), times, lines, y_target=method.ttft_target_s)
    if any(lines := [_over_time(run, hit_rate) for run in runs]):
        yield Plot(
            "Hit rate as the run goes on", _run_axis(lines), _share_axis("Prompt tokens cached"), lines
        )


def _distribution(
    title: str, runs: Sequence[Run], measure: Callable[[Outcome], float | None], target: float
) -> Iterator[Plot]:
    lines = []
    for run in runs:
        _, measured = split_warm_up(run.outcomes, run.method.warm_up_share)
        values = sorted(value for each in measured if each.completed and (value := measure(each)) is not None)
        steps = range(_CURVE_POINTS + 1) if values else ()
        lines.append([(percentile(values, step / _CURVE_POINTS), step / _CURVE_POINTS) for step in steps])
    if any(lines):
        times = _time_axis(title, [target, *(x for line in lines for x, _ in line)])
        yield Plot(title, times, _share_axis("Completed requests"), lines, x_target=target)


def _over_time(run: Run, measure: Callable[[list[Outcome]], float | None]) -> Points:
    done = [each for each in run.outcomes if each.completed]
    count = min(_SLICES, max(2, len(done) // _LEAST_PER_SLICE), len(done))
    slices = [done[len(done) * at // count : len(done) * (at + 1) // count] for at in range(count)]
    points = [(fmean(each.sent_s for each in part), measure(part)) for part in slices]
    return [(x, y) for x, y in points if y is not None]


def _p90_ttft(outcomes: list[Outcome]) -> float:
    return percentile(sorted(each.ttft_s or 0.0 for each in outcomes), 0.9)


def _share_axis(title: str) -> Axis:
    return Axis(title, [0, 0.25, 0.5, 0.75, 1], "{:.0%}".format)


def _time_axis(title: str, values: list[float]) -> Axis:
    """Logarithmic, with ticks at 1, 2 and 5 where they fit."""
    low = max(_SHORTEST_S, min(values))
    high = max(*values, low * 1.5)
    steps = (1, 2, 5) if high / low < 200 else (1,)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [step * 10.0**power for power in powers for step in steps]
    first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
    return Axis(title, [tick for tick in ticks if first <= tick <= last], _time_label, math.log10)


def _time_label(value: float) -> str:
    return f"{value * 1000:g} ms" if value < 1 else f"{value:,g} s"


def _run_axis(lines: list[Points]) -> Axis:
    return _linear_axis("Seconds into the run, warm-up included", max(x for line in lines for x, _ in line))


def _linear_axis(title: str, high: float) -> Axis:
    high = max(_SHORTEST_S, high)
    unit = 10.0 ** math.floor(math.log10(high / 6))
    step = next(step * unit for step in (1, 2, 5, 10) if high / (step * unit) <= 6)
    ticks = [step * at for at in range(math.ceil(high / step) + 1)]
    return Axis(title, ticks, "{:,g}".format)
