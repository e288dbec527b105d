"""A router process whose limit on open files is far below its load."""

import asyncio
import resource
import sys
from collections import Counter

import pytest

from tests.support.bodies import body_for
from tests.support.raw_client import RawClient, head, request
from tests.support.stub import STREAM_HEAD, chunk
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")

CHAT = "/v1/chat/completions"
LIMIT = 256
MOST_STREAMS = 104
STREAM = request(CHAT, body_for(CHAT, stream=True))
ENDLESS = STREAM_HEAD + chunk(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n')


async def limited(rig):
    stub = await rig.stub(routes={CHAT: ENDLESS})
    gateway = await rig.router_process("--worker", stub.url, "--policy", "round_robin")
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


async def test_streams_leave_descriptors_for_probes_when_a_large_fleet_has_taken_many(rig):
    gateway, stub = await limited(rig)
    for _ in range(12):  # Each subscription takes several.
        worker = await rig.stub(routes={"/v1/models": stub.routes["/v1/models"].replace(b"sim", b"far")})
        events = rig.publisher().spec.split(",")
        keys = {"url": worker.url, **dict(each.split("=") for each in events)}
        assert (await gateway.admin.post("/admin/workers", json=keys)).status_code == 201
    statuses = Counter()
    for _ in range(MOST_STREAMS):
        statuses[(await ask(rig, gateway, STREAM)).status_code] += 1
    assert statuses.keys() == {200, 503}
    await assert_probes_work(rig, gateway, stub)
