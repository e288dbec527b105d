"""The stand-in for a model: the next word is a function of the tokens before it."""

from functools import cache

import xxhash

from simulator.core.sequence import Sequence
from simulator.tokenizer import END_TOKEN, encode
from simulator.words import COMMON_WORDS, MULTI_BYTE_WORDS


def sample_word(sequence: Sequence) -> int:
    """Pick a word. Corrupt KV always picks another one than sound KV would."""
    if sequence.stops_at_once:
        return END_TOKEN
    words = word_tokens()
    draw = xxhash.xxh3_64_intdigest(sequence.checksum.to_bytes(4, "big"), seed=sequence.sample)
    return words[(draw + sequence.corrupt) % len(words)]


@cache
def word_tokens() -> list[int]:
    # A leading space keeps each word a token of its own when a reply is tokenized again.
    # Multi-byte words are repeated so that most replies hold one.
    return encode("".join(f" {word}" for word in COMMON_WORDS + MULTI_BYTE_WORDS * 6))
