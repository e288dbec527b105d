"""Moving requests off a worker that is about to go."""

import asyncio

import pytest

from kvrouter.simulator.sampler import sample_word
from tests.support.resuming import streamed_body
from tests.support.streams import read_stream
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


async def drain(gateway, position):
    """Returns a function that moves the worker's requests."""
    fleet = gateway.router.fleet
    worker = fleet.workers[position]
    await gateway.admin.post(f"/admin/workers/{worker.id}/drain")
    return lambda: fleet.move_requests(worker)


async def test_requests_without_output_move_once_another_worker_can_take_them(rig):
    leaving, other = await rig.engines(2)
    gateway = await rig.router(leaving, other)
    await drain(gateway, 1)
    leaving.pause()
    clients = [gateway.begin([1], stream=stream) for stream in (True, False)]
    await eventually(lambda: leaving.open_requests == 2)
    move = await drain(gateway, 0)

    move()
    other_id = (await gateway.each("id"))[1]
    assert await gateway.each("inflight_requests") == [2, 0]

    await gateway.admin.delete(f"/admin/workers/{other_id}/drain")
    await eventually(lambda: move() or all(each.done() for each in clients))
    for answer in await asyncio.gather(*clients):
        assert (answer.status_code, answer.headers["x-kvrouter-decode"]) == (200, other_id)
    assert await gateway.metric("retries_total", reason="drained") == 2
    assert await gateway.metric("worker_faults_total") == 0


async def pausing_engine(rig, tokens=4):
    """It pauses in each reply after that many tokens."""

    def sample(sequence):
        if sequence.generated == tokens:
            engine.pause()
        return sample_word(sequence)

    engine = await rig.engine(sample)
    return engine


async def ask(gateway, path=CHAT, **fields):
    return read_stream(path, (await gateway.http.post(path, json=streamed_body(path, 50, **fields))).text)


async def paused_stream(rig, tokens=4, **fields):
    """A stream on a worker that is drained and paused, while the other worker is drained too."""
    leaving, other = await pausing_engine(rig, tokens), await rig.engine()
    gateway = await rig.router(leaving, other)
    unbroken = await ask(await rig.gateway(other.url), **fields)
    await drain(gateway, 1)
    client = asyncio.create_task(ask(gateway, **fields))
    latencies = gateway.router.stats.latencies_of("sim")
    await eventually(lambda: sum(latencies["inter_token_latency"].counts) >= tokens - 1)
    move = await drain(gateway, 0)
    move()
    assert not gateway.router.stats.resumed_streams
    await gateway.admin.delete(f"/admin/workers/{(await gateway.each('id'))[1]}/drain")

    async def is_whole():
        leaving.resume()
        return await client == unbroken

    return gateway, other, move, is_whole


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({}, "continued"),
        ({"frequency_penalty": 1}, "not_moved"),
        ({"frequency_penalty": 1, "temperature": 0}, "regenerated"),
        ({"frequency_penalty": 1, "temperature": 0, "tokens": 40}, "not_moved"),
        ({"path": "/v1/responses", "tools": [{"type": "custom", "name": "patch"}]}, "not_moved"),
    ],
)
async def test_a_stream_moves_if_that_is_quick_and_sure_and_else_runs_on(rig, fields, outcome):
    gateway, other, move, is_whole = await paused_stream(rig, **fields)
    await eventually(lambda: move() or gateway.router.stats.resumed_streams)
    assert await is_whole()
    assert (gateway.router.stats.resumed_streams, len(other.requests)) == (
        {outcome: 1},
        1 + (outcome != "not_moved"),
    )
    assert not gateway.router.fleet.workers[0].faults


async def test_a_move_that_the_other_worker_refuses_loses_nothing_and_is_tried_again(rig):
    gateway, other, move, is_whole = await paused_stream(rig)
    outcomes, other.faults.fail_status = gateway.router.stats.resumed_streams, 429
    await eventually(lambda: move() or outcomes["not_moved"])
    other.faults.fail_status = None
    await eventually(lambda: move() or outcomes["continued"])
    assert await is_whole()


@pytest.mark.parametrize("is_down", [False, True])
async def test_a_stream_leaves_a_hung_rank_and_sooner_if_its_worker_is_down(rig, is_down):
    hanging, other = await pausing_engine(rig), await rig.engine()
    gateway = await rig.router(hanging, other, hang_timeout="1000" if is_down else "0.3")
    unbroken = await ask(await rig.gateway(other.url))
    await drain(gateway, 1)
    client = asyncio.create_task(ask(gateway))
    await eventually(lambda: gateway.metric("time_to_first_token_seconds_count"))
    await gateway.admin.delete(f"/admin/workers/{(await gateway.each('id'))[1]}/drain")
    hanging.faults.unhealthy = is_down
    assert await client == unbroken
    assert await gateway.metric("retries_total", reason="hung") >= 1
