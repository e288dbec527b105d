"""The inference routes that not every engine has."""

import asyncio
import hashlib
import random

import openai
import pytest

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.protocol.apis import APIS
from kvrouter.router.protocol.form import Form
from kvrouter.router.protocol.other_apis import ALL_APIS
from tests.support.choices import events_of
from tests.support.fleets import split_fleet
from tests.support.raw_client import RawClient, request
from tests.support.rig import http_client, prefill_of, tokens, words
from tests.support.stub import reply
from tests.support.tenants import key_of, usage_by_tenant, write_tenants
from tests.support.waiting import eventually

OTHER_PATHS = [path for path in ALL_APIS if path not in APIS]
FRONT_END_PATHS = ["/v1/messages/count_tokens", "/tokenize", "/detokenize"]
ONLY_ON = {
    "vllm": {"/rerank", "/v2/rerank", "/score", "/pooling", "/v2/embed", "/v1/audio/translations"},
    "sglang": {"/generate", "/encode", "/v1/classify", "/v1/tokenize", "/v1/detokenize"},
}
SGLANG_BODIES = {"/v1/score": {"query": "Why?", "items": ["So."]}, "/classify": {"text": "Hello"}}
AUDIO = "/v1/audio/transcriptions"
# Every other POST route of vLLM 0.32 and SGLang 1.0.1 that changes or shows an engine's state.
MANAGEMENT_PATHS = """
    /abort_request /abort_requests /add_external_corpus /begin_weight_update /checkpoint/prepare
    /checkpoint/restore /close_session /collective_rpc /configure_logging /continue_generation
    /fault_tolerance/apply /flush_cache /freeze_gc /get_weights_by_name /hicache/storage-backend
    /init_weight_transfer_engine /invocations /load_lora_adapter /open_session /pause /pause_generation
    /pd_role_switch /release_kv_cache_memory /release_memory_occupation /reset_encoder_cache /reset_mm_cache
    /reset_prefix_cache /resume /scale_elastic_ep /server_info /set_internal_state /sleep /slow_down
    /start_profile /unload_lora_adapter /update_weights /update_weights_from_disk /v1/load_lora_adapter
    /v1/unload_lora_adapter /v1/chat/completions/render /wake_up /generate/../flush_cache /tokenize/../sleep
""".split()  # noqa: SIM905


def ask(gateway, path, kind="vllm", headers=None):
    if ALL_APIS[path].takes_form:
        return gateway.http.post(path, data={"model": "sim"}, files={"file": b"RIFF"}, headers=headers)
    body = (kind == "sglang" and SGLANG_BODIES.get(path)) or ALL_APIS[path].example
    return gateway.http.post(path, json={"model": "sim", **body}, headers=headers)


def generate(gateway, limit=4, **body):
    return gateway.http.post("/generate", json={"sampling_params": {"max_new_tokens": limit}, **body})


@pytest.mark.parametrize(("kind", "other"), [("vllm", "sglang"), ("sglang", "vllm")])
async def test_an_engine_gets_the_routes_that_it_has_and_no_others(rig, kind, other):
    engine = await rig.engine(kind=kind, api_key="engine")
    gateway = await rig.router(engine, api_key="client", worker_key="engine")
    for path in OTHER_PATHS:
        assert (await ask(gateway, path, kind)).status_code == 401
        answer = await ask(gateway, path, kind, {"x-api-key": "client"})
        if path in ONLY_ON[other]:
            assert (answer.status_code, answer.json()["error"]["code"]) == (404, "route_not_served")
        else:
            assert answer.status_code == 200, answer.text
            assert await gateway.metric("http_requests_total", route=path, status="200") == 1
    assert await gateway.metric("retries_total") == await gateway.metric("tokenize_fallbacks_total") == 0


async def test_a_mixed_fleet_sends_each_route_to_an_engine_that_reads_it(rig):
    engines = {kind: await rig.engine(kind=kind) for kind in ONLY_ON}
    gateway = await rig.router(*engines.values())
    ids = dict(zip(engines, await gateway.each("id"), strict=True))
    for kind, paths in ONLY_ON.items():
        for path in [*paths, *SGLANG_BODIES] * 2:
            answer = await ask(gateway, path, kind)
            assert (answer.status_code, prefill_of(answer)) == (200, ids[kind]), path
    assert len({prefill_of(await ask(gateway, "/detokenize")) for _ in range(3)}) == 1
    assert await gateway.metric("retries_total") == 0

    engines["sglang"].faults.fail_status = 500
    assert (await generate(gateway, text="Hello")).status_code == 500  # A retry keeps to its kind too.
    await engines["sglang"].stop()
    await gateway.until("state", ["ready", "down"])
    assert (await generate(gateway, text="Hello")).json()["error"]["code"] == "no_worker"
    assert (await ask(gateway, "/detokenize")).status_code == 200


async def test_an_embedding_model_is_not_asked_to_generate(rig):
    engine = await rig.engine(kind="sglang", is_embedding=True)
    gateway = await rig.router(engine)
    assert [(await ask(gateway, path)).status_code for path in ("/generate", AUDIO, "/encode")] == [
        404,
        404,
        200,
    ]
    assert [each.path for each in engine.requests] == ["/encode"]


@pytest.mark.parametrize("connector", ["lmcache", "sglang"])
async def test_no_route_harms_a_worker_that_needs_hand_off_data(rig, connector):
    fleet = await split_fleet(rig, connector)
    kind, other = ("sglang", "vllm") if connector == "sglang" else ("vllm", "sglang")
    for path in sorted(set(OTHER_PATHS) - ONLY_ON[other]):
        for _ in range(2):
            answer = await ask(fleet.gateway, path, kind)
            if kind == "sglang" and ALL_APIS[path].runs_model and path != "/generate":
                assert answer.json()["error"]["code"] == "cannot_split"
            else:
                assert answer.status_code == 200, answer.text
    assert {each.path for each in fleet.prefill[0].requests} <= {"/generate"}
    await fleet.until_idle()


async def test_a_route_that_the_model_lacks_is_no_fault_of_its_workers(rig):
    stubs = [await rig.stub(), await rig.stub()]
    gateway = await rig.router(*(each.url for each in stubs))
    assert (await ask(gateway, "/v1/rerank")).status_code == 404
    assert sum(len(each.calls_to("/v1/rerank")) for each in stubs) == 1
    assert not any(each.faults or each.outliers.failures_in_a_row for each in gateway.router.fleet.workers)


async def test_a_tenant_keeps_to_its_models_and_cache_and_is_charged_for_every_sample(rig, tmp_path):
    config = write_tenants(tmp_path / "router.yaml", a={}, b={}, other={"models": ["other"]})
    gateway = (await split_fleet(rig, "sglang", flags={"config": config})).gateway
    for path in ("/tokenize", AUDIO, "/generate"):
        assert (await ask(gateway, path, headers=key_of("other"))).status_code == 403

    body = {"input_ids": tokens(100, 0), "sampling_params": {"n": 3, "max_new_tokens": 4}}
    for tenant, is_stream, hit in [("a", False, 0), ("a", True, 96), ("b", True, 0)]:
        answer = await gateway.http.post(
            "/generate", json=body | {"stream": is_stream}, headers=key_of(tenant)
        )
        first = (events_of(answer.text) if is_stream else answer.json())[0]
        assert first["meta_info"]["cached_tokens"] == int(answer.headers["x-kvrouter-cached-tokens"]) == hit
    answer = await gateway.post(prompt=tokens(50, 1), n=3, max_tokens=5, stream=True, headers=key_of("b"))
    assert not any(each.get("usage") for each in events_of(answer.text))
    usage = await usage_by_tenant(gateway)
    assert [usage[name]["completion_tokens"] for name in "ab"] == [24, 27]


async def test_management_routes_stay_closed(rig):
    stub = await rig.stub()
    gateway = await rig.router(stub.url)
    client = await RawClient.open(rig, gateway)
    for path in MANAGEMENT_PATHS:
        await client.send(request(path, {"model": "sim"}, "x-mark: 1"))
        assert (await client.reply()).json()["error"]["code"] == "unknown_route", path
        assert (await gateway.http.get(path, headers={"x-mark": "1"})).status_code == 404
    assert not any("x-mark" in call.headers for call in stub.calls)


# Routes that run no model


async def test_counting_tokens_neither_waits_for_a_scheduler_nor_vouches_for_it(rig):
    fleet = await split_fleet(rig, "nixl")
    gateway, ranks = fleet.gateway, [each.ranks[0] for each in fleet.gateway.router.fleet.workers]
    for engine in fleet.engines:
        engine.pause()
    for seed in range(3):
        gateway.begin(tokens(9000, seed), stream=True)
    await eventually(lambda: gateway.router.admission.dispatcher.held)

    def state():
        return [
            (each.routed_requests, len(each.progress.waiting), each.progress.is_expected) for each in ranks
        ]

    await eventually(lambda: ranks[0].progress.waiting)
    ranks[1].worker.outliers.failures_in_a_row = 2
    before = state()[1]
    counted, split, _ = [(await ask(gateway, path)).json() for path in FRONT_END_PATHS]
    joined = await gateway.http.post("/detokenize", json={"tokens": split["tokens"]})
    assert (counted["input_tokens"] > 1, joined.json()) == (True, {"prompt": "Hello"})
    assert (state()[1], ranks[1].worker.outliers.failures_in_a_row) == (before, 2)
    assert await gateway.metric("e2e_request_latency_seconds_count") == 0


async def test_a_front_end_that_fails_or_hangs_is_passed_over(rig):
    async def hang(call):
        await call.reader.read()

    routes = [reply({}, 500), hang, reply({"prompt": "text"})]
    stubs = [await rig.stub(routes={"/detokenize": each}) for each in routes]
    gateway = await rig.router(*(each.url for each in stubs), hang_timeout="1")
    await gateway.until("state", ["ready"] * 3)
    answers = await asyncio.gather(*(ask(gateway, "/detokenize") for _ in stubs))
    assert [each.json() for each in answers] == [{"prompt": "text"}] * 3
    assert await gateway.metric("retries_total", reason="hung") >= 2


async def test_a_refusal_to_count_is_relayed_and_not_retried(rig):
    gateway = await rig.router(*await rig.engines(2))
    answer = await gateway.http.post(FRONT_END_PATHS[0], json={"model": "sim", "messages": 5})
    assert (answer.status_code, await gateway.metric("retries_total")) == (400, 0)
    unknown = await gateway.http.post(FRONT_END_PATHS[0], json={"model": "other"})
    assert (unknown.status_code, unknown.json()["type"]) == (404, "error")


# Audio


async def test_a_form_reaches_its_models_worker_unchanged(rig):
    engines = [await rig.engine(), await rig.engine(model="whisper")]
    gateway = await rig.router(*engines)
    sound = (
        random.Random(0).randbytes(600_000) + b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nsim'
    )
    sent = gateway.http.build_request("POST", AUDIO, data={"model": "whisper"}, files={"file": sound})
    raw = sent.read()
    text = (await gateway.http.send(sent)).json()["text"]
    (received,) = engines[1].requests
    assert (received.body == raw, received.headers["content-type"]) == (True, sent.headers["content-type"])

    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        assert (await client.audio.translations.create(model="whisper", file=sound)).text == text
        stream = await client.audio.transcriptions.create(model="whisper", file=sound, stream=True)
        assert "".join([each.choices[0]["delta"]["content"] async for each in stream]) == text
    assert not engines[0].requests


@pytest.mark.parametrize("given", [{"model": "alias"}, {}])
async def test_a_forms_model_can_be_replaced_or_added(rig, given):
    engine = await rig.engine()
    async with http_client(engine.url) as http:
        sent = http.build_request("POST", AUDIO, data={**given, "language": "en"}, files={"file": b"RIFF"})
        form = await Form.parse(sent.read(), sent.headers["content-type"].encode(), TimeSlicer(), None)
        form.amend({"model": "sim"})
        await http.post(AUDIO, content=b"".join(form.payload), headers={"content-type": form.content_type})
    file = hashlib.sha256(b"RIFF").hexdigest()
    assert engine.requests[0].json == {"model": "sim", "language": "en", "file": file}


async def test_an_alias_works_on_every_kind_of_route(rig, tmp_path):
    (config := tmp_path / "router.yaml").write_text("aliases: {best: {sim: 1, next: 1}}")
    gateway = await rig.router(await rig.engine(), await rig.engine(model="next"), config=str(config))
    assert (
        await gateway.http.post(AUDIO, data={"model": "best"}, files={"file": b"RIFF"})
    ).status_code == 200
    for path in ("/detokenize", "/v1/rerank", "/score"):
        answer = await gateway.http.post(path, json=ALL_APIS[path].example | {"model": "best"})
        assert answer.status_code == 200, answer.text


async def test_the_empty_transcript_of_a_silence_is_no_failure(rig):
    empty = b"HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\ncontent-length: 0\r\n\r\n"
    answer = await ask(await rig.router((await rig.stub(routes={AUDIO: empty})).url), AUDIO)
    assert (answer.status_code, answer.text) == (200, "")


async def test_a_form_that_an_engine_might_read_otherwise_is_refused(rig):
    stub = await rig.stub(routes={AUDIO: reply({"text": ""})})
    gateway = await rig.router(stub.url)

    def part(name, value="sim", more=""):
        return f'--b\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n{value}\r\n'

    async def post(content, content_type="multipart/form-data; boundary=b"):
        return await gateway.http.post(AUDIO, content=content, headers={"content-type": content_type})

    model, end = part("model"), "--b--\r\n"
    refused = [
        await post("{}", "application/json"),
        await post(model + end, "multipart/form-data; boundary=b; boundary=c"),
        *[
            await post(content)
            for content in (
                *("", model, f"x{model}{end}", model + end + model, model * 2 + end),
                part("x", more='; name="model"') + end,
                part("model", "x" * 9000) + end,
                part("x") * 257 + end,
                part("x", more="\r\nx: y" * 2000) + end,
                part("vllm_xargs", '{"kv_transfer_params": "x"}') + end,
            )
        ],
    ]
    assert [each.json()["error"]["code"] for each in refused] == ["invalid_form"] * len(refused)
    assert not stub.calls_to(AUDIO)
    assert (
        await post(model + part("x", "") * 255 + end, 'multipart/form-data; boundary="b"')
    ).status_code == 200


# SGLang's /generate


@pytest.mark.parametrize("field", ["text", "input_ids"])
async def test_generate_goes_to_the_rank_that_has_its_prefix(rig, field):
    engines = await rig.engines(2, kind="sglang", ranks=2)
    gateway = await rig.router(*engines)
    prompts = [words(200, seed) if field == "text" else tokens(200, seed) for seed in range(4)]
    for prompt in prompts:
        await generate(gateway, **{field: prompt})
    await gateway.until_mirrors(engines)
    for seed in (1, 3, 2, 0, 0):
        answer = await generate(gateway, stream=seed > 1, **{field: prompts[seed]})
        result = events_of(answer.text)[-1] if seed > 1 else answer.json()
        assert int(answer.headers["x-kvrouter-cached-tokens"]) == result["meta_info"]["cached_tokens"] >= 192
    assert await gateway.metric("requests_total", outcome="ok") == 9
    assert (
        sum(
            each.ranks[0].cached_tokens + each.ranks[1].cached_tokens for each in gateway.router.fleet.workers
        )
        >= 960
    )


async def test_generate_is_split_on_a_pair(rig):
    fleet = await split_fleet(rig, "sglang", ranks=2)
    unsplit = await rig.gateway((await rig.engine(kind="sglang")).url)
    for seed in range(3):
        prompt = {"text": words(50, seed), "encoder_urls": ["http://127.0.0.1:1"]}
        expected = (await generate(unsplit, **prompt)).json()["text"]
        assert (await generate(fleet.gateway, **prompt)).json()["text"] == expected
        assert events_of((await generate(fleet.gateway, stream=True, **prompt)).text)[-1]["text"] == expected
    for each in (*fleet.prefill[0].requests, *fleet.decode[0].requests):
        assert (each.rank, "encoder_urls" in each.json) == (each.json["routed_dp_rank"], False)
    refused = await generate(fleet.gateway, text="Hello", return_logprob=True, logprob_start_len=0)
    assert refused.json()["error"]["param"] == "logprob_start_len"
    await fleet.until_idle()


async def test_a_streamed_abort_with_a_status_is_retried(rig):
    engines = await rig.engines(2, kind="sglang")
    gateway = await rig.router(*engines)
    engines[0].faults.error_after_chunks = 0
    for seed in range(2):
        events = events_of((await generate(gateway, text=words(50, seed), stream=True)).text)
        assert events[-1]["meta_info"]["finish_reason"] == {"type": "length"}
    assert await gateway.metric("retries_total", reason="server_error") >= 1
