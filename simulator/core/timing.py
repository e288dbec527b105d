"""How long work takes: a 32B dense model in FP8 on two H100s, estimated and never fitted to a GPU."""

from collections.abc import Iterable
from random import Random

from kvrouter.simulator.core.sequence import Sequence

STEP_SECONDS = 10e-3
TOKEN_SECONDS = 60e-6
ATTENTION_PAIR_SECONDS = 2.1e-9
CONTEXT_TOKEN_SECONDS = 26e-9
PREFILL_VARIATION = 0.1
TRANSFER_SECONDS = 5e-3
TRANSFER_TOKEN_SECONDS = 5e-6
KV_BYTES_PER_TOKEN = 128 * 1024


def step_seconds(work: Iterable[tuple[Sequence, int]], random: Random) -> float:
    """The length of a step that computes the given number of tokens of each sequence."""
    seconds, prefills = STEP_SECONDS, False
    for sequence, tokens in work:
        seconds += TOKEN_SECONDS * tokens
        if sequence.decoding:
            seconds += CONTEXT_TOKEN_SECONDS * sequence.computed
        else:
            seconds += ATTENTION_PAIR_SECONDS * tokens * (sequence.computed + tokens / 2)
            prefills = True
    return seconds * random.uniform(1 - PREFILL_VARIATION, 1 + PREFILL_VARIATION) if prefills else seconds


def transfer_seconds(tokens: int) -> float:
    return TRANSFER_SECONDS + TRANSFER_TOKEN_SECONDS * tokens


def load_seconds(tokens: int, gb_per_sec: float) -> float:
    return tokens * KV_BYTES_PER_TOKEN / (gb_per_sec * 1e9)
