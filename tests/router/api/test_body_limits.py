"""`max_open_bytes`, and the turns that large bodies take."""

import asyncio
import re
from collections import Counter
from pathlib import Path

import pytest

from kvrouter.router.app.http_protocol import LimitedProtocol
from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError
from kvrouter.router.pipeline.body_budget import BodyBudget, Share
from kvrouter.router.protocol.nesting import measure
from tests.support.bodies import body_for
from tests.support.raw_client import RawClient, head, request
from tests.support.stub import chunk, reply
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
MB = 10**6


def chat(size):
    return request(CHAT, body_for(CHAT, pad="x" * (size - 200)))


async def holding(rig, **flags):
    """A router whose worker answers once the event is set."""
    released = asyncio.Event()

    async def held(call):
        await released.wait()
        return reply({"choices": []})

    stub = await rig.stub(routes={CHAT: held})
    rig.stack.callback(released.set)
    return await rig.router(stub.url, policy="round_robin", **flags), stub, released


@pytest.mark.parametrize("size", [1000, MB])
async def test_finished_uploads_count_and_the_next_is_refused_before_it_is_sent(rig, size):
    gateway, stub, released = await holding(rig, max_open_bytes=str(size * 7 // 2))
    admitted = [await RawClient.open(rig, gateway, chat(size)) for _ in range(3)]
    await eventually(lambda: len(stub.calls_to(CHAT)) == 3)
    for data in (
        chat(size),
        head(CHAT, f"content-length: {size}", "expect: 100-continue"),
        head(CHAT, "transfer-encoding: chunked") + chunk(b" " * size),
    ):
        answer = await (await RawClient.open(rig, gateway, data)).reply()
        assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    released.set()
    assert [(await client.reply()).status_code for client in admitted] == [200] * 3
    assert (await (await RawClient.open(rig, gateway, chat(3 * size))).reply()).status_code == 200
    # Trying again would never help this one.
    assert (await (await RawClient.open(rig, gateway, chat(4 * size))).reply()).status_code == 413


def test_the_default_leaves_half_of_the_charts_memory_limit_when_every_body_is_also_decoded():
    helpers = (Path(__file__).parents[3] / "charts/kvrouter/templates/_helpers.tpl").read_text()
    limit = int(re.search(r'"%dGi" \(mul (\d+) \$count\)', helpers)[1]) * 2**30
    assert 2 * Settings().max_open_bytes <= limit / 2


def test_large_bodies_leave_room_for_small_ones():
    budget = BodyBudget(64 * MB)
    Share(budget).reserve(63 * MB)
    with pytest.raises(ApiError):
        Share(budget).reserve(MB // 10)
    for _ in range(100):
        Share(budget).reserve(MB // 100)
    with pytest.raises(ApiError):
        Share(budget).reserve(1)


def test_an_upload_that_stalls_keeps_only_what_it_has_sent():
    budget = BodyBudget(30 * MB)
    moving, stalled = Share(budget), Share(budget)
    for share in (moving, stalled):
        share.reserve(10 * MB)
    for second in range(1, 4):
        moving.arrived(second * MB)
        stalled.arrived(MB + second)
        budget.tick(second)
    assert budget.used == 11 * MB + 3
    Share(budget).reserve(15 * MB)
    moving.arrived(10 * MB)
    with pytest.raises(ApiError):
        stalled.arrived(10 * MB)
    for share in (moving, stalled, stalled):
        share.release()
    assert budget.used == 15 * MB


async def test_one_turn_of_the_loop_reads_little_however_many_uploads_there_are(rig, monkeypatch):
    gateway = await rig.router(ready=False)
    on_body, turns, arrived = LimitedProtocol.on_body, [0], Counter()

    def counted(connection, data):
        if arrived[connection] > MB // 2:  # Before that, it has not shown itself to be large.
            turns[-1] += len(data)
        arrived[connection] += len(data)
        on_body(connection, data)

    monkeypatch.setattr(LimitedProtocol, "on_body", counted)
    monkeypatch.setattr("kvrouter.events.time_slicer._TIME_SLICE_S", 0)
    data = chat(3 * MB)
    sending = asyncio.gather(*(RawClient.open(rig, gateway, data) for _ in range(16)))
    while sum(turns) < 16 * 2 * MB:
        await asyncio.sleep(0)
        turns.append(0)
    await sending
    assert max(turns) < 2.5 * MB


async def test_large_bodies_are_checked_one_step_a_turn_between_them(rig, monkeypatch):
    gateway, turns = await rig.router(ready=False), [0]

    def counted(raw):
        for shape in measure(raw):
            turns[-1] += 1
            yield shape

    monkeypatch.setattr("kvrouter.router.protocol.body.measure", counted)
    monkeypatch.setattr("kvrouter.events.time_slicer._TIME_SLICE_S", 0)
    clients = await asyncio.gather(*(RawClient.open(rig, gateway, chat(MB)[:-1]) for _ in range(16)))
    for client in clients:
        await client.send(b"}")
    replies = asyncio.gather(*(client.reply() for client in clients))
    while not replies.done():
        await asyncio.sleep(0)
        turns.append(0)
    assert sum(turns) >= 16 * 15
    assert max(turns) <= 2
