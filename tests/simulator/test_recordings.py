"""The simulator against traffic recorded from vLLM 0.32.0 and SGLang 1.0.1."""

import json
from itertools import chain

import pytest

from tests.simulator.clients import cached_tokens, events_of, ids, number_of, samples_of, sse_events
from tests.simulator.recorded import (
    FOLDERS,
    INFERENCE,
    RESETS,
    SETTINGS,
    RecordedModel,
    read_batches,
    read_calls,
    renamed,
    shape,
)
from tests.support.recordings import frames_of, read_recording
from tests.support.waiting import eventually

KINDS = ["vllm", "sglang"]


def parsed(text):
    return sse_events(text) if text.startswith("data:") else json.loads(text)


def reported_hit(response):
    reply = parsed(response.text)
    reply = reply[-2] if isinstance(reply, list) else reply
    return cached_tokens(reply) if "usage" in reply else None


async def published(subscriber):
    return [events_of(frames) for frames in (await subscriber.replay())[:-1]]


@pytest.mark.parametrize(("kind", "hits", "batches"), [("vllm", 120, 112), ("sglang", 45, 43)])
async def test_scenario_gives_the_recorded_hits_and_batches(launch, subscribe, kind, hits, batches):
    name, model = f"{FOLDERS[kind]}/scenario", RecordedModel()
    engine, client = await launch(model, **SETTINGS[kind])
    subscriber = await subscribe(engine.ranks[0])
    seen, expected = [], []
    for call in read_calls(name):
        model.chains += call.chains
        if call.path in RESETS:
            assert (await client.post(call.path)).text == call.reply
        elif call.path in INFERENCE:
            response = await client.post("/v1/completions", json=call.repeatable_request())
            seen.append((call.step, response.status_code, reported_hit(response)))
            expected.append((call.step, call.status, call.cached_tokens))

    assert seen == expected
    assert sum(hit is not None for _, _, hit in seen) == hits
    live = [await subscriber.events() for _ in range(batches)]
    assert renamed(live) == renamed(read_batches(name, "a"))
    # SGLang's batch 0 goes out before anyone can have subscribed.
    assert (
        await published(subscriber) == ([[{"type": "AllBlocksCleared"}]] if kind == "sglang" else []) + live
    )


@pytest.mark.parametrize("kind", KINDS)
async def test_replies_have_the_recorded_shapes(launch, kind):
    _, client = await launch(**SETTINGS[kind])
    calls = [
        call for call in read_calls(f"{FOLDERS[kind]}/scenario") if call.path in (*INFERENCE, "/tokenize")
    ]
    # No log probabilities are computed, and a stream that was cut short has no end to compare.
    calls = [call for call in calls if "logprobs" not in call.step and not call.disconnected]
    for call in {(call.step, call.path): call for call in calls}.values():
        response = await client.post(call.path, json=call.request | call.real_length())
        ours, theirs = parsed(response.text), parsed(call.reply)
        if call.path == "/tokenize":
            assert dict(shape(ours)) == dict(shape(theirs)), call.step
        else:
            assert shape(ours) == shape(theirs), call.step


@pytest.mark.parametrize(
    ("kind", "name", "refusals"), [("vllm", "errors", 15), ("sglang", "errors-and-metrics", 3)]
)
async def test_errors_have_the_recorded_statuses_and_bodies(launch, kind, name, refusals):
    _, client = await launch(**SETTINGS[kind])
    calls = read_calls(f"{FOLDERS[kind]}/{name}")
    for call in calls:
        response = await client.request(call.method, call.path, content=call.body)
        assert response.status_code == call.status, call.step
        if (kind, call.step) == ("sglang", "malformed-json"):
            # The real message quotes SGLang's own traceback.
            assert response.json() | {"message": ""} == json.loads(call.reply) | {"message": ""}
        elif call.status != 200:
            assert response.text == call.reply
        elif call.path in INFERENCE:
            ours, theirs = response.json(), json.loads(call.reply)
            assert shape(ours) == shape(theirs)
            assert ours["model"] == theirs["model"]
            assert ours["usage"]["completion_tokens"] == theirs["usage"]["completion_tokens"]
    assert sum(call.status != 200 for call in calls) == refusals


@pytest.mark.parametrize("kind", KINDS)
async def test_replay_has_the_recorded_framing(launch, subscribe, kind):
    engine, client = await launch(**SETTINGS[kind])
    subscriber = await subscribe(engine.ranks[0])
    for first in (1000, 2000, 3000):
        await client.complete(ids(40, first))
    lines = read_recording(f"{FOLDERS[kind]}/scenario")
    theirs = [frames_of(line["frames"]) for line in lines if line["kind"] == "replay_reply"]
    live = [await subscriber.frames() for _ in range(3)]

    *batches, marker = await subscriber.replay(number_of(live[1]))
    assert batches == [[b"", *frames] for frames in live[1:]]
    assert (batches[0][:2], len(batches[0]), len(batches[0][2])) == (theirs[0][:2], 4, len(theirs[0][2]))
    assert marker == theirs[-1]
    assert await subscriber.replay(100) == [marker]


def assert_within(ours, theirs, where):
    """Each of our fields is a real one, and has the same type."""
    if isinstance(ours, dict):
        for name, value in ours.items():
            assert name in theirs, f"{where}.{name}"
            assert_within(value, theirs[name], f"{where}.{name}")
    elif isinstance(ours, list):
        for item in ours:
            assert_within(item, theirs[0], where)
    else:
        assert type(ours) is type(theirs), where


@pytest.mark.parametrize(
    ("kind", "name", "path"),
    [
        ("vllm", "endpoints", "/version"),
        ("vllm", "endpoints", "/v1/models"),
        ("vllm", "endpoints", "/kv_event_sources"),
        ("sglang", "scenario", "/v1/models"),
        ("sglang", "scenario", "/model_info"),
        ("sglang", "scenario", "/v1/loads"),
    ],
)
async def test_descriptions_hold_only_real_fields(launch, kind, name, path):
    _, client = await launch(**SETTINGS[kind])
    [call] = [call for call in read_calls(f"{FOLDERS[kind]}/{name}") if call.path == path]
    await client.text("Hi")
    assert_within(await client.json(path), json.loads(call.reply), path)


async def test_sglang_server_info_differs_from_the_recording_only_in_its_ports(launch):
    engine, client = await launch(**SETTINGS["sglang"])
    [call] = [call for call in read_calls("sglang-1.0.1/scenario") if call.path == "/server_info"]
    rank = engine.ranks[0]
    ports = {"18105": rank.events_endpoint.split(":")[-1], "18205": rank.replay_endpoint.split(":")[-1]}
    theirs = json.loads(call.reply.replace("18105", ports["18105"]).replace("18205", ports["18205"]))
    ours = await client.json("/server_info")
    assert json.loads(ours.pop("kv_events_config")) == json.loads(theirs.pop("kv_events_config"))
    assert ours.items() >= theirs.items()


@pytest.mark.parametrize(
    ("kind", "name", "unrecorded"),
    [
        ("vllm", "endpoints", set()),
        # The recording kept only the gauges.
        ("sglang", "errors-and-metrics", {"prompt_tokens", "generation_tokens", "cached_tokens"}),
    ],
)
async def test_metrics_have_the_recorded_names_and_labels(launch, kind, name, unrecorded):
    _, client = await launch(**SETTINGS[kind])
    [call] = [call for call in read_calls(f"{FOLDERS[kind]}/{name}") if call.path == "/metrics"]
    theirs = {}
    for sample in samples_of(call.reply):
        theirs.setdefault(sample.name, []).append(sample.labels)
    ours = {sample.name: sample.labels for sample in samples_of((await client.get("/metrics")).text)}
    assert ours.keys() - theirs.keys() == {f"sglang:{counter}_total" for counter in unrecorded}
    for series in ours.keys() & theirs.keys():
        if series == "vllm:cache_config_info":
            assert ours[series].items() <= theirs[series][-1].items()
        else:
            assert ours[series] in theirs[series]


class HandoffReplay:
    """Repeats the recorded calls to a prefill and a decode engine, with our leases in place of theirs."""

    # Bytes per block of the recorded model, and of the simulated one.
    REAL_BLOCK, SIMULATED_BLOCK = 737280, 32 * 128 * 1024

    def __init__(self, clients):
        self.clients = clients
        self.leases = {}
        self.hits = []
        self.scrapes = 0

    async def repeat(self, call):
        client = self.clients[call.engine]
        if call.path in RESETS:
            assert (await client.post(call.path)).text == call.reply
        elif call.path == "/metrics":
            await self._compare_metrics(client, call)
        elif call.path in INFERENCE:
            await self._infer(client, call)

    async def _infer(self, client, call):
        body = call.repeatable_request()
        if (sent := body.get("kv_transfer_params", {})).get("do_remote_prefill"):
            ours = self.leases[sent["remote_request_id"]]
            body["kv_transfer_params"] = {name: ours[name] for name in sent}
        response = await client.post("/v1/completions", json=body)
        assert (response.status_code, reported_hit(response)) == (call.status, call.cached_tokens), call.step
        self.hits += [call.cached_tokens] if call.status == 200 else []
        if not body.get("stream") and (theirs := json.loads(call.reply).get("kv_transfer_params")):
            ours = self.leases[theirs["remote_request_id"]] = response.json()["kv_transfer_params"]
            assert self._comparable(ours) == self._comparable(theirs), call.step

    @staticmethod
    def _comparable(params):
        own = dict.fromkeys(("remote_engine_id", "remote_request_id", "remote_port"))
        return shape(params), params | own | {"remote_block_ids": len(params["remote_block_ids"][0])}

    async def _compare_metrics(self, client, call):
        theirs = {sample.name: sample.value for sample in samples_of(call.reply)}
        theirs["vllm:nixl_bytes_transferred_sum"] *= self.SIMULATED_BLOCK
        theirs["vllm:nixl_bytes_transferred_sum"] /= self.REAL_BLOCK
        theirs = {name: value for name, value in theirs.items() if "nixl" in name or "usage" in name}

        async def agree():
            ours = await client.metrics()
            return all(ours[name] == pytest.approx(theirs[name]) for name in ours.keys() & theirs.keys())

        # This is also what waits for the leases to run out.
        await eventually(agree)
        self.scrapes += 1


async def test_handoff_gives_the_recorded_hits_leases_metrics_and_events(launch, subscribe):
    model, engines, clients = RecordedModel(), {}, {}
    for role in ("prefill", "decode"):
        engines[role], clients[role] = await launch(model, role=role, kv_lease=2.0, **SETTINGS["vllm"])
    replay = HandoffReplay(clients)
    for call in read_calls("vllm-0.32.0/pd"):
        model.chains += call.chains
        await replay.repeat(call)

    assert (len(replay.hits), replay.scrapes) == (31, 15)
    for role, engine in engines.items():
        ours = await published(await subscribe(engine.ranks[0]))
        theirs = read_batches("vllm-0.32.0/pd", role)
        # The real engines happened to take the two samples of n=2 in separate steps.
        assert renamed([chain(*ours)]) == renamed([chain(*theirs)])
