"""A first guess at each split's capacity, from the workload's sizes. A good guess only saves trials."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice
from statistics import fmean

from kvrouter.router.scheduling.sizing.needs import LATE_SHARE
from kvrouter.router.virtual.planning.trial import HIGHEST_RATE, WARM_UP_SHARE, Setting, Split
from kvrouter.simulator.loadgen.summary import percentile
from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.request import Request

_SAMPLE = 2000
_SAMPLED_TURNS = 40
_PREFILL_BUSY = 0.9
_UNSPLIT_BUSY = 0.8
_CACHE_FILLED = 0.8
_CURE = "raise that, or choose a faster --profile"


class Guess:
    """Raises WorkloadError if no number of these engines could meet the targets."""

    def __init__(self, setting: Setting, engines: int) -> None:
        self._setting = setting
        profile, engine = setting.engine.profile, next(iter(setting.engine.engines().values()))
        self._cache_tokens = engine.usable_blocks * engine.block_size
        requests = list(_sample(setting))
        warm = int(WARM_UP_SHARE * len(requests))
        hits = list(_hits(requests, engines * self._cache_tokens // 2, engine.block_size))[warm:]
        best_hits = list(_hits(requests, 2**62, engine.block_size))[warm:]
        sizes = [(each.prompt_tokens, each.output_tokens) for each in requests[warm:]]
        self._check_reach(sizes, best_hits)
        self._prefill_s = fmean(
            profile.prefill_seconds(size, hit) for (size, _), hit in zip(sizes, hits, strict=True)
        )
        self._context = fmean(prompt + output / 2 for prompt, output in sizes)
        each_s = profile.batch_seconds(1, self._context)
        running = max(1, min(engine.max_running, _CACHE_FILLED * self._cache_tokens / self._context))
        step_s = min(setting.gap_target_s, profile.decode_step_s + running * each_s)
        output = fmean(output for _, output in sizes)
        self._decoding_s = output * each_s
        self._decode_rate = (
            max(1, min(running, (step_s - profile.decode_step_s) / (each_s or 1e-12))) / step_s / output
        )

    def load(self, split: Split) -> float:
        """Of the whole fleet, when a trial runs this split."""
        setting = self._setting
        if setting.has_agents:
            load = _CACHE_FILLED * sum(split) * self._cache_tokens / self._context
        elif split.prefill:
            load = min(_PREFILL_BUSY * split.prefill / self._prefill_s, split.others * self._decode_rate)
        else:
            spare = max(0.1, 1 - setting.engine.profile.decode_step_s / setting.gap_target_s)
            load = split.others * min(
                self._decode_rate, _UNSPLIT_BUSY * spare / (self._prefill_s + self._decoding_s)
            )
        return load / setting.share

    def _check_reach(self, sizes: list[tuple[int, int]], hits: list[int]) -> None:
        setting, profile = self._setting, self._setting.engine.profile

        def usual(values: list[float]) -> float:
            return percentile(sorted(values), 1 - LATE_SHARE)

        if (longest := usual([prompt + output for prompt, output in sizes])) > self._cache_tokens:
            raise WorkloadError(
                f"a tenth of the requests have {longest:,} tokens or more, and an engine's cache holds "
                f"{self._cache_tokens:,}; raise --num-blocks"
            )
        prefill_s = usual(
            [profile.prefill_seconds(size, hit) for (size, _), hit in zip(sizes, hits, strict=True)]
        )
        if prefill_s > setting.ttft_target_s:
            raise WorkloadError(
                f"a tenth of the prompts take {prefill_s:.3g} s or more to prefill even on an idle engine, "
                f"so no fleet meets --ttft-target {setting.ttft_target_s:g}; {_CURE}"
            )
        step_s = usual(
            [
                profile.decode_step_s + profile.batch_seconds(1, size) if output > 1 else 0
                for size, output in sizes
            ]
        )
        if step_s > setting.gap_target_s:
            raise WorkloadError(
                f"a tenth of the replies take {step_s:.3g} s or more for each token even on an idle engine, "
                f"so no fleet meets --gap-target {setting.gap_target_s:g}; {_CURE}"
            )


def _sample(setting: Setting) -> Iterator[Request]:
    if loops := setting.workload.loops(setting.seed)[: _SAMPLE // _SAMPLED_TURNS]:
        return chain.from_iterable(islice(each, _SAMPLED_TURNS) for each in loops)
    # A trace whose requests all have one timestamp has no rate.
    return setting.stage(min(setting.workload.mean_rate, HIGHEST_RATE), _SAMPLE).requests(setting.seed)


def _hits(requests: list[Request], capacity: int, block_size: int) -> Iterator[int]:
    """The cached tokens of each, in one LRU cache of whole segments."""
    cache: OrderedDict[int, int] = OrderedDict()
    held = 0
    for request in requests:
        prefix, cached, path = 0, 0, []
        for key, length, _ in request.segments:
            prefix = hash((prefix, key, length))
            if cache.pop(prefix, None) is None:
                held += length
            else:
                cached += length
            path.append((prefix, length))
        cache.update(reversed(path))
        while held > capacity:
            held -= cache.popitem(last=False)[1]
        yield min(cached, request.prompt_tokens - 1) // block_size * block_size
