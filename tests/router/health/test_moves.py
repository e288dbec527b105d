"""Moving requests off a worker that is about to go."""

import asyncio

from tests.support.waiting import eventually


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
