"""Conversations that outgrow a cache, through real sockets."""

import asyncio
from itertools import count

from kvrouter.events.time_slicer import end_tasks
from tests.support.rig import tokens
from tests.support.waiting import eventually

LENGTH = 2000


async def overloaded(rig, **flags):
    """A router whose one engine has room for three of the eight conversations that keep coming."""
    engine = await rig.engine(num_blocks=450, time_scale=0.5)
    gateway = await rig.router(engine, **flags)

    async def agent(seed):
        prompt = tokens(LENGTH, seed)
        for turn in count():
            prompt.append(10 + turn % 100)
            await gateway.complete(prompt, stream=True)

    agents = [asyncio.create_task(agent(seed)) for seed in range(8)]
    rig.stack.push_async_callback(end_tasks, *agents)
    await eventually(lambda: gateway.metric("waiting_conversations"), within=60)
    return gateway, engine


async def test_a_waiting_stream_is_kept_alive_and_explained_and_other_replicas_know_of_it(rig):
    redis = await rig.redis()
    gateway, engine = await overloaded(rig, redis=redis.url, keep_alive_interval="0.05")
    seeds = count(100)

    async def leaves_after_a_keep_alive():
        body = {"model": "sim", "prompt": tokens(LENGTH, next(seeds)), "stream": True, "max_tokens": 2}
        async with gateway.http.stream("POST", "/v1/completions", json=body) as reply:
            first_line = await anext(reply.aiter_lines())
        return first_line.startswith(":") and await gateway.metric(
            "conversation_waits_total", outcome="client_left"
        )

    await eventually(leaves_after_a_keep_alive)

    async def is_explained():
        queue = (await gateway.explain(tokens(LENGTH, 99)))["queue"]
        return (queue["action"], queue["reason"]) == ("hold", "no_room") and queue["wait_seconds"] > 0

    await eventually(is_explained)
    await eventually(lambda: gateway.metric("conversation_waits_total", outcome="room_made"))
    assert await gateway.metric("working_set_capacity_tokens", model="sim") == 450 * 16

    other = await rig.router(engine, redis=redis.url)
    await eventually(lambda: other.metric("waiting_tokens"))
    await eventually(lambda: other.metric("resident_conversations"))
    assert await other.metric("waiting_conversations") == 0
