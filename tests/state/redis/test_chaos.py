"""Routers, Redis and engines die at random, and batches go missing."""

import asyncio
import random

import pytest

from tests.support.rig import tokens, warm
from tests.support.waiting import eventually


class Chaos:
    """Three engines: one has replay, one's history is only in the replicas and Redis, and one's gets lost."""

    @classmethod
    async def start(cls, rig, redis, seed):
        self = cls()
        self.rig, self.redis, self.chance = rig, redis, random.Random(seed)
        self.engines = [
            await rig.engine(num_blocks=60, block_inactive=True),
            await rig.engine(num_blocks=60, replay=False),
            await rig.engine(num_blocks=60, replay=False, kind="sglang"),
        ]
        self.relays = [rig.relay(self.engines[1]) for _ in range(2)]
        await eventually(lambda: self.engines[1].ranks[0].subscribers == 2)
        self.routers = await asyncio.gather(self.new_router(0), self.new_router(1))
        return self

    async def new_router(self, seat):
        specs = [self.engines[0].url, self.relays[seat].spec, self.engines[2].url]
        return await self.rig.router_process(
            "--redis", self.redis.url, *(f"--worker={spec}" for spec in specs)
        )

    def prompt(self):
        return tokens(self.chance.randrange(40, 200), self.chance.randrange(4)) + tokens(
            40, self.chance.random()
        )

    async def traffic(self):
        for _ in range(2):
            await asyncio.gather(*(warm(engine, prompt=self.prompt()) for engine in self.engines))
            await asyncio.gather(*(router.complete(self.prompt()) for router in self.routers))

    async def settle(self):
        await self.traffic()  # Without replay, only a later batch can show that one was lost.

        async def is_true_to_the_pools():
            pools = [engine.ranks[0].cached_hashes for engine in self.engines]
            for router in self.routers:
                held = [await router.hashes(worker) for worker in range(3)]
                if held[:2] != pools[:2] or not held[2] <= pools[2]:
                    return False
            return True

        await eventually(is_true_to_the_pools)
        for router in self.routers:
            await router.until("inflight_requests", [0, 0, 0])

    async def kill_one_router(self):
        await self.settle()  # The other one then has the history.
        seat = self.chance.randrange(2)
        await self.routers.pop(seat).command.kill()
        await self.traffic()
        self.routers.insert(seat, await self.new_router(seat))

    async def kill_every_router(self):
        await self.settle()
        await self.routers[0].until_store("state", "ok")
        await self.routers[0].until_stored(1)
        for router in self.routers:
            await router.command.kill()
        for engine in self.engines[::2]:
            await warm(engine, prompt=self.prompt())
        self.routers = await asyncio.gather(self.new_router(0), self.new_router(1))

    async def kill_redis(self):
        if self.chance.random() < 0.5:
            await self.redis.call("SAVE")  # It will come back with an old copy, not an empty one.
            await self.traffic()
        await self.redis.kill()
        await self.traffic()
        await self.redis.start()

    async def empty_redis(self):
        await self.redis.call("FLUSHALL")

    async def freeze_redis(self):
        self.redis.freeze()
        await self.traffic()
        await self.routers[0].until_store("state", "down")
        self.redis.thaw()

    async def restart_an_engine(self):
        engine = self.chance.choice(self.engines)
        await engine.restart()
        await eventually(lambda: engine.ranks[0].subscribers == 2)
        for router in self.routers:
            await router.until("state", ["ready"] * 3)

    async def drop_batches_at_an_engine(self):
        engine = self.chance.choice(self.engines[::2])
        engine.faults.drop_batches = 2
        while engine.faults.drop_batches:
            await warm(engine, prompt=self.prompt())

    async def drop_batches_on_the_way_to_one_router(self):
        await self.settle()
        relay = self.chance.choice(self.relays)
        relay.drop_batches = 2
        while relay.drop_batches:
            await warm(self.engines[1], prompt=self.prompt())


MISHAPS = [name for name in vars(Chaos) if name.startswith(("kill", "empty", "freeze", "restart", "drop"))]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(2))
async def test_once_it_settles_every_replica_holds_what_the_pools_hold(rig, redis, seed):
    chaos = await Chaos.start(rig, redis, seed)
    for mishap in chaos.chance.sample([*MISHAPS, *chaos.chance.choices(MISHAPS, k=4)], len(MISHAPS) + 4):
        print(mishap)
        await chaos.traffic()
        await getattr(chaos, mishap)()
    await chaos.settle()
    assert not any('"level": "error"' in router.command.output for router in chaos.routers)
