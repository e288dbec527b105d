"""Two long prompts that share a prefix, and that no cache has seen."""

import random
import secrets
from itertools import takewhile
from typing import NamedTuple

import msgspec

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.router.app.router import Router
from kvrouter.router.protocol.apis import COMPLETIONS
from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.keys import Prompt, stride_of

_WORDS = "the old river ran past a small town where people sold bread and fish at night".split()  # noqa: SIM905
# Their next word is so certain that two engines with the same KV agree on it.
_ENDINGS = (
    ". Count: one, two, three, four, five, six, seven,",
    ", and the days: Monday, Tuesday, Wednesday, Thursday,",
)
_ENDING_TOKENS = 32
_MIN_BLOCKS = 5
_SPARE_TOKENS = 64
_REPLY_TOKENS = 4
_TRIES_FOR_TOKENS = 2


class Question(NamedTuple):
    body: Body
    job: RequestShape
    prompt: Prompt


async def questions(router: Router, model: str, ranks: list[Rank], tokens: int) -> list[Question]:
    """About `tokens` long, or as the ranks' blocks and context demand. Raises ApiError as a request would."""
    limits = [
        each for rank in ranks for each in (rank.worker.facts.max_model_len, rank.state.index.capacity_tokens)
    ]
    wanted = max(tokens, *(_MIN_BLOCKS * rank.state.index.block_size for rank in ranks))
    wanted = max(1, min([wanted, *(limit - _SPARE_TOKENS for limit in limits if limit)]))
    opening, words = secrets.token_hex(4), filler(wanted)

    async def ask(count: int, ending: str) -> Question:
        fields = {
            **({"model": model} if model else {}),
            "prompt": " ".join([opening, *words[:count]]) + ending,
            "max_tokens": _REPLY_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
        }
        body = Body(msgspec.json.encode(fields))
        for _ in range(_TRIES_FOR_TOKENS):  # A busy worker may miss the router's short deadline.
            job = await router.job_for(COMPLETIONS, body, [])
            if (prompt := job.prompts.get(ranks[0].worker.facts.kind) or Prompt(b"")).tokens:
                break
        return Question(body, job, prompt)

    # Half of them fit any context, and show how many tokens a word takes.
    half = wanted // 2
    count = half * wanted // max(1, (await ask(half, "")).prompt.length)
    return [await ask(count, ending) for ending in _ENDINGS]


def filler(count: int) -> list[str]:
    """Each word is as frequent as the next, so that the first half tells how many tokens the whole takes."""
    rounds = (random.sample(_WORDS, len(_WORDS)) for _ in range(0, count, len(_WORDS)))
    return [word for each in rounds for word in each][:count]


def shared_tokens(first: Prompt, second: Prompt, served_length: int) -> int:
    if not (first.tokens and second.tokens):
        return max(0, served_length - _ENDING_TOKENS)
    pairs = zip(first.tokens, second.tokens, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) // TOKEN_BYTES


def enough(tokens: int, rank: Rank) -> int:
    """The least of so many tokens that a working cache holds. Some models drop a hit's last block."""
    stride = stride_of(rank.state.index.block_size)
    return max(1, (tokens - 1) // stride - 1) * stride
