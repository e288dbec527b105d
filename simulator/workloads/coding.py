"""Seeded conversations of coding agents, for runs that have no trace.

A long context grows by a reply and a tool's result in each turn, until the task ends or the context is full.
"""

import math
from collections.abc import Iterator
from itertools import count, islice
from random import Random

from kvrouter.simulator.workloads.trace_file import Conversation, TurnLine

_CONVERSATIONS = 256
_SYSTEM_TOKENS = 10_240
_LONGEST_PROMPT = 131_072
_LONGEST_REPLY = 16_384
_PERSON_SHARE = 0.16
# Each is the median and the sigma of a log-normal distribution.
_TURNS = 75, 0.7
_TASK_TOKENS = 15_000, 1.0
_RESULT_TOKENS = 300, 1.7
_REPLY_TOKENS = 240, 1.0
_TOOL_MS = 8_500, 0.9
_PERSON_MS = 120_000, 1.3


def coding_conversations(seed: int, block_size: int) -> tuple[Conversation, ...]:
    random, ids = Random(f"{seed}/coding"), count()
    system = list(islice(ids, _SYSTEM_TOKENS // block_size))
    return tuple(tuple(_turns(random, number, system, ids, block_size)) for number in range(_CONVERSATIONS))


def _turns(
    random: Random, number: int, system: list[int], ids: Iterator[int], block_size: int
) -> Iterator[TurnLine]:
    def draw(median: int, sigma: float) -> int:
        return math.ceil(median * random.lognormvariate(0, sigma))

    length, blocks, think_ms = min(_LONGEST_PROMPT, _SYSTEM_TOKENS + draw(*_TASK_TOKENS)), list(system), 0
    for _ in range(draw(*_TURNS)):
        if length > _LONGEST_PROMPT:
            return
        blocks += islice(ids, length // block_size - len(blocks))
        partial = [next(ids)] if length % block_size else []
        reply = min(_LONGEST_REPLY, draw(*_REPLY_TOKENS))
        yield TurnLine(length, reply, (*blocks, *partial), number, think_ms)
        length += reply + draw(*_RESULT_TOKENS)
        think_ms = draw(*(_PERSON_MS if random.random() < _PERSON_SHARE else _TOOL_MS))
