"""NIXL pull beyond what was recorded."""

import asyncio
import sys

import httpx
import pytest

from tests.simulator.clients import Client, cached_tokens, ids, sse_events
from tests.support.waiting import eventually

PREFILL_PROCESS = """
import asyncio, sys
from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.engine import Engine

async def main():
    async with Engine(EngineConfig(role="prefill", time_scale=0)) as engine:
        print(engine.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


async def lease(client, prompt):
    reply = await client.complete(prompt, kv_transfer_params={"do_remote_decode": True})
    return reply["kv_transfer_params"]


async def test_decode_fetches_only_what_it_lacks_from_another_process(launch):
    decode, to_decode = await launch(role="decode")
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PREFILL_PROCESS, stdin=pipe, stdout=pipe
    )
    try:
        url = (await process.stdout.readline()).decode().strip()
        async with httpx.AsyncClient(base_url=url, verify=False, trust_env=False) as http:
            to_prefill = Client(http)
            await to_decode.complete(ids(40))
            text = await to_decode.text(ids(100), kv_transfer_params=await lease(to_prefill, ids(100)))
            assert (await to_prefill.metrics())["vllm:kv_cache_usage_perc"] == 0
            assert text == await to_prefill.text(ids(100))
    finally:
        await process.communicate(b"")
        process.stdin.close()
    assert (decode.requests[-1].cached_tokens, decode.transferred_blocks) == (32, 5)


@pytest.mark.parametrize("misuse", ["reused", "expired", "another prompt"])
async def test_misused_params_give_wrong_text_until_the_cache_is_reset(launch, misuse):
    prefill, to_prefill = await launch(role="prefill", kv_lease=0.01 if misuse == "expired" else 30)
    decode, to_decode = await launch(role="decode")
    right = await to_prefill.text(ids(40))
    params = await lease(to_prefill, ids(40, 2000) if misuse == "another prompt" else ids(40))
    if misuse == "reused":
        assert await to_decode.text(ids(40), kv_transfer_params=params) == right
        assert decode.reset_cache()
    if misuse == "expired":
        await eventually(lambda: prefill.ranks[0].active_blocks == 0)

    assert await to_decode.text(ids(40), kv_transfer_params=params) != right
    assert await to_decode.text(ids(40)) != right
    assert decode.reset_cache()
    assert await to_decode.text(ids(40)) == right


async def test_a_queued_decode_keeps_its_lease_alive(launch):
    prefill, to_prefill = await launch(role="prefill", kv_lease=1.0)
    decode, to_decode = await launch(role="decode")
    right = await to_prefill.text(ids(40))
    decode.pause()
    async with to_decode.pending(
        ids(40), max_tokens=8, kv_transfer_params=await lease(to_prefill, ids(40))
    ) as late:
        await eventually(lambda: decode.ranks[0].waiting)
        # A younger lease that nobody claims shows when the first would have run out.
        await lease(to_prefill, ids(40, 2000))
        await eventually(lambda: prefill.ranks[0].active_blocks == 3)
        decode.resume()
        assert (await late).json()["choices"][0]["text"] == right


@pytest.mark.parametrize(("ending", "still_held"), [("client leaves", 0), ("decode dies", 3)])
async def test_only_a_living_decode_releases_the_lease(launch, ending, still_held):
    prefill, to_prefill = await launch(role="prefill")
    decode, to_decode = await launch(role="decode")
    decode.pause()
    async with to_decode.pending(ids(40), kv_transfer_params=await lease(to_prefill, ids(40))):
        await eventually(lambda: decode.ranks[0].waiting)
        if ending == "decode dies":
            await decode.stop()
    await eventually(lambda: decode.requests[0].outcome == "aborted")
    assert (await to_prefill.metrics())["vllm:nixl_num_kv_expired_reqs_total"] == 0
    await eventually(lambda: prefill.ranks[0].active_blocks == still_held)


async def test_params_from_an_earlier_life_fail_the_request(launch):
    prefill, to_prefill = await launch(role="prefill")
    decode, to_decode = await launch(role="decode")
    params = await lease(to_prefill, ids(40))
    await prefill.restart()
    assert (await to_decode.send(ids(40), kv_transfer_params=params)).status_code == 500
    streamed = await to_decode.send(ids(40), kv_transfer_params=params, stream=True)
    failure, done = sse_events(streamed.text)
    assert (streamed.status_code, failure["error"]["code"], done) == (200, 500, "[DONE]")
    assert (await to_decode.metrics())["vllm:nixl_num_failed_transfers_total"] == 2
    assert decode.ranks[0].active_blocks == 0


async def test_an_unsplit_worker_ignores_transfer_params(launch):
    prefill, to_prefill = await launch(role="prefill")
    _, to_worker = await launch()
    assert await lease(to_worker, ids(40, 2000)) is None
    reply = await to_worker.complete(ids(40), kv_transfer_params=await lease(to_prefill, ids(40)))
    assert (cached_tokens(reply), prefill.ranks[0].active_blocks) == (0, 3)


async def test_prompts_that_overfill_the_prefill_pool_wait_out_each_others_leases(launch):
    _, to_prefill = await launch(role="prefill", num_blocks=5, kv_lease=0.01)
    params = await lease(to_prefill, [ids(40), ids(40, 2000)])
    assert params["remote_num_tokens"] == 40
    assert (await to_prefill.metrics())["vllm:nixl_num_kv_expired_reqs_total"] >= 1
