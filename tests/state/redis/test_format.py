"""tests/data/redis-v1.json was written by the first release with format v1. Every release must open it whole.

Never regenerate it. A new format gets a sample of its own, and a migration that passes these tests.
"""

import asyncio
import base64
import json
import time
from contextlib import AsyncExitStack

import pytest

from kvrouter.events.sockets import EventSource, new_context
from kvrouter.events.subscriber import Subscriber
from kvrouter.events.types import Tier
from kvrouter.router.config.worker_spec import parse_spec
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.workers.worker import Worker
from kvrouter.state.redis.address import RedisAddress
from kvrouter.state.redis.archive import part_place
from kvrouter.state.redis.checkpoint import Blocks
from kvrouter.state.redis.records import encode_record
from kvrouter.state.redis.store import RedisStore
from kvrouter.state.store import RankId
from tests.support.publisher import removed, stored
from tests.support.ranks import held, new_rank, prompt
from tests.support.recordings import DATA
from tests.support.rig import tokens, warm
from tests.support.waiting import eventually

PREFIX = "kvrouter:v1:default:"
START_TIME = 1_700_000_000.25


class Opened:
    """A store that follows one of the sample's workers, whose engine is still in the same incarnation."""

    @classmethod
    async def start(cls, rig, redis, name):
        self, kind = cls(), "sglang" if name == "pages" else "vllm"
        stack = await rig.stack.enter_async_context(AsyncExitStack())
        self.stop, self._id, self.rank = stack.aclose, RankId(name, 0), new_rank(kind)
        self.publisher, context = rig.publisher(), new_context()
        self.store = RedisStore(RedisAddress.parse(redis.url), "default")
        worker = Worker(parse_spec({"url": f"{name}:8000"}, None, "--worker"), EngineFacts(kind, ("model",)))
        subscriber = Subscriber(
            context,
            self.store.slicer,
            EventSource(self.publisher.endpoint),
            self.rank,
            lambda: subscriber.engine_answered(START_TIME, time.monotonic() + 1e-6),
        )
        self.stream = subscriber.stream
        self.store.open(self._id, self.rank)
        following = asyncio.create_task(self.store.follow(self._id, subscriber, worker.cache_identity))
        stack.callback(context.destroy)
        stack.push_async_callback(self.store.close)
        stack.push_async_callback(asyncio.wait, [following])
        stack.callback(following.cancel)
        await eventually(lambda: subscriber.status.joined)
        return self

    @property
    def status(self):
        return self.store.rank_status(self._id)

    async def send(self, *events):
        await self.publisher.subscribed()
        self.publisher.next_seq = self.stream.sequence.last + 1
        seq = self.publisher.send(*events)
        await eventually(lambda: self.stream.sequence.last == seq)


@pytest.fixture
async def sample(redis):
    return await store_sample(redis)


async def store_sample(redis):
    content = json.loads((DATA / "redis-v1.json").read_text())
    for key, stored_value in content["keys"].items():
        [(kind, value)] = stored_value.items()
        if kind == "string":
            await redis.call("SET", key, base64.b64decode(value))
        elif kind == "list":
            await redis.call("RPUSH", key, *map(base64.b64decode, value))
        elif kind == "hash":
            await redis.call("HSET", key, *(each for pair in value.items() for each in pair))
        else:
            for entry_id, record in value.items():
                await redis.call("XADD", key, entry_id, "c", base64.b64decode(record))
    return content


async def test_the_samples_blocks_open_whole(rig, redis, sample):
    opened = await Opened.start(rig, redis, "tiers")
    rank = opened.rank
    assert opened.status.restores == {"restored": 1}
    assert {tier: set(table.keys) for tier, table in rank.index.blocks.tiers.items()} == {
        Tier.DEVICE: {1, 2, 3, 4, 9, 11, 12, 21, 23, 33, 42, 53},
        Tier.HOST: {2**64 - 5},
        Tier.STORAGE: {3, 41},
    }
    assert (rank.index.block_size, rank.index.geometry.group, set(rank.load.ledger.announced)) == (
        4,
        1,
        {3, 4, 9, 33},
    )
    assert held(rank, range(16)) == (16, 0, 0)
    assert held(rank, range(8), adapter="sql", salt="tenant") == (8, 0, 0)
    assert held(rank, range(100, 112)) == (4, 0, 0)  # Its second block is a hole.
    assert [held(rank, range(start, start + 12)) for start in (200, 400)] == [(12, 0, 0)] * 2  # Anchored.
    assert held(rank, range(300, 308)) == (4, 0, 4)

    await opened.send(removed(1, 2, 3), stored([34], [7] * 4, parent=32))
    assert held(rank, range(16)) == (8, 8, 0)  # Block 3 had two copies.
    assert held(rank, [*range(200, 208), 7, 7, 7, 7]) == (12, 0, 0)
    assert [table.unremoved is not None for table in rank.index.blocks.tiers.values()] == [False, True, False]


async def test_the_samples_single_token_pages_open_whole(rig, redis, sample):
    opened = await Opened.start(rig, redis, "pages")
    assert (opened.rank.index.cached_blocks(), held(opened.rank, range(40))) == (40, (32, 0, 0))
    await opened.send(stored(list(range(41, 51)), range(40, 50), parent=40, block_size=1))
    assert held(opened.rank, range(50)) == (48, 0, 0)


async def test_the_samples_workers_and_bookings_open_whole(rig, redis, sample):
    opened = await Opened.start(rig, redis, "tiers")
    values = {name: setting.value for name, setting in opened.store.registry.settings.items()}
    keys = {"url": "gpu3:8000", "role": "decode", "events": "5557"}
    assert values == {"worker:gpu3-8000": keys, "drain:tiers": True, "worker:gone": None}
    assert parse_spec(keys, None, None).id == "gpu3-8000"

    await eventually(lambda: not opened.store.is_starting)
    await redis.call("XADD", f"{PREFIX}bookings", "*", "m", base64.b64decode(sample["message"]))
    await eventually(lambda: opened.rank.load.ledger.requests)
    assert (
        opened.rank.load.backlog.pending_tokens,
        opened.rank.load.tokens_in_use(prompt(range(500, 520))),
    ) == (10, 8)


def flipped(record, position):
    return record[:position] + bytes([record[position] ^ 1]) + record[position + 1 :]


async def damage(redis, how):
    head, parts, changes = (f"{PREFIX}{{tiers/0}}:{name}" for name in ("head", "checkpoint", "changes"))
    record, (_, second, third) = await redis.call("GET", head), await redis.call("LRANGE", parts, 0, 2)
    commands = {
        "newer head": [("SET", head, b"\x02" + record[1:])],
        "newer part": [("LSET", parts, 1, b"\x02" + second[1:])],
        "a bit of the head": [("SET", head, flipped(record, 20))],
        "a bit of a part": [("LSET", parts, 1, flipped(second, len(second) - 3))],
        "a short part": [("LSET", parts, 1, second[:-4])],
        "swapped parts": [("LSET", parts, 1, third), ("LSET", parts, 2, second)],
        "a missing part": [("RPOP", parts)],
        "evicted changes": [("DEL", changes)],
        "a garbled change": [("DEL", changes), ("XADD", changes, "0-1", "c", "garbage")],
        "a key of another type": [("DEL", parts), ("SET", parts, "x")],
        "a head of another type": [("DEL", head), ("HSET", head, "a", "b")],
    }
    if how == "parts that do not fit":
        generation = record[11:27].decode()
        return await redis.call(
            "LSET", parts, 1, encode_record(Blocks(Tier.DEVICE, [1], [5], {0: 4}), part_place(generation, 1))
        )
    for command in commands[how]:
        await redis.call(*command)
    return None


@pytest.mark.parametrize(
    "how",
    [
        "newer head",
        "newer part",
        "a bit of the head",
        "a bit of a part",
        "a short part",
        "swapped parts",
        "a missing part",
        "evicted changes",
        "a garbled change",
        "a key of another type",
        "a head of another type",
        "parts that do not fit",
    ],
)
async def test_a_newer_or_damaged_copy_is_reported_and_earns_nothing(rig, redis, sample, how):
    await damage(redis, how)
    opened = await Opened.start(rig, redis, "tiers")
    problem = "newer_record" if "newer" in how else "damaged_record"
    assert (len(opened.rank.index.blocks), opened.status.started_cold) == (0, problem)
    await eventually(lambda: opened.store.status().problems.get(problem))

    await opened.publisher.subscribed()
    opened.publisher.next_seq = 2
    opened.publisher.send(stored([1], range(4)))
    await eventually(lambda: opened.status.stored_seq == 2)
    await opened.stop()
    assert held((await Opened.start(rig, redis, "tiers")).rank, range(8)) == (4, 0, 0)


async def test_a_holder_replaces_a_copy_that_another_replica_finds_damaged(rig, redis):
    engine = await rig.engine(replay=False)
    holder = await rig.router(engine)
    await warm(engine, prompt=tokens(100, 0))
    await holder.until_mirrors([engine])
    await holder.until_stored()
    await redis.call("LSET", (await redis.keys("*:checkpoint"))[0], 0, "garbage")
    await (await rig.router(engine)).until_mirrors([engine])


async def test_newer_and_damaged_workers_and_messages_are_reported_and_left_alone(rig, redis):
    records = {
        "worker:new": '{"format": 2, "anything": []}',
        "worker:torn": '{"format": 1, "ti',
        "worker:odd": '{"format": 1, "time": 5, "value": {"url": "a:1", "colour": "red"}}',
    }
    await redis.call("HSET", f"{PREFIX}workers", *(each for pair in records.items() for each in pair))
    gateway = await rig.router(await rig.engine())
    await redis.call("XADD", f"{PREFIX}bookings", "*", "m", "garbage")
    await gateway.until_store("problems", {"newer_record": 1, "damaged_record": 2})
    assert "unknown key 'colour'" in (await gateway.store())["skipped_workers"]["odd"]
    await gateway.complete([1, 2])
    assert await redis.call("HMGET", f"{PREFIX}workers", *records) == [
        each.encode() for each in records.values()
    ]
