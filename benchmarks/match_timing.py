"""From a list of token ids to every rank's overlap: our index, or Dynamo's RadixTree.

Each runs in a process of its own, and times a round for every line on its stdin.
"""

import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack

from benchmarks.peers import DYNAMO_PYTHON

_BLOCK_SIZE = 16
_BLOCKS = 512
_RANKS = 64
_PROMPTS = 8
_ROUNDS = 15
_PASSES = 20

# How many leading blocks of a prompt a rank holds.
_SHAPES = {
    "each holds all": lambda chance: _BLOCKS,
    "each holds a system prompt and a tenth hold more": lambda chance: (
        chance.randint(64, _BLOCKS) if chance.random() < 0.1 else 64
    ),
    "each holds a random part": lambda chance: chance.randint(1, _BLOCKS),
}


class Ours:
    def __init__(self):
        from kvrouter.events.types import pack_tokens
        from kvrouter.state.index.keys import Prompt
        from tests.support.ranks import new_rank

        self._ranks, self._prompt, self._pack = [new_rank() for _ in range(_RANKS)], Prompt, pack_tokens

    def store(self, rank, hashes, token_ids):
        from tests.support.publisher import stored
        from tests.support.ranks import feed

        feed(self._ranks[rank], stored(hashes, token_ids, block_size=_BLOCK_SIZE))

    def match(self, token_ids):
        prompt = self._prompt(self._pack(token_ids))
        return [rank.index.match(prompt) for rank in self._ranks]

    def depths(self, matches):
        return [match.tokens // _BLOCK_SIZE for match in matches]


class Dynamo:
    def __init__(self):
        from dynamo._core import RadixTree, compute_block_hash_for_seq

        self._tree, self._hash, self._events = RadixTree(), compute_block_hash_for_seq, 0

    def store(self, rank, hashes, token_ids):
        pairs = zip(hashes, self._hash(token_ids, _BLOCK_SIZE), strict=True)
        blocks = [{"block_hash": theirs, "tokens_hash": local} for theirs, local in pairs]
        self._events += 1
        event = {"event_id": self._events, "data": {"stored": {"parent_hash": None, "blocks": blocks}}}
        self._tree.apply_event(rank, json.dumps(event).encode())

    def match(self, token_ids):
        return self._tree.find_matches(self._hash(token_ids, _BLOCK_SIZE)).scores

    def depths(self, scores):
        return [scores[rank, 0] for rank in range(_RANKS)]


def time_rounds(index, shape):
    chance, prompts = random.Random(0), []
    for _ in range(_PROMPTS):
        # One token more, since an engine always computes the last.
        token_ids = chance.choices(range(150_000), k=_BLOCKS * _BLOCK_SIZE + 1)
        hashes = [chance.getrandbits(64) for _ in range(_BLOCKS)]
        depths = [_SHAPES[shape](chance) for _ in range(_RANKS)]
        for rank, depth in enumerate(depths):
            index.store(rank, hashes[:depth], token_ids[: depth * _BLOCK_SIZE])
        if index.depths(index.match(token_ids)) != depths:
            sys.exit(f"{type(index).__name__} did not find the blocks that it was given.")
        prompts.append(token_ids)
    for _ in sys.stdin:
        before = time.process_time()
        for token_ids in prompts * _PASSES:
            index.match(token_ids)
        print((time.process_time() - before) / (_PROMPTS * _PASSES) * 1e6, flush=True)


def compare():
    """For each shape, a label and pairs of CPU µs: ours, then Dynamo's."""
    for shape in _SHAPES:
        with ExitStack() as stack:
            sides = [
                stack.enter_context(_start(python, name, shape))
                for python, name in [(sys.executable, "ours"), (DYNAMO_PYTHON, "dynamo")]
            ]
            pairs = [[_round(side) for side in sides] for _ in range(_ROUNDS)]
        yield f"Hashing and matching {_BLOCKS} blocks over {_RANKS} ranks, {shape}, µs", pairs


def _start(python, *arguments):
    command = [python, "-m", __name__, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def _round(side):
    side.stdin.write(b"\n")
    return float(side.stdout.readline() or sys.exit("A timing process has ended early."))


if __name__ == "__main__":
    time_rounds({"ours": Ours, "dynamo": Dynamo}[sys.argv[1]](), sys.argv[2])
