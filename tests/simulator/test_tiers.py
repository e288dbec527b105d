"""Host memory and shared storage: in the core, in events, and in replies."""

import base64
from random import Random

import msgspec
import pytest

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.scheduler import Scheduler
from kvrouter.simulator.core.tiers import Tier
from kvrouter.simulator.engine import Engine
from tests.simulator.clients import cached_tokens, ids, samples_of, sse_events
from tests.simulator.test_core import drain, submit
from tests.support.recordings import read_recording

each_kind = pytest.mark.parametrize("kind", ["vllm", "sglang"])
# Prompts of 20 full blocks. The device holds one of them.
A, B, C = (ids(321, first) for first in (1000, 2000, 3000))
DEVICE = {"num_blocks": 22}


def core(kind="vllm", storage=None, **settings):
    return Scheduler(EngineConfig(kind=kind, **DEVICE, **settings), lambda _: 7, Random(0), storage)


def serve(scheduler, *prompts, max_tokens=1):
    """The last prompt's hit, in blocks from the device, the host and storage."""
    for prompt in prompts:
        sequence = submit(scheduler, prompt, max_tokens)
        drain(scheduler)
    return tuple(tokens // 16 for tokens in sequence.cached_by_tier.values())


@each_kind
def test_a_prompt_sinks_through_the_tiers_and_a_hit_brings_it_back(kind):
    scheduler = core(kind, host_blocks=40, storage_blocks=60)
    assert serve(scheduler, A) == (0, 0, 0)
    assert serve(scheduler, A) == (20, 0, 0)
    assert serve(scheduler, B, A) == (0, 20, 0)
    assert serve(scheduler, A) == (20, 0, 0)
    assert serve(scheduler, C, B) == (0, 0, 20)
    assert serve(scheduler, C, B) == (0, 20, 0)
    assert serve(scheduler, ids(321, 4000), A) == (0, 0, 0)


def test_a_tier_evicts_a_chain_from_its_tail_and_keeps_the_head_of_one_too_long():
    assert serve(core(host_blocks=25, storage_blocks=32), A, B, A) == (0, 5, 7)
    scheduler = core(host_blocks=3)
    serve(scheduler, A)
    scheduler.reset_cache()
    assert serve(scheduler, A) == (0, 3, 0)


def test_sglang_fetches_no_short_run_from_storage():
    assert serve(core("sglang", host_blocks=25, storage_blocks=60), A, B, A) == (0, 5, 0)
    assert serve(core("sglang", host_blocks=24, storage_blocks=60), A, B, A) == (0, 4, 16)


@pytest.mark.parametrize(("kind", "blocks"), [("vllm", 2), ("sglang", 4)])
def test_only_sglang_offloads_generated_blocks(kind, blocks):
    scheduler = core(kind, host_blocks=40)
    serve(scheduler, ids(33), max_tokens=32)
    assert len(scheduler.pool.lower.host.cached_hashes) == blocks


@pytest.mark.parametrize(("kind", "hit"), [("vllm", (0, 20, 0)), ("sglang", (0, 0, 20))])
def test_only_sglangs_flush_empties_the_host(kind, hit):
    scheduler = core(kind, host_blocks=40, storage_blocks=60)
    serve(scheduler, A)
    assert scheduler.reset_cache()
    assert serve(scheduler, A) == hit


def test_each_tier_loads_at_its_own_speed():
    scheduler = core(host_blocks=25, storage_blocks=60, host_gb_per_sec=0.1, storage_gb_per_sec=0.01)
    serve(scheduler, A, B)
    submit(scheduler, A)
    [step] = drain(scheduler)
    block_gb = 16 * 128 * 1024 / 1e9
    assert step.seconds == pytest.approx(0.010 + 5 * block_gb / 0.1 + 15 * block_gb / 0.01, abs=0.002)


def test_wrong_kv_stays_wrong_in_a_lower_tier():
    scheduler = core(host_blocks=40)
    submit(scheduler, A).corrupt = True
    drain(scheduler)
    others, again = submit(scheduler, B), submit(scheduler, A)
    drain(scheduler)
    assert (others.corrupt, again.host_tokens, again.corrupt) == (False, 320, True)


@each_kind
async def test_storage_is_shared_and_outlives_a_restart(launch, kind):
    settings = {"kind": kind, "host_blocks": 40, "storage_blocks": 60}
    first, writer = await launch(**settings)
    second, reader = await launch(storage=first.storage, **settings)
    text = await writer.text(A)
    assert await reader.text(A) == text
    await first.restart()
    assert cached_tokens(await writer.complete(A)) == 320
    for engine in (first, second):
        assert engine.requests[-1].cached_by_tier == {"device": 0, "host": 0, "storage": 320}


def test_shared_storage_must_be_of_the_size_asked_for():
    with pytest.raises(ValueError, match="holds 8 blocks, but storage_blocks is 0"):
        Engine(EngineConfig(), storage=Tier(8))


def real_events(name):
    [line] = [line for line in read_recording("event-shapes") if line["name"] == name]
    return msgspec.msgpack.decode(base64.b64decode(line["payload_b64"]))[1]


def shapes(events):
    """Events about the host, without the values that depend on the prompt."""
    return {
        (event["type"], event["medium"], tuple(event), bool(event.get("token_ids")))
        for event in events
        if event.get("medium", "").startswith("CPU")
    }


@pytest.mark.parametrize(
    ("kind", "name", "stored"),
    [("vllm", "vllm-0.33.0/offload-placeholder", 60), ("sglang", "sglang-0.5.23/hicache", 0)],
)
async def test_events_have_the_real_shapes_and_tell_only_part_of_storage(
    launch, subscribe, kind, name, stored
):
    engine, client = await launch(kind=kind, host_blocks=25, storage_blocks=45, **DEVICE)
    for prompt in (A, B, C):
        await client.complete(prompt)
    events = await (await subscribe(engine.ranks[0])).history()
    assert shapes(events) >= shapes(real_events(name)) != set()

    host = set()
    for event in events:
        if event.get("medium", "").startswith("CPU"):
            hashes = {each % 2**64 for each in event["block_hashes"]}
            host = host | hashes if event["type"] == "BlockStored" else host - hashes
    assert host == engine.ranks[0].host_hashes
    assert (len(host), len(engine.storage.cached_hashes)) == (25, 45)
    others = [event for event in events if event.get("medium", "GPU") not in ("GPU", "CPU", "CPU_PINNED")]
    assert [(event["type"], event["medium"]) for event in others] == [("BlockStored", "STORAGE")] * stored


@pytest.mark.parametrize(
    ("kind", "series", "label", "storage"),
    [
        ("vllm", "vllm:prompt_tokens_cached_by_source_total", "source", "disk"),
        ("sglang", "sglang:cached_tokens_total", "cache_source", "storage"),
    ],
)
async def test_metrics_count_hits_by_tier(launch, kind, series, label, storage):
    _, client = await launch(kind=kind, host_blocks=24, storage_blocks=60, **DEVICE)
    for prompt in (A, B, A, A):
        await client.complete(prompt)
    samples = samples_of((await client.get("/metrics")).text)
    counts = {sample.labels[label]: sample.value for sample in samples if sample.name == series}
    assert counts == {"device": 320, "host": 64, storage: 256}


async def test_sglang_details_a_hit_when_asked(launch):
    _, client = await launch(kind="sglang", host_blocks=24, storage_blocks=60, **DEVICE)
    asked = {"return_cached_tokens_details": True}
    details = {"device": 0, "host": 64, "storage": 256, "storage_backend": "HiCacheFile"}
    for prompt in (A, B):
        assert "sglext" not in await client.complete(prompt, **asked)
    assert (await client.complete(A, **asked))["sglext"] == {"cached_tokens_details": details}
    stream = await client.send(B, stream=True, stream_options={"include_usage": True}, **asked)
    *_, extension, usage, _ = sse_events(stream.text)
    assert (extension["sglext"], cached_tokens(usage)) == ({"cached_tokens_details": details}, 320)
    assert "sglext" not in await client.complete(B)
