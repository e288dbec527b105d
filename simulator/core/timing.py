"""How long a step takes, and a load from a lower tier."""

from collections.abc import Iterable
from random import Random

from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.profiles import TimingProfile

KV_BYTES_PER_TOKEN = 128 * 1024


def step_seconds(profile: TimingProfile, work: Iterable[tuple[Sequence, int]], random: Random) -> float:
    """The length of a step that computes the given number of tokens of each sequence."""
    seconds, prefills = 0.0, False
    for sequence, tokens in work:
        if sequence.decoding:
            seconds += profile.batch_seconds(1, sequence.computed)
        else:
            seconds += profile.compute_seconds(tokens, sequence.computed)
            prefills = True
    return prefill_step_seconds(profile, seconds, random) if prefills else profile.decode_step_s + seconds


def prefill_step_seconds(profile: TimingProfile, work_s: float, random: Random) -> float:
    variation = profile.prefill_variation
    return (profile.prefill_step_s + work_s) * random.uniform(1 - variation, 1 + variation)


def load_seconds(tokens: int, gb_per_sec: float) -> float:
    return tokens * KV_BYTES_PER_TOKEN / (gb_per_sec * 1e9)
