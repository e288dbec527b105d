"""Batches that are taken together leave the sink and the stream as they would one at a time."""

import random

from kvrouter.events.stream import OrderedStream
from kvrouter.events.time_slicer import TimeSlicer
from tests.support.publisher import payload, removed, stored
from tests.support.ranks import new_rank

_MAX_BATCH_BYTES = 500


def mishandled_batches(chance):
    """Some are lost, repeated, corrupt or too large, and the engine sometimes restarts."""
    batches, seq = [], 0
    for number in range(1, 200):
        data = payload(stored([number], [number] * 4, chance.choice([None, number - 1])), removed(number - 9))
        fate = chance.randrange(60)
        data = {0: data[:-3], 1: payload(removed(*range(_MAX_BATCH_BYTES)))}.get(fate, data)
        seq = {2: seq + 1, 3: 0}.get(fate, seq)
        batches.append((seq, data))
        seq += 1
        if fate == 4:
            batches += batches[-2:]
    return batches


class Following:
    def __init__(self):
        self.rank = new_rank()
        self.stream = OrderedStream("rank", self.rank, None, TimeSlicer(), _MAX_BATCH_BYTES)

    def state(self):
        status, sequence = self.stream.status, self.stream.sequence
        counts = status.batches, status.gaps, status.resets, status.skipped
        return self.rank.index.blocks.device, counts, sequence.last, sequence.since, sequence.digests


async def test_any_grouping_of_batches_ends_alike():
    for seed in range(10):
        chance, together, singly = random.Random(seed), Following(), Following()
        batches = mishandled_batches(chance)
        while group := batches[: chance.randint(1, 12)]:
            del batches[: len(group)]
            await together.stream.receive(group)
            for batch in group:
                await singly.stream.receive([batch])
            assert together.state() == singly.state(), seed
        assert singly.stream.status.resets
