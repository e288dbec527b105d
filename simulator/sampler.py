"""The stand-in for a model: the next word is a function of the tokens before it."""

from collections.abc import Callable
from functools import cache

import xxhash

from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.tokenizer import END_TOKEN, decode, encode
from kvrouter.simulator.words import COMMON_WORDS, MULTI_BYTE_WORDS

CUE = "<|im_start|>assistant\n"


def sample_word(sequence: Sequence) -> int:
    """Pick a word. With corrupt KV it is a wrong word, which does not even start with the right one."""
    if sequence.stops_at_once:
        return END_TOKEN
    words = word_tokens()
    seed = sequence.sample if sequence.seed is None else sequence.seed
    draw = xxhash.xxh3_64_intdigest(sequence.checksum.to_bytes(4, "big"), seed=seed)
    right = words[draw % len(words)]
    if not sequence.corrupt:
        return right
    others = (words[(draw + step) % len(words)] for step in range(1, len(words)))
    return next(other for other in others if not decode([other]).startswith(decode([right])))


def reciting(script: list[int]) -> Callable[[Sequence], int]:
    """A model that says these tokens after `CUE`, and then ends. Given any other start, it says words."""
    cue = encode(CUE)

    def sample(sequence: Sequence) -> int:
        tokens = sequence.tokens
        for said in range(min(len(script), len(tokens) - len(cue)), -1, -1):
            if tokens[len(tokens) - said - len(cue) :] == cue + script[:said] and not sequence.corrupt:
                return script[said] if said < len(script) else END_TOKEN
        return sample_word(sequence)

    return sample


@cache
def word_tokens() -> list[int]:
    # A leading space keeps each word a token of its own when a reply is tokenized again.
    # Multi-byte words are repeated so that most replies hold one.
    return encode("".join(f" {word}" for word in COMMON_WORDS + MULTI_BYTE_WORDS * 6))
