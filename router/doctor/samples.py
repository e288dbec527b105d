"""Doctor's test requests: two long prompts that share a prefix, and that no cache has seen."""

import random
import secrets
from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import NamedTuple

import msgspec

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.router.http.headers import Headers
from kvrouter.router.protocol.apis import COMPLETIONS, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.keys import Prompt, stride_of

_WORDS = "the old river ran past a small town where people sold bread and fish at night".split()  # noqa: SIM905
# The word after each is so predictable that two engines with the same KV agree on it.
_ENDINGS = (
    ". Count: one, two, three, four, five, six, seven,",
    ", and the days: Monday, Tuesday, Wednesday, Thursday,",
)
_ENDING_TOKENS = 32
_MIN_BLOCKS = 5
_SPARE_TOKENS = 64
_REPLY_TOKENS = 4
_TRIES_FOR_TOKENS = 2

ShapeOf = Callable[[Api, Body, Headers], Awaitable[RequestShape]]
"""The router's own tokenizing of a request."""


class SampleRequest(NamedTuple):
    body: Body
    shape: RequestShape
    prompt: Prompt


async def sample_requests(
    shape_of: ShapeOf, model: str, ranks: list[Rank], tokens: int
) -> list[SampleRequest]:
    """About `tokens` long, within the ranks' limits. Raises ApiError if the router would refuse them."""
    limits = [
        each for rank in ranks for each in (rank.worker.facts.max_model_len, rank.state.index.capacity_tokens)
    ]
    wanted = max(tokens, *(_MIN_BLOCKS * rank.state.index.block_size for rank in ranks))
    wanted = max(1, min([wanted, *(limit - _SPARE_TOKENS for limit in limits if limit)]))
    opening, words = secrets.token_hex(4), filler(wanted)

    async def sample_of(count: int, ending: str) -> SampleRequest:
        fields = {
            **({"model": model} if model else {}),
            "prompt": " ".join([opening, *words[:count]]) + ending,
            "max_tokens": _REPLY_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
        }
        body = Body(msgspec.json.encode(fields))
        for _ in range(_TRIES_FOR_TOKENS):  # A busy worker may miss the router's short deadline.
            shape = await shape_of(COMPLETIONS, body, [])
            if (prompt := shape.prompts.get(ranks[0].worker.facts.kind) or Prompt(b"")).tokens:
                break
        return SampleRequest(body, shape, prompt)

    # Tokenize half of the words first, to learn how many tokens a word takes.
    half = wanted // 2
    count = half * wanted // max(1, (await sample_of(half, "")).prompt.length)
    return [await sample_of(count, ending) for ending in _ENDINGS]


def filler(count: int) -> list[str]:
    """Random words, all equally frequent, so that half of them predict the token count of the whole."""
    rounds = (random.sample(_WORDS, len(_WORDS)) for _ in range(0, count, len(_WORDS)))
    return [word for each in rounds for word in each][:count]


def shared_tokens(first: Prompt, second: Prompt, served_length: int) -> int:
    if not (first.tokens and second.tokens):
        return max(0, served_length - _ENDING_TOKENS)
    pairs = zip(first.tokens, second.tokens, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) // TOKEN_BYTES


def min_cached_tokens(tokens: int, rank: Rank) -> int:
    """How many of `tokens` a working cache must hold. Some models drop the last block of a hit."""
    stride = stride_of(rank.state.index.block_size)
    return max(1, (tokens - 1) // stride - 1) * stride
