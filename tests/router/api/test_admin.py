"""The admin API, its guard, and the metrics."""

import socket
from dataclasses import replace

import pytest

from kvrouter.router.app import run as server
from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError
from kvrouter.router.pipeline.access import check_admin, check_not_from_other_site
from tests.support.publisher import inactive, removed, stored
from tests.support.raw_client import RawClient, head
from tests.support.rig import tokens
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("each_store")


async def test_a_worker_is_added_drained_and_removed_without_losing_its_request(rig):
    first, second = await rig.engines(2)
    gateway = await rig.router(f"{first.url},name=first")
    await gateway.admin.post("/admin/workers/first/drain")
    added = await gateway.admin.post(
        "/admin/workers", content=f'{{"url": "{second.url}/", "role": "WORKER"}}'
    )
    worker = added.json()
    assert (added.status_code, worker["state"], await gateway.each("state")) == (
        201,
        "ready",
        ["draining", "ready"],
    )

    second.pause()
    request = gateway.begin([1, 2])
    await eventually(lambda: second.requests)
    assert (await gateway.admin.delete(f"/admin/workers/{worker['id']}")).status_code == 200
    await eventually(lambda: not second.ranks[0].subscribed)
    second.resume()
    assert (await request).status_code == 200
    assert (await gateway.http.get("/ready")).status_code == 503

    await gateway.admin.delete("/admin/workers/first/drain")
    await gateway.complete([1, 2])
    assert len(first.requests) == 1


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "workers", {"url": "{url}/v1", "role": "decode"}, 409, "already worker 'w'"),
        ("POST", "workers", {"url": "127.0.0.1:1", "name": "w"}, 409, "'w' already names"),
        ("POST", "workers", {"url": "127.0.0.1:1", "role": "prefil"}, 400, "did you mean 'prefill'"),
        ("POST", "workers", {"url": "127.0.0.1:1", "evnts": "5557"}, 400, "did you mean 'events'"),
        ("POST", "workers", {"url": "127.0.0.1:1", "name": "a/b"}, 400, "name: "),
        ("POST", "workers", {"url": "127.0.0.1:1", "bootstrap_port": "abc"}, 400, "bootstrap_port: "),
        ("POST", "workers", {"role": "decode"}, 400, "url: "),
        ("POST", "workers", [], 400, "JSON object"),
        ("DELETE", "workers/w", None, 409, "defined in --worker"),
        ("POST", "workers/nobody/drain", None, 404, "no worker 'nobody'"),
        ("GET", "workers/w/blocks?tier=gpu", None, 400, "tier: "),
        ("GET", "workers/w/blocks?cursor=7", None, 400, "next_cursor"),
        ("POST", "explain", {"model": "sim"}, 400, "'messages' or 'prompt'"),
        ("POST", "explain", {"model": "nope", "prompt": "hi"}, 404, "does not exist"),
    ],
)
async def test_a_mistake_is_named_and_changes_nothing(rig, method, path, body, status, words):
    engine = await rig.engine()
    gateway = await rig.router(f"{engine.url},name=w")
    if body and "url" in body:
        body = {**body, "url": body["url"].format(url=engine.url)}
    answer = await gateway.admin.request(method, f"/admin/{path}", json=body)
    assert (answer.status_code, words in answer.json()["error"]["message"]) == (status, True), answer.text
    assert await gateway.each("state") == ["ready"]


async def test_blocks_are_listed_by_state_and_tier_and_paged_under_change(rig):
    gateway, publisher = await rig.scripted()
    [worker] = await gateway.each("id")
    publisher.send(
        stored([-1, 2, 3, 4], range(16)), stored([4], [], medium="CPU"), stored([2], [], medium="CPU")
    )
    await gateway.until_applied(publisher.send(inactive(3, 4), removed(4)))

    async def page(**query):
        return (await gateway.admin.get(f"/admin/workers/{worker}/blocks", params=query)).json()

    async def hashes(**query):
        return [int(block["hash"], 16) for block in (await page(**query))["blocks"]]

    assert await page(state="", tier="", cursor="") == {
        "blocks": [
            {"hash": "0000000000000002", "rank": 0, "tiers": ["device", "host"], "state": "active"},
            {"hash": "0000000000000003", "rank": 0, "tiers": ["device"], "state": "inactive"},
            {"hash": "0000000000000004", "rank": 0, "tiers": ["host"], "state": "inactive"},
            {"hash": "ffffffffffffffff", "rank": 0, "tiers": ["device"], "state": "active"},
        ],
        "next_cursor": None,
    }
    assert (await hashes(state="inactive"), await hashes(tier="host", state="active")) == ([3, 4], [2])
    cursor = (await page(limit=2))["next_cursor"]
    await gateway.until_applied(publisher.send(removed(3), stored([1], [9] * 4)))
    assert await hashes(cursor=cursor) == [4, 2**64 - 1]


async def test_pages_run_across_ranks(rig):
    engine = await rig.engine(ranks=3)
    gateway = await rig.router(f"{engine.url},name=w", policy="round_robin")
    for seed in range(3):
        await gateway.complete(tokens(100, seed))
    await gateway.until_mirrors([engine])
    listed, cursor = [], ""
    while cursor is not None:
        page = (
            await gateway.admin.get("/admin/workers/w/blocks", params={"limit": 4, "cursor": cursor})
        ).json()
        listed += [(block["rank"], int(block["hash"], 16)) for block in page["blocks"]]
        cursor = page["next_cursor"]
    assert listed == [
        (number, each) for number, rank in enumerate(engine.ranks) for each in sorted(rank.cached_hashes)
    ]


async def test_resync_forgets_the_blocks_and_replays(rig):
    gateway, publisher = await rig.scripted()
    publisher.send(stored([1], range(4)))
    await gateway.until_applied(publisher.send(stored([2], range(4, 8))))
    del publisher.buffer[0]
    await gateway.admin.post(f"/admin/workers/{(await gateway.each('id'))[0]}/resync")
    await gateway.until("cached_blocks", [1])
    assert await gateway.metric("index_resets_total", reason="resync") == 1


async def test_explain_books_nothing_and_foretells_the_route(rig):
    engines = [*await rig.engines(2, role="prefill"), *await rig.engines(2, role="decode")]
    gateway = await rig.router(*engines)
    await gateway.complete(tokens(100, 0))
    await gateway.until_mirrors(engines)
    explained = await gateway.explain(tokens(120, 0))
    assert await gateway.metric("routed_requests_total") == 2
    assert [each["role"] for each in explained["candidates"]] == ["prefill", "prefill", "decode", "decode"]
    assert all(each["cost"] == pytest.approx(sum(each["terms"].values())) for each in explained["candidates"])
    headers = (await gateway.complete(tokens(120, 0))).headers
    assert (explained["prefill"], explained["decode"]) == (
        headers["x-kvrouter-prefill"],
        headers["x-kvrouter-decode"],
    )
    assert (explained["prompt_tokens"], headers["x-kvrouter-cached-tokens"]) == (120, "96")


async def test_metrics_show_the_routing_load_by_worker_role_and_rank(rig):
    prefill, decode = await rig.pair()
    gateway = await rig.router(prefill=[f"{prefill.url},name=p"], decode=[f"{decode.url},name=d"])
    await gateway.complete(tokens(33, 0))
    await gateway.until_mirrors([prefill, decode])
    prefill.pause()
    gateway.begin(tokens(100, 0))
    await eventually(lambda: len(prefill.requests) == 2)
    names = [
        "active_blocks",
        "cached_blocks",
        "inflight_requests",
        "pending_prefill_tokens",
        "routed_requests_total",
    ]
    assert [await gateway.metric(name, worker="p", role="prefill", rank="0") for name in names] == [
        7,
        2,
        1,
        68,
        2,
    ]
    assert [await gateway.metric(name, worker="d", role="decode", rank="0") for name in names] == [
        7,
        2,
        1,
        0,
        2,
    ]


async def test_the_three_keys_open_different_doors(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine, api_key="client", admin_key="operator")

    async def statuses(key):
        headers = {"authorization": f"Bearer {key}"}
        return [
            (await gateway.post(prompt=[1], headers=headers)).status_code,
            (await gateway.http.get("/v1/models", headers=headers)).status_code,
            (await gateway.http.get("/admin/workers", headers=headers)).status_code,
        ]

    assert [await statuses(key) for key in ("client", "operator")] == [[200, 200, 401], [401, 401, 200]]
    assert ["authorization" in request.headers for request in engine.requests] == [False]


async def test_without_a_key_the_admin_api_refuses_other_sites(rig):
    gateway = await rig.router(ready=False)
    refused = [{"origin": "http://evil.example"}, {"sec-fetch-site": "cross-site"}, {"host": "evil.example"}]
    for headers in refused:
        assert (await gateway.admin.get("/admin/workers", headers=headers)).status_code == 403
    assert (await gateway.admin.get("/admin/workers", headers={"origin": gateway.url})).status_code == 200


async def test_without_a_key_the_admin_api_refuses_what_came_through_a_proxy(rig):
    keyless, keyed = await rig.router(ready=False), await rig.router(ready=False, admin_key="operator")
    for name in ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP"):
        answer = await keyless.admin.get("/admin/workers", headers={name: "127.0.0.1"})
        assert (answer.status_code, answer.json()["error"]["code"]) == (403, "admin_key_required")
        assert (await keyed.admin.get("/admin/workers", headers={name: "127.0.0.1"})).status_code == 200
    as_nginx_sends_it = head("/admin/workers", method="GET").replace(b"HTTP/1.1", b"HTTP/1.0")
    assert (await (await RawClient.open(rig, keyless, as_nginx_sends_it)).reply()).status_code == 403


async def test_without_a_key_v1_refuses_other_sites_pages_but_no_other_client(rig):
    engine = await rig.engine()
    keyless, keyed = await rig.router(engine), await rig.router(engine, api_key="client")
    refused = [
        {"origin": "http://other.example", "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"origin": "http://rebound.example", "host": "rebound.example"},
    ]
    served = [
        {"host": "kvrouter.default.svc:8080"},
        {"host": "llm.example", "x-forwarded-for": "127.0.0.1", "x-forwarded-proto": "https"},
        {"sec-fetch-mode": "cors"},  # Node's fetch sends it.
        {"origin": keyless.url, "sec-fetch-site": "same-origin"},
        {"origin": keyless.url},
    ]
    for cases, status in [(refused, 403), (served, 200)]:
        for headers in cases:
            assert (await keyless.post(prompt=[1], headers=headers)).status_code == status, headers
            assert (await keyless.http.get("/v1/models", headers=headers)).status_code == status, headers
    assert len(engine.requests) == len(served)
    for headers in refused:
        assert (await keyed.post(prompt=[1], headers=headers | {"x-api-key": "client"})).status_code == 200


def test_behind_an_ingress_a_page_of_the_same_site_may_call_v1():
    def check(headers):
        check_not_from_other_site(list(headers.items()), replace(Settings(), host="0.0.0.0"))

    page = {b"origin": b"https://llm.example"}
    check(page | {b"host": b"llm.example"})
    check(page | {b"host": b"kvrouter:8080", b"x-forwarded-host": b"llm.example"})
    check(page | {b"host": b"kvrouter:8080", b"sec-fetch-site": b"same-origin"})
    with pytest.raises(ApiError, match="--api-key"):
        check(page | {b"host": b"kvrouter:8080"})


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, False),
        ({"host": "0.0.0.0"}, True),
        ({"host": "::"}, True),
        ({"host": "::", "api_key": "k"}, False),
    ],
)
async def test_an_open_v1_off_loopback_is_warned_of_at_start(monkeypatch, caplog, changes, warns):
    monkeypatch.setattr(server, "_listen", lambda *_: socket.create_server(("127.0.0.1", 0)))
    async with server.run_router(replace(Settings(), **changes)):
        assert ("set --api-key" in caplog.text) == warns


async def test_a_503_from_any_route_says_when_to_try_again(rig):
    gateway = await rig.router(ready=False)
    for answer in (await gateway.http.get("/ready"), await gateway.post(prompt=[1])):
        assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")


async def test_without_a_key_the_admin_api_is_closed_off_loopback():
    headers = [(b"host", b"localhost:8080")]
    check_admin(headers, "1.1", Settings())
    with pytest.raises(ApiError, match="--admin-key"):
        check_admin(headers, "1.1", replace(Settings(), host="0.0.0.0"))


async def test_an_admin_port_takes_the_operators_routes_off_the_front_door(rig):
    gateway = await rig.router(await rig.engine(), admin_port="0")
    paths = ["/health", "/v1/models", "/admin/workers", "/metrics", "/docs", "/openapi.json"]
    assert [(await gateway.http.get(path)).status_code for path in paths] == [200, 200, 404, 404, 404, 404]
    assert [(await gateway.admin.get(path)).status_code for path in paths] == [200, 404, 200, 200, 200, 200]


async def test_an_unknown_route_says_where_the_known_ones_are(rig):
    gateway = await rig.router(ready=False, admin_port="0")
    at_the_door = (await gateway.http.post("/chat/completions")).json()["error"]["message"]
    at_the_admin_port = (await gateway.admin.post("/v1/chat/completions")).json()["error"]["message"]
    assert "POST to /v1/chat/completions" in at_the_door
    assert "admin port" in at_the_door
    assert "main port" in at_the_admin_port
    assert "/dashboard" in at_the_admin_port
