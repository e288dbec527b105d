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


async def pausing_engine(rig):
    """It pauses at the fifth token of each reply."""

    def sample(sequence):
        if sequence.generated == 4:
            engine.pause()
        return sample_word(sequence)

    engine = await rig.engine(sample)
    return engine


async def ask(gateway, **fields):
    return read_stream(CHAT, (await gateway.http.post(CHAT, json=streamed_body(CHAT, 20, **fields))).text)


@pytest.mark.parametrize(
    ("fields", "other_fails", "outcome"),
    [({}, False, "continued"), ({"frequency_penalty": 1}, False, "not_moved"), ({}, True, "not_moved")],
)
async def test_a_stream_moves_or_else_runs_on_where_it_is(rig, fields, other_fails, outcome):
    leaving, other = await pausing_engine(rig), await rig.engine()
    gateway = await rig.router(leaving, other)
    unbroken = await ask(await rig.gateway(other.url), **fields)
    await drain(gateway, 1)
    client = asyncio.create_task(ask(gateway, **fields))
    await eventually(lambda: gateway.metric("time_to_first_token_seconds_count"))
    move = await drain(gateway, 0)
    move()  # No other worker is up, so this is not the stream's one try.

    other.faults.fail_status = 500 if other_fails else None
    await gateway.admin.delete(f"/admin/workers/{(await gateway.each('id'))[1]}/drain")
    await eventually(lambda: move() or gateway.metric("resumed_streams_total"))
    await eventually(lambda: leaving.open_requests == (outcome == "not_moved"))
    leaving.resume()
    assert (await client, gateway.router.stats.resumed_streams) == (unbroken, {outcome: 1})
    assert not gateway.router.fleet.workers[0].faults


async def test_a_stream_leaves_a_hung_rank(rig):
    hanging, other = await pausing_engine(rig), await rig.engine()
    gateway = await rig.router(hanging, other, hang_timeout="0.3")
    unbroken = await ask(await rig.gateway(other.url))
    await drain(gateway, 1)
    client = asyncio.create_task(ask(gateway))
    await eventually(lambda: gateway.metric("time_to_first_token_seconds_count"))
    await gateway.admin.delete(f"/admin/workers/{(await gateway.each('id'))[1]}/drain")
    assert await client == unbroken
    assert await gateway.metric("retries_total", reason="hung") >= 1
