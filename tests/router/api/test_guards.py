"""Keys, routes, limits and bad input, on every inference route."""

import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrouter.router.protocol.apis import APIS
from tests.support.bodies import body_for
from tests.support.fleets import CONNECTORS, split_engines
from tests.support.process import Command
from tests.support.publisher import payload, stored
from tests.support.raw_client import RawClient, head, request
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
CHUNKED = "transfer-encoding: chunked"
KEYS = {"api_key": "client-secret", "admin_key": "operator-secret", "worker_key": "engine-secret"}
OPENAI_TYPES = {401: "authentication_error", 404: "not_found_error", 503: "server_error"}
ANTHROPIC_TYPES = OPENAI_TYPES | {413: "request_too_large", 503: "overloaded_error"}


def assert_refused(answer, path, status, code):
    assert answer.status_code == status, (path, answer.text)
    assert answer.headers["content-type"] == "application/json"
    body, is_anthropic = answer.json(), path.startswith("/v1/messages")
    error = body.pop("error")
    assert body == ({"type": "error"} if is_anthropic else {})
    kind = (ANTHROPIC_TYPES if is_anthropic else OPENAI_TYPES).get(status, "invalid_request_error")
    assert (error["code"], error["type"]) == (code, kind)
    assert error["message"]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def with_field(path, field):
    """A valid body, but for the bytes of one more field."""
    return json.dumps(body_for(path)).encode()[:-1] + b", " + field + b"}"


def of_size(path, size):
    return with_field(path, b'"pad": "%b"' % (b"x" * (size - len(with_field(path, b'"pad": ""')))))


async def stubbed(rig, **flags):
    """A router whose worker accepts anything, so that every refusal is the router's."""
    stub = await rig.stub(routes=dict.fromkeys(APIS, reply({"choices": []})))
    return await rig.router(stub.url, **flags), stub


def served(stub):
    return [call for call in stub.calls if call.path in APIS]


async def split_pair(rig, connector, **config):
    prefill, decode, flags = await split_engines(rig, connector, **config)
    return [*prefill, *decode], flags


def routes_of(connector):
    """A fleet of SGLang pairs cannot embed."""
    return [path for path in APIS if (connector, path) != ("sglang", "/v1/embeddings")]


# Keys and routes


async def test_only_the_client_key_opens_a_route_and_only_the_worker_key_reaches_the_engine(rig):
    gateway, stub = await stubbed(rig, **KEYS)
    wrong = [KEYS["admin_key"], KEYS["worker_key"], "client-secre", "client-secrets", "CLIENT-SECRET"]
    refused = [{}, {"authorization": "Basic client-secret"}, {"authorization": "client-secret"}]
    refused += [*map(bearer, wrong), *({"x-api-key": key} for key in wrong), {"x-api-key": b"\xff\xe9"}]
    accepted = [
        bearer("client-secret"),
        {"Authorization": "bearer client-secret"},
        {"X-Api-Key": "client-secret"},
        {"x-api-key": "client-secret", **bearer("another")},
    ]
    for path in APIS:
        for headers in refused:
            answer = await gateway.http.post(path, json=body_for(path), headers=headers)
            assert_refused(answer, path, 401, "invalid_api_key")
        for headers in accepted:
            assert (await gateway.http.post(path, json=body_for(path), headers=headers)).status_code == 200
    for path in ("/v1/models", "/v1/models/sim"):
        statuses = [(await gateway.http.get(path, headers=each)).status_code for each in refused + accepted]
        assert statuses == [401] * len(refused) + [200] * len(accepted)
    assert len(served(stub)) == len(APIS) * len(accepted)
    keys = {(call.headers.get("authorization"), call.headers.get("x-api-key")) for call in stub.calls}
    assert keys == {("Bearer engine-secret", None)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("Bearer mine", "mine")),
        ({"api_key": "mine"}, (None, None)),
        ({"worker_key": "engine-secret"}, ("Bearer engine-secret", None)),
    ],
)
async def test_a_clients_key_passes_only_if_the_router_has_none(rig, flags, expected):
    gateway, stub = await stubbed(rig, **flags)
    for path in APIS:
        await gateway.http.post(path, json=body_for(path), headers={"x-api-key": "mine", **bearer("mine")})
    keys = [(call.headers.get("authorization"), call.headers.get("x-api-key")) for call in served(stub)]
    assert keys == [expected] * len(APIS)


@pytest.mark.parametrize("connector", CONNECTORS)
async def test_fault_4_every_leg_of_every_route_carries_the_worker_key(rig, connector):
    engines, flags = await split_pair(rig, connector, api_key=KEYS["worker_key"])
    gateway = await rig.router(*engines, **KEYS, **flags)
    for path in routes_of(connector):
        answer = await gateway.http.post(path, json=body_for(path), headers={"x-api-key": "client-secret"})
        assert answer.status_code == 200, answer.text
    for engine in engines:
        assert {each.path for each in engine.requests} >= set(APIS) - {"/v1/embeddings"}
        assert {each.headers["authorization"] for each in engine.requests} == {"Bearer engine-secret"}
        assert not any("x-api-key" in each.headers for each in engine.requests)

    # The likely mistake: the engines' key is given as the wrong one of the three.
    mistaken = await rig.router(*engines, ready=False, api_key="engine-secret", admin_key="engine-secret")
    for worker in range(2):
        assert "--worker-key" in await mistaken.until_warned("unauthorized", worker)
    for path in APIS:
        answer = await mistaken.http.post(path, json=body_for(path), headers=bearer("engine-secret"))
        assert_refused(answer, path, 503, "no_worker")


async def test_fault_4_an_engine_that_refuses_the_routers_key_is_not_the_clients_fault(rig):
    gateway, stub = await stubbed(rig, worker_key="stale")
    stub.routes |= dict.fromkeys(APIS, reply({"error": "Unauthorized"}, 401))
    for path in APIS:
        answer = await gateway.http.post(path, json=body_for(path))
        assert answer.status_code == 502
        assert "401 to the router's key" in answer.json()["error"]["message"]


async def test_only_listed_routes_are_forwarded(rig):
    gateway, stub = await stubbed(rig)
    unlisted = [
        "/flush_cache",
        "/reset_prefix_cache",
        "/sleep",
        "/v1/load_lora_adapter",
        "/V1/COMPLETIONS",
    ]
    unlisted += ["/v1/messages/batches", "/v1/responses/x/cancel", "/v1/completions/../../flush_cache"]
    for path in unlisted:
        client = await RawClient.open(rig, gateway, request(path, body_for(CHAT), "x-mark: 1"))
        assert_refused(await client.reply(), path, 404, "unknown_route")
    for path in APIS:
        for method in ("GET", "DELETE"):
            answer = await gateway.http.request(method, path, headers={"x-mark": "1"})
            assert_refused(answer, path, 405, "wrong_method")
        await gateway.http.post(f"{path}?beta=true", json=body_for(path), headers={"x-mark": "1"})
    assert [call.path for call in stub.calls if "x-mark" in call.headers] == list(APIS)


# Limits


async def test_a_body_may_be_as_large_as_the_limit_and_no_larger(rig):
    gateway, stub = await stubbed(rig, max_body_bytes="1000")
    client = await RawClient.open(rig, gateway)
    for path in APIS:
        for size in (1001, 1000):
            body = of_size(path, size)
            in_chunks = head(path, CHUNKED) + chunk(body[:600]) + chunk(body[600:]) + chunk(b"")
            for data in (request(path, body), in_chunks):
                await client.send(data)
                if size == 1000:
                    assert (await client.reply()).status_code == 200
                else:
                    assert_refused(await client.reply(), path, 413, "body_too_large")
        # Neither of these sends its body's end.
        declared = head(path, f"content-length: {2**40}", "expect: 100-continue")
        for data in (declared, head(path, CHUNKED) + chunk(b" " * 1001)):
            assert_refused(
                await (await RawClient.open(rig, gateway, data)).reply(), path, 413, "body_too_large"
            )
    assert [len(call.body) for call in served(stub)] == [1000] * 2 * len(APIS)


async def test_a_client_that_reads_only_after_its_whole_upload_gets_the_refusal(rig):
    gateway, _ = await stubbed(rig, max_body_bytes="1000")
    more_than_the_sockets_hold = "x" * 16 * 2**20
    for data, status, code in [
        (request(CHAT, more_than_the_sockets_hold.encode(), "connection: close"), 413, "body_too_large"),
        (request(CHAT, b"{}", f"cookie: {more_than_the_sockets_hold}"), 431, "headers_too_large"),
    ]:
        client = await RawClient.open(rig, gateway, data)
        assert_refused(await client.reply(), CHAT, status, code)
        assert await client.rest() == b""


@pytest.mark.parametrize(("flags", "limit"), [({}, 128), ({"max_json_depth": "5"}, 5)])
async def test_a_body_may_be_as_deep_as_the_limit_and_no_deeper(rig, flags, limit):
    gateway, stub = await stubbed(rig, **flags)
    for path in APIS:
        for opening, closing in [(b"[", b"]"), (b'{"[\\"{":', b"}")]:
            at_limit, *past_it = (
                with_field(path, b'"deep": ' + opening * (depth - 1) + b"0" + closing * (depth - 1))
                for depth in (limit, limit + 1, 5000)
            )
            assert (await gateway.http.post(path, content=at_limit)).status_code == 200
            for body in past_it:
                answer = await gateway.http.post(path, content=body)
                assert_refused(answer, path, 400, "invalid_json")
                assert f"more than {limit} levels" in answer.text
    assert len(served(stub)) == 2 * len(APIS)


async def test_fields_are_counted_however_they_are_spaced_but_not_inside_text(rig):
    gateway, _ = await stubbed(rig)
    for field in (b'"a":0,', b'"a" : 0,'):
        answer = await gateway.http.post(CHAT, content=with_field(CHAT, field * 400_001 + b'"z":0'))
        assert_refused(answer, CHAT, 400, "too_many_fields")
    document = with_field(CHAT, b'"document": "%b"' % (b'\\"a\\":0,' * 400_001))
    assert (await gateway.http.post(CHAT, content=document)).status_code == 200


async def test_slow_headers_and_bodies_are_ended_however_they_trickle(rig):
    gateway, stub = await stubbed(rig, upload_timeout="1")

    async def check(path, start, drop):
        client = await RawClient.open(rig, gateway, start)
        assert_refused(await client.trickle(drop, 0.1), path, 408, "upload_stalled")
        if not drop:
            assert await client.rest() == b""

    cases = [
        (path, start, drop)
        for path in APIS
        for start, more in [
            (head(path)[:-2], b"x-more: 1\r\n"),
            (head(path, "content-length: 100000"), b" "),
            (head(path, CHUNKED), chunk(b" ")),
        ]
        for drop in (b"", more)
    ]
    silent = await RawClient.open(rig, gateway)
    await asyncio.gather(*(check(*case) for case in cases))
    assert await silent.rest() == b""
    assert served(stub) == []
    assert await gateway.metric("requests_total", outcome="upload_stalled") == len(cases)
    assert await gateway.metric("open_requests") == 0


async def test_the_upload_timeout_spares_a_slow_reply_and_an_idle_connection(rig):
    gateway, stub = await stubbed(rig, upload_timeout="1", max_body_bytes="1000")
    released = asyncio.Event()

    async def held(call):
        await released.wait()
        return reply({})

    stub.routes[CHAT] = held
    waiting = await RawClient.open(rig, gateway, request(CHAT, body_for(CHAT)))
    idle = await RawClient.open(rig, gateway, head(CHAT, "content-length: 1001"))
    assert (await idle.reply()).status_code == 413
    await idle.send(b" " * 1001)
    await gateway.http.get("/health")
    assert await (await RawClient.open(rig, gateway)).rest() == b""  # So the time has passed for them too.
    released.set()
    await idle.send(request(CHAT, body_for(CHAT)))
    assert [(await each.reply()).status_code for each in (waiting, idle)] == [200, 200]


async def test_headers_may_take_64_kib_however_they_arrive(rig):
    gateway, stub = await stubbed(rig)
    for path in APIS:
        client = await RawClient.open(rig, gateway)
        for _ in range(2):  # The count starts again with each request.
            await client.send(request(path, body_for(path), "cookie: " + "x" * 60_000))
            assert (await client.reply()).status_code == 200
        for data in (
            request(path, body_for(path), "cookie: " + "x" * 66_000),
            request(path, body_for(path), *["x-many: 1"] * 7000),
            head(path)[:-2] + b"x-endless: " + b"x" * 66_000,
        ):
            answer = await (await RawClient.open(rig, gateway, data)).reply()
            assert_refused(answer, path, 431, "headers_too_large")
    assert len(served(stub)) == 2 * len(APIS)


async def test_trailers_are_bounded_and_never_become_headers(rig):
    gateway, stub = await stubbed(rig)
    start = head(CHAT, CHUNKED) + chunk(json.dumps(body_for(CHAT)).encode()) + b"0\r\n"
    client = await RawClient.open(rig, gateway, start + b"x-late: 1\r\n\r\n")
    assert (await client.reply()).status_code == 200
    assert "x-late" not in served(stub)[0].headers
    await client.send(start + b"x-endless: " + b"x" * 2**20)
    assert_refused(await client.reply(), CHAT, 431, "headers_too_large")


async def test_open_requests_are_limited_and_every_ending_frees_a_place(rig):
    gateway, stub = await stubbed(rig, max_open_requests="2")

    async def until_open(count):
        async def matches():
            return await gateway.metric("open_requests") == count

        await eventually(matches)

    data = request(CHAT, body_for(CHAT))
    finishing, leaving = [await RawClient.open(rig, gateway, data[:-1]) for _ in range(2)]
    await until_open(2)
    for path in APIS:
        answer = await gateway.http.post(path, json=body_for(path))
        assert_refused(answer, path, 503, "too_many_requests")
        assert answer.headers["retry-after"] == "1"
    assert [(await gateway.http.get(path)).status_code for path in ("/health", "/ready")] == [200, 200]
    assert served(stub) == []

    leaving.leave()
    await until_open(1)
    for content, status in [(b"{", 400), (b'{"model": "other"}', 404), (with_field(CHAT, b'"a": 0'), 200)]:
        assert (await gateway.http.post(CHAT, content=content)).status_code == status
    await finishing.send(data[-1:])
    assert (await finishing.reply()).status_code == 200
    await until_open(0)


async def test_the_newest_upload_gives_way_when_the_open_bodies_are_too_large(rig):
    gateway, _ = await stubbed(rig, max_open_bytes="1500")
    data = request(CHAT, of_size(CHAT, 1000))
    older = await RawClient.open(rig, gateway, data[:-1])
    await eventually(lambda: gateway.metric("open_requests"))
    newer = await RawClient.open(rig, gateway, data[:-1])
    assert_refused(await newer.reply(), CHAT, 503, "too_many_requests")
    await older.send(data[-1:])
    assert (await older.reply()).status_code == 200


async def test_a_client_that_stops_reading_holds_back_its_engine_and_is_then_cut_off(rig):
    gateway, stub = await stubbed(rig, stall_timeout="0.5")
    written = []

    async def flood(call):
        call.writer.write(STREAM_HEAD)
        while True:
            written.append(call.writer.write(chunk(b"data: %b\n\n" % (b"x" * 2**20))))
            await call.writer.drain()

    stub.routes[CHAT] = flood
    await RawClient.open(rig, gateway, request(CHAT, body_for(CHAT, stream=True)))
    await eventually(lambda: gateway.metric("requests_total", outcome="client_left"))
    assert len(written) < 100
    assert await gateway.each("inflight_requests") == [0]


def batch_of_size(size, event):
    return next(data for pad in range(size) if len(data := payload(event | {"pad": "x" * pad})) == size)


@pytest.mark.parametrize("replay", [True, False])
async def test_an_event_batch_past_the_limit_is_counted_and_lost(rig, replay):
    gateway, publisher = await rig.scripted(replay=replay, max_event_bytes="1000")
    await gateway.until_applied(publisher.send_payload(batch_of_size(1000, stored([1], range(4)))))
    assert await gateway.hashes() == {1}
    publisher.send_payload(batch_of_size(1001, stored([2], range(4, 8))))
    await gateway.until_applied(publisher.send(stored([3], range(8, 12))))
    assert await gateway.hashes() == {3}  # The lost batch may have removed 1.
    assert await gateway.metric("events_skipped_total", reason="oversized_batch") == 1


# Bad input


async def test_malformed_json_and_utf_8_reach_no_engine(rig):
    gateway, stub = await stubbed(rig)
    for path in APIS:
        valid = json.dumps(body_for(path))
        bodies = [b"", b"null", b"[]", b'"text"', valid[:-1].encode(), (valid * 2).encode()]
        bodies += [valid.encode("utf-16"), valid.replace('"', "'").encode(), with_field(path, b"")]
        fields = [b'"a": "\n"', b'"a": "\\x"', b'"a": 01', b'"caf\xe9": 0']
        fields += [b'"a": "caf\xe9"', b'"a": [{"\xff": 0}]', b'"a": "\xed\xa0\x80"', b'"a": "\xf0\x9f\x98"']
        for body in [*bodies, *(with_field(path, field) for field in fields)]:
            assert_refused(await gateway.http.post(path, content=body), path, 400, "invalid_json")
    assert served(stub) == []


async def test_a_body_saved_with_a_byte_order_mark_is_served(rig):
    gateway, stub = await stubbed(rig)
    body = json.dumps(body_for(CHAT))
    assert (await gateway.http.post(CHAT, content=body.encode("utf-8-sig"))).status_code == 200
    assert served(stub)[0].body == body.encode()


async def test_utf_8_is_checked_all_through_a_large_body(rig):
    gateway, stub = await stubbed(rig)
    valid = with_field(CHAT, b'"a": "%b"' % ("€".encode() * 2**20))
    answer = await gateway.http.post(CHAT, content=valid[:-3] + b'"}')
    assert_refused(answer, CHAT, 400, "invalid_json")
    assert "UTF-8" in answer.text
    await gateway.http.post(CHAT, content=valid)
    assert [call.body == valid for call in served(stub)] == [True]


async def test_odd_values_are_the_engines_to_judge(rig):
    gateway, _ = await stubbed(rig)
    names = ["prompt", "messages", "input", "n", "max_tokens", "max_output_tokens", "stream", "cache_salt"]
    names += ["vllm_xargs", "truncate_prompt_tokens", "tools", "add_special_tokens"]
    values = [b"null", b"-1", b"9" * 400, b"1e999", b"NaN", b'"\\ud83d"', b"[]", b"[[], null]", b'[{"a": 0}]']
    client = await RawClient.open(rig, gateway)
    for path in APIS:
        for name in names:
            for value in values:
                await client.send(request(path, with_field(path, b'"%b": %b' % (name.encode(), value))))
                assert (await client.reply()).status_code == 200, (path, name, value)


async def test_malformed_http_is_named_and_its_connection_closed(rig):
    gateway, stub = await stubbed(rig)
    cases = [(CHAT, b"\x16\x03\x01\x02\x00\x01"), (CHAT, b"hello\r\n\r\n")]
    for path in APIS:
        valid = json.dumps(body_for(path)).encode()
        cases += [
            (path, head(path, "no colon")),
            (path, head(path, "x-control: a\0b")),
            (path, head(path, "content-length: -1")),
            (path, head(path, "content-length: 2", "content-length: 3")),
            (path, head(path, "content-length: 2", CHUNKED)),
            (path, head(path, CHUNKED) + b"not a size\r\n"),
            (path, head(path, f"content-length: {len(valid) - 3}") + valid),
        ]
    for path, data in cases:
        client = await RawClient.open(rig, gateway, data)
        assert_refused(await client.reply(), path, 400, "invalid_http")
        assert await client.rest() == b""
    assert served(stub) == []
    assert await gateway.metric("open_requests") == 0


async def test_unusual_but_valid_http_is_served(rig):
    gateway, stub = await stubbed(rig)
    body = json.dumps(body_for(CHAT)).encode()
    # Java's client offers HTTP/2 like this by default.
    upgrade = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAAB"]
    client = await RawClient.open(rig, gateway)
    for data in (
        request(CHAT, body, *upgrade),
        head(CHAT, CHUNKED, *upgrade) + chunk(body) + chunk(b""),
        head(CHAT, f"content-length: {len(body):05000}") + body,
    ):
        await client.send(data)
        assert (await client.reply()).status_code == 200
    await client.send(head(CHAT, f"content-length: {len(body)}", "expect: 100-continue"))
    assert (await client.reply()).status_code == 100
    await client.send(body + request(CHAT, body, "connection: close"))
    assert [(await client.reply()).status_code for _ in range(2)] == [200, 200]
    assert await client.rest() == b""
    assert [call.body for call in served(stub)] == [body] * 5
    assert not any(name in call.headers for call in served(stub) for name in ("upgrade", "http2-settings"))


async def test_a_client_that_leaves_with_a_second_request_queued_ends_its_first(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine)
    engine.pause()
    client = await RawClient.open(rig, gateway, request(CHAT, body_for(CHAT)) * 2)
    await eventually(lambda: engine.open_requests)
    client.leave()
    await eventually(lambda: not engine.open_requests)
    assert len(engine.requests) == 1


@pytest.mark.parametrize("requests", [1, 2])
@pytest.mark.parametrize("has_output", [False, True])
async def test_a_client_that_leaves_is_no_error_in_the_log(rig, caplog, requests, has_output):
    engine = await rig.engine()
    gateway = await rig.router(engine)
    engine.faults.stall_after_chunks = 3 * has_output
    client = await RawClient.open(rig, gateway, request(CHAT, body_for(CHAT, stream=True)) * requests)
    await (client.reply() if has_output else eventually(lambda: engine.open_requests))
    client.leave()
    await eventually(lambda: gateway.metric("requests_total", outcome="client_left"))
    assert [each.message for each in caplog.records if each.levelname == "ERROR"] == []


async def test_nothing_that_a_client_sends_becomes_a_label(rig):
    gateway, stub = await stubbed(rig)
    stub.routes["/v1/models"] = reply({}, 404)
    takes_any_model = await rig.router(stub.url)

    async def series_after(router, mark):
        for path in APIS:
            headers = {"x-request-id": mark, "user-agent": mark, "x-smg-routing-key": mark, mark: mark}
            fields = {"user": mark, "cache_salt": mark, "lora_path": mark, "chat_template": mark, mark: mark}
            for model in ("sim", mark, f"sim:{mark}"):
                body = body_for(path, mark, model=model, **fields)
                await router.http.post(f"{path}?{mark}", json=body, headers=headers)
            await router.http.post(path, content=mark)
            await router.http.post(f"{path}/{mark}")
            await (await RawClient.open(rig, router, head(path, method=mark))).reply()
        text = (await router.admin.get("/metrics")).text
        assert mark not in text
        samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
        counted = [each for each in samples if each.name == "kvrouter_requests_total" and each.value]
        return {each.labels["outcome"] for each in counted}

    assert await series_after(gateway, "marked") == {"ok", "model_not_found", "invalid_json", "invalid_http"}
    assert await series_after(takes_any_model, "marked") == {"ok", "invalid_json", "invalid_http"}


@pytest.mark.parametrize("connector", CONNECTORS)
async def test_fault_35_a_client_cannot_name_a_host_or_a_rank(rig, connector):
    engines, flags = await split_pair(rig, connector)
    gateway, second = await rig.router(*engines, **flags), await rig.stub()
    host, port, mark = "127.0.0.1", second.port, "from-the-client"
    spec = {
        "req_id": mark,
        "receiver_host": host,
        "receiver_init_port": [port],
        "receiver_alloc_port": [port],
    }
    params = {"do_remote_prefill": True, "remote_host": host, "remote_port": port, "remote_engine_id": mark}
    params |= {"remote_bootstrap_addr": second.url, "transfer_id": mark, "disagg_spec": spec}
    plain = {"kv_transfer_params": params, "ec_transfer_params": params, "bootstrap_host": mark}
    plain |= dict.fromkeys(["bootstrap_port", "bootstrap_room", "decode_tp_size"], port)
    plain |= dict.fromkeys(["data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"], port)
    plain |= {"bootstrap_pair_key": mark, "vllm_xargs": {"kv_transfer_params": params, "kept": 1}}
    steering = json.dumps(params)
    fields = [
        f'"vllm_xargs": {{"kv_transfer_params": {steering}, "\\ud83d": 0}}',
        json.dumps(plain)[1:-1],
        json.dumps(plain)[1:-1].replace("_", "\\u005f"),
        f'"kv_transfer_params": {steering}, "kv_transfer_params": null',
        f'"vllm_xargs": {{"kv_transfer_params": {steering}}}, "vllm_xargs": {{}}',
    ]
    names = ["X-Prefiller-Host-Port", "x-PREFILL-url", "X-Data-Parallel-Rank", "X-Encoder-Hosts-Ports"]
    names += ["X-Gateway-Destination-Endpoint", "X-SMG-Target-Worker", "X-Worker-Instance-ID", "X-DP-Rank"]
    lines = [f"{name}: {host}:{port}" for name in [*names, "X-Override-Bootstrap-Host"]]
    client = await RawClient.open(rig, gateway)
    for path in routes_of(connector):
        for field in fields:
            await client.send(
                request(path, with_field(path, field.encode()), *lines, "X-SMG-Routing-Key: t1")
            )
            answer = await client.reply()
            assert answer.status_code == 200, answer.text

    assert second.connections == 0
    assert engines[1].transfers or connector == "lmcache"  # LMCache sends no chunk of so short a prompt.
    for engine in engines:
        assert len(engine.requests) >= 4 * len(fields)
        for each in engine.requests:
            assert mark.encode() not in each.body
            assert port not in each.json.values()
            assert f"{host}:{port}" not in each.headers.values()
            assert each.headers["x-smg-routing-key"] == "t1"


async def test_fault_36_a_client_key_changes_nothing_and_no_secret_is_shown(rig):
    redis, second = await rig.redis("requirepass redis-secret"), await rig.stub()
    engines = await rig.pair(api_key=KEYS["worker_key"])
    workers = [word for each in engines for word in (f"--{each.config.role}", each.spec)]
    environ = {f"KVROUTER_{name.upper()}": key for name, key in KEYS.items()}
    environ["KVROUTER_REDIS"] = redis.url.replace("//", "//:redis-secret@")
    flags = ["--port", "0", "--log-level", "debug", "--shutdown-delay", "0"]
    command = await Command.start(rig.stack, "serve", *flags, *workers, **environ)
    gateway, shown = await rig.gateway(await command.url(), admin_key=KEYS["admin_key"]), []
    await gateway.ready()
    await gateway.until_store("state", "ok")

    async def status_of(method, path, headers, **options):
        answer = await gateway.http.request(method, path, headers=headers, **options)
        shown.append(f"{answer.headers.raw} {answer.text}")
        return answer.status_code

    client, prompt = bearer("client-secret"), "a prompt-secret " * 20
    for path in APIS:
        body = body_for(path, prompt)
        assert await status_of("POST", path, client, json=body) == 200
        assert await status_of("POST", path, bearer("mistyped-secret"), json=body) == 401
        assert await status_of("POST", path, client, content=json.dumps(body)[:-1]) == 400
        invalid = await RawClient.open(
            rig, gateway, request(path, body, "authorization Bearer client-secret")
        )
        shown.append((await invalid.reply()).text)
    await gateway.until_mirrors(engines)
    blocks, ids = await gateway.each("cached_blocks"), await gateway.each("id")

    routes = (await gateway.admin.get("/openapi.json")).json()["paths"]
    calls = [(method, path) for path in routes if path.startswith("/admin") for method in routes[path]]
    assert ("post", "/admin/workers") in calls
    for headers in (client, {"x-api-key": "client-secret"}, bearer("engine-secret")):
        for method, path in calls:
            path = path.replace("{worker_id}", ids[0])
            assert await status_of(method, path, headers, json={"url": second.url}) == 401
        for path in ("/flush_cache", "/reset_prefix_cache"):
            assert await status_of("POST", path, headers) == 404
    assert second.connections == 0
    assert await gateway.each("state") == ["ready", "ready"]
    assert [len(each.ranks[0].cached_hashes) for each in engines] == blocks != [0, 0]

    # Faults are where secrets tend to be quoted.
    await redis.kill()
    await gateway.until_store("state", "down")
    for engine in engines:
        await engine.stop()
    assert await status_of("POST", CHAT, client, json=body_for(CHAT, prompt)) in (502, 503)
    for path in ("/metrics", "/admin/workers", "/admin/store", "/openapi.json"):
        assert await status_of("GET", path, bearer("operator-secret")) == 200
    command.process.terminate()
    await command.ended()
    assert '"message":"request"' in command.output
    assert [text for text in [*command.lines, *shown] if "secret" in text] == []
