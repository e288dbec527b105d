"""A worker that fails at once looks idle. It must not attract traffic, whatever the form of its failure."""

import asyncio
import json

import pytest

from tests.support.fleets import split_fleet
from tests.support.rig import tokens
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

COMPLETIONS = "/v1/completions"
TOKEN, DONE = b'data: {"choices": [{"text": "a"}]}\n\n', b"data: [DONE]\n\n"
NEVER_ENDS = 999


def stream(*events):
    return STREAM_HEAD + b"".join(map(chunk, events)) + chunk(b"")


async def serve(call):
    body = json.loads(call.body)
    if body["max_tokens"] == NEVER_ENDS:
        await asyncio.Event().wait()
    return stream(TOKEN, DONE) if body.get("stream") else reply({"choices": [{"text": "a"}]})


async def beside_busy_workers(rig, answer, failing=1, sound=1):
    """Returns a router, and a count of the requests that its failing workers have had."""
    stubs = [await rig.stub(routes={COMPLETIONS: serve}) for _ in range(sound + failing)]
    gateway = await rig.router(*(each.url for each in stubs))
    await gateway.until("state", ["ready"] * len(stubs))
    drains = [f"/admin/workers/{each}/drain" for each in await gateway.each("id")]
    for drain in drains:
        await gateway.admin.post(drain)
    for busy, drain in enumerate(drains[:sound], 1):  # Each is in turn the only worker that is up.
        await gateway.admin.delete(drain)
        for seed in range(2):
            gateway.begin(tokens(400, 500 + 2 * busy + seed), max_tokens=NEVER_ENDS)
        await gateway.until("inflight_requests", [2] * busy + [0] * (len(stubs) - busy))
        await gateway.admin.post(drain)
    for stub in stubs[sound:]:
        stub.routes[COMPLETIONS] = answer
    for drain in drains:
        await gateway.admin.delete(drain)
    return gateway, lambda: sum(len(each.calls_to(COMPLETIONS)) for each in stubs[sound:])


@pytest.mark.parametrize("status", [404, 429, 500, 503])
async def test_more_failing_workers_than_attempts_lose_no_request(rig, status):
    gateway, calls = await beside_busy_workers(rig, reply({}, status), failing=5, sound=3)
    for seed in range(40):
        await gateway.complete(tokens(40, seed))
    assert calls() < 40


@pytest.mark.parametrize(
    "answer",
    [reply("<html>maintenance</html>"), reply({"error": {"message": "dead", "code": 500}}), stream(DONE)],
    ids=["a web page", "an error", "no output"],
)
async def test_a_200_that_is_no_answer_is_retried(rig, answer):
    gateway, calls = await beside_busy_workers(rig, answer)
    for seed in range(20):
        assert '"text"' in (await gateway.complete(tokens(40, seed))).text
    assert calls() == 3


@pytest.mark.parametrize(
    "ending",
    [b'{"error": {"message": "CUDA error", "code": 400}}', b'{"choices": [{"finish_reason": "abort"}]}'],
    ids=["an error with a 4xx code", "abort"],
)
async def test_a_worker_that_fails_its_streams_is_ejected_although_it_serves_short_replies(rig, ending):
    async def fail_streams(call):
        is_streamed = json.loads(call.body)["stream"]
        return stream(TOKEN, b"data: %b\n\n" % ending, DONE) if is_streamed else await serve(call)

    gateway, calls = await beside_busy_workers(rig, fail_streams)
    for seed in range(30):
        await gateway.complete(tokens(40, seed), stream=seed % 2 == 0)
    assert calls() < 10
    await gateway.until_warned("failing", worker=1)


@pytest.mark.parametrize("connector", ["nixl", "sglang"])
@pytest.mark.parametrize("status", [500, 503])
async def test_failing_decode_workers_waste_few_prefills_and_eject_no_prefill_worker(rig, connector, status):
    fleet = await split_fleet(rig, connector, 2, 3, time_scale=0.05)
    *failing, sound = fleet.decode
    for engine in failing:
        engine.faults.fail_status = status
    fleet.gateway.begin(tokens(2000, 999), stream=True, max_tokens=20_000)
    await eventually(lambda: sound.transfers)
    for seed in range(20):
        await fleet.gateway.complete(tokens(40, seed), stream=True)
    assert sum(len(each.requests) for each in failing) < 15
    assert await fleet.gateway.metric("worker_warning", reason="failing", role="prefill") == 0
