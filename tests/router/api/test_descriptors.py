"""A router process whose limit on open files is far below its load."""

import asyncio
import resource
import sys
from collections import Counter

import pytest

from tests.support.bodies import body_for
from tests.support.raw_client import RawClient, head, request
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")

CHAT = "/v1/chat/completions"
LIMIT = 256
MOST_STREAMS = 104
WORKERS = 15
STREAM = request(CHAT, body_for(CHAT, stream=True))
ENDLESS = STREAM_HEAD + chunk(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
OTHER_MODEL = reply({"data": [{"id": "far", "owned_by": "vllm"}]})


async def limited(rig, *flags):
    stub = await rig.stub(routes={CHAT: ENDLESS})
    gateway = await rig.router_process("--worker", stub.url, "--policy", "round_robin", *flags)
    resource.prlimit(gateway.command.process.pid, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
    await until_probed_again(stub)  # By then the router has read its new limit.
    return gateway, stub


async def until_probed_again(stub):
    """Over new connections, so that each probe needs a descriptor."""
    for call in stub.calls:
        if call.path != CHAT:
            call.writer.close()
    probes = len(stub.calls_to("/health"))
    await eventually(lambda: len(stub.calls_to("/health")) >= probes + 2)


async def ask(rig, gateway, data):
    return await (await RawClient.open(rig, gateway, data)).reply()


async def assert_probes_work(rig, gateway, stub):
    for path in ("/health", "/ready"):
        assert (await ask(rig, gateway, head(path, method="GET"))).status_code == 200
    await until_probed_again(stub)
    assert "cannot accept" not in gateway.command.output


async def test_idle_connections_give_way_and_streams_past_the_limit_get_a_503(rig):
    gateway, stub = await limited(rig)
    silent = [await RawClient.open(rig, gateway) for _ in range(LIMIT)]
    await assert_probes_work(rig, gateway, stub)
    assert (await silent[0].reply()).status_code == 503
    assert await silent[0].rest() == b""

    answers = await asyncio.gather(*(ask(rig, gateway, STREAM) for _ in range(2 * LIMIT)))
    statuses = Counter(answer.status_code for answer in answers)
    assert statuses.keys() == {200, 503}
    assert 0.75 * MOST_STREAMS < statuses[200] <= MOST_STREAMS
    refusals = {
        (each.json()["error"]["code"], each.headers["retry-after"]) for each in answers if each.is_error
    }
    assert refusals == {("out_of_sockets", "1")}
    await assert_probes_work(rig, gateway, stub)
    assert not any(call.writer.is_closing() for call in stub.calls_to(CHAT))
    assert await gateway.metric("worker_faults_total") == 0


async def hang_up(call):
    call.writer.close()


async def other_workers(rig, models):
    """Each has events. They serve another model, so that the streams go elsewhere."""
    workers = [await rig.stub(routes={"/v1/models": models}) for _ in range(WORKERS)]
    publishers = [rig.publisher() for _ in workers]
    flags = [f"--worker={each.url},{events.spec}" for each, events in zip(workers, publishers, strict=True)]
    return workers, publishers, flags


async def until_probed_anew(workers, health):
    for worker in workers:
        worker.routes["/health"] = health
        worker.calls.clear()
    await eventually(lambda: all(len(worker.calls_to("/health")) >= 2 for worker in workers))


async def fill_with_streams(rig, gateway):
    clients, statuses = [], Counter()
    for _ in range(MOST_STREAMS):
        clients.append(await RawClient.open(rig, gateway, STREAM))
        statuses[(await clients[-1].reply()).status_code] += 1
    assert statuses.keys() == {200, 503}
    return clients, statuses[200]


async def test_streams_leave_descriptors_for_probes_when_a_large_fleet_has_taken_many(rig):
    workers, publishers, flags = await other_workers(rig, OTHER_MODEL)
    gateway, stub = await limited(rig, *flags)
    await eventually(lambda: all(each.subscribers for each in publishers))
    await until_probed_anew(workers, hang_up)  # The descriptors of their probes are free for a time.
    _, streams = await fill_with_streams(rig, gateway)
    await until_probed_anew(workers, reply(""))
    await assert_probes_work(rig, gateway, stub)
    assert "out_of_sockets" not in str(await gateway.each("warnings"))
    assert streams == MOST_STREAMS - (2 + WORKERS * (2 + 10)) // 2


async def test_workers_that_come_up_while_streams_have_the_descriptors_wait_for_them(rig):
    workers, publishers, flags = await other_workers(rig, reply("loading", 503))
    gateway, stub = await limited(rig, *flags)
    clients, _ = await fill_with_streams(rig, gateway)
    for worker in workers:
        worker.routes["/v1/models"] = OTHER_MODEL
    await eventually(lambda: all(worker.calls_to("/health") for worker in workers))
    await eventually(lambda: any(each.subscribers for each in publishers))
    await assert_probes_work(rig, gateway, stub)
    assert sum(each.subscribers for each in publishers) == 1
    await gateway.command.line_with("no descriptors for it yet")
    assert not any(call.writer.is_closing() for call in stub.calls_to(CHAT))

    for client in clients:
        client.leave()
    await eventually(lambda: all(each.subscribers for each in publishers))
