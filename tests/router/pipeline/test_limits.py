"""A tenant's limits, on one replica and on two."""

import asyncio
import time

import anthropic
import pytest

from kvrouter.router.pipeline.limits import Limit, Window
from tests.support.apis import Clients
from tests.support.rig import tokens, until_acquainted
from tests.support.tenants import key_of, usage_by_tenant, write_tenants
from tests.support.waiting import eventually


async def limited(rig, tmp_path, replicas=1, **limits):
    engine, flags = await rig.engine(), {"config": write_tenants(tmp_path / "router.yaml", a=limits, b={})}
    if replicas > 1:
        flags["redis"] = (await rig.redis()).url
    gateways = [await rig.router(engine, **flags) for _ in range(replicas)]
    if replicas > 1:
        await until_acquainted(*gateways)
        await eventually(lambda: all(each.router.scheduler.replicas == replicas for each in gateways))
    return engine, *gateways


def test_a_window_holds_each_amount_for_a_minute():
    window = Window()
    first = window.add(5, 100.0)
    window.add(7, 130.0)
    window.refund(2, first)
    window.expire(159.9)
    assert (window.total, window.frees_in_s(3, 150.0), window.frees_in_s(4, 150.0)) == (10, 10, 40)
    window.expire(160.0)
    window.refund(3, first)
    assert window.total == 7


async def test_past_its_requests_a_tenant_gets_429_in_the_apis_shape(rig, tmp_path):
    _, gateway = await limited(rig, tmp_path, requests_per_minute=2)
    replies = [await gateway.post(prompt="hi", headers=key_of("a")) for _ in range(3)]
    assert [(each.status_code, each.headers["x-ratelimit-remaining-requests"]) for each in replies] == [
        (200, "1"),
        (200, "0"),
        (429, "0"),
    ]
    error, headers = replies[-1].json()["error"], replies[-1].headers
    assert (error["type"], error["code"]) == ("rate_limit_error", "rate_limit_exceeded")
    assert "2 requests a minute" in error["message"]
    assert (20 < int(headers["retry-after"]) <= 60, headers["x-ratelimit-limit-requests"]) == (True, "2")
    async with Clients(gateway, "key-of-a") as clients:
        with pytest.raises(anthropic.RateLimitError) as raised:
            await clients.ask("messages", "hi", stream=True)
    assert raised.value.body["error"]["type"] == "rate_limit_error"
    assert raised.value.response.headers["anthropic-ratelimit-requests-remaining"] == "0"
    assert (await gateway.post(prompt="hi", headers=key_of("b"))).status_code == 200
    assert await gateway.metric("tenant_refusals_total", tenant="a", limit="requests_per_minute") == 2


async def test_a_route_that_runs_no_model_has_the_limit_headers_too(rig, tmp_path):
    _, gateway = await limited(rig, tmp_path, requests_per_minute=2)
    reply = await gateway.http.post("/tokenize", json={"prompt": "hi"}, headers=key_of("a"))
    assert (reply.status_code, reply.headers["x-ratelimit-remaining-requests"]) == (200, "1")


async def test_tokens_are_reserved_for_the_longest_reply_and_settled_by_the_engines_count(rig, tmp_path):
    engine, gateway = await limited(rig, tmp_path, tokens_per_minute=1000)

    async def post(length, max_tokens):
        reply = await gateway.post(prompt=tokens(length, 1), max_tokens=max_tokens, headers=key_of("a"))
        return reply.status_code, reply.headers["x-ratelimit-remaining-tokens"]

    assert await post(1001, 1) == (400, "1000")
    engine.faults.fail_status = 400
    assert await post(300, 500) == (400, "200")
    engine.faults.fail_status = None
    assert [await post(300, 100), await post(300, 400), await post(300, 100)] == [
        (200, "600"),
        (429, "600"),
        (200, "200"),
    ]


async def test_a_batch_that_passes_the_limit_is_paid_for_in_the_next_minutes(rig, tmp_path):
    _, gateway = await limited(rig, tmp_path, tokens_per_minute=200)
    batch = [[11 + each] for each in range(10)]
    reply = await gateway.post(prompt=batch, max_tokens=49, ignore_eos=True, headers=key_of("a"))
    assert (reply.json()["usage"]["total_tokens"], reply.headers["x-ratelimit-remaining-tokens"]) == (
        500,
        "0",
    )
    account, left = gateway.router.tenants.accounts["a"], []
    await eventually(lambda: account.requests)
    assert (await gateway.post(prompt="hi", headers=key_of("a"))).status_code == 429
    for minute in (1, 2, 3):
        account.limiter.tick(time.monotonic() + 62 * minute)
        left.append(account.limiter.left(Limit.TOKENS_PER_MINUTE))
    assert (left, account.requests) == ([-100, 100, 200], 1)


async def test_a_client_that_stays_at_its_limit_on_open_requests_is_never_refused(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("kvrouter.router.pipeline.limits._GRACE_S", 30)
    _, *gateways = await limited(rig, tmp_path, replicas=2, max_concurrent=1)
    for number in range(10):
        gateway = gateways[number % 2]
        assert (await gateway.post(prompt="hi", headers=key_of("a"))).status_code == 200


@pytest.mark.parametrize(
    "limits", [{"max_concurrent": 20}, {"requests_per_minute": 20}, {"tokens_per_minute": 20 * 52}]
)
@pytest.mark.parametrize("spread", [(0, 1), (0, 0)])
async def test_a_burst_on_two_replicas_gets_its_limit_and_no_more(rig, tmp_path, limits, spread, monkeypatch):
    monkeypatch.setattr("kvrouter.router.pipeline.limits._MAX_CONFIRMATION_WAIT_S", 30)
    engine, *gateways = await limited(rig, tmp_path, replicas=2, **limits)
    engine.pause()
    burst = [gateways[spread[each % 2]].begin(tokens(50, each), headers=key_of("a")) for each in range(50)]

    async def all_are_decided():
        usage = (await usage_by_tenant(gateways[1]))["a"]
        refused = sum(each.done() for each in burst)
        return usage["refused_requests"] == refused == 50 - engine.open_requests - usage["waiting_requests"]

    await eventually(all_are_decided)
    engine.resume()
    statuses = [each.status_code for each in await asyncio.gather(*burst)]
    assert 20 <= statuses.count(200) <= 22
    assert set(statuses) == {200, 429}


async def test_limits_need_no_redis(rig, tmp_path):
    redis, path = await rig.redis(), write_tenants(tmp_path / "router.yaml", a={"requests_per_minute": 5})
    engine = await rig.engine()
    gateways = [await rig.router(engine, config=path, redis=redis.url) for _ in range(2)]
    await until_acquainted(*gateways)
    await redis.kill()
    replies = await asyncio.gather(*(gateways[0].post(prompt="hi", headers=key_of("a")) for _ in range(8)))
    assert sorted(each.status_code for each in replies) == [200] * 5 + [429] * 3
