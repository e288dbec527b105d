"""A hand-off that the client sees succeed must not have computed a prompt twice, nor left blocks behind."""

import pytest

from tests.support.apis import PATHS, Clients
from tests.support.bodies import body_for
from tests.support.fleets import split_engines, split_fleet
from tests.support.rig import http_client, tokens, warm, words
from tests.support.waiting import eventually


@pytest.mark.parametrize("version", ["0.32.0", "0.36.0"])
async def test_push_transfers_on_every_api(rig, version):
    fleet = await split_fleet(rig, "nixl_push", version=version)
    for seed, path in enumerate(PATHS.values()):
        assert (await fleet.gateway.http.post(path, json=body_for(path, words(60, seed)))).status_code == 200
    assert fleet.decode[0].transfers == len(PATHS)
    legs = [
        [leg.json["kv_transfer_params"]["transfer_id"] for leg in each.requests] for each in fleet.engines
    ]
    assert legs[0] == legs[1]
    assert len(set(legs[0])) == len(PATHS)
    await fleet.until_idle()


async def test_a_push_prefill_of_0_36_hands_nothing_over_without_a_transfer_id(rig):
    [prefill], _, _ = await split_engines(rig, "nixl_push", decode=0, version="0.36.0")
    async with http_client(prefill.url) as http:
        body = body_for(PATHS["completions"], limit=1, kv_transfer_params={"do_remote_decode": True})
        assert (await http.post(PATHS["completions"], json=body)).json()["kv_transfer_params"] is None


@pytest.mark.parametrize("connector", ["nixl", "nixl_push", "mooncake"])
async def test_missing_hand_off_data_raises_a_warning_when_it_repeats(rig, connector):
    fleet = await split_fleet(rig, connector)
    gateway, faults = fleet.gateway, fleet.prefill[0].faults

    async def warnings_after(*misses):
        for is_missing in misses:
            # Mooncake's reply has no data. It keeps nothing of a request that ends on a stop token.
            setattr(
                faults, "first_token_stops" if connector == "mooncake" else "no_handoff_params", is_missing
            )
            answer = await gateway.http.post(
                PATHS["messages"], json=body_for(PATHS["messages"], words(40, 0))
            )
            assert answer.status_code == 200
        return [each for each in (await gateway.each("warnings"))[0] if each.startswith("no_handoff_data")]

    assert await warnings_after(True, False, True, False) == []
    [warning] = await warnings_after(True)
    assert "3 of its last 5 prefills" in warning
    assert await warnings_after(*[False] * 6) == []


@pytest.mark.parametrize(("version", "is_split"), [("0.32.0", False), ("0.33.0", True), ("0.36.0", True)])
async def test_responses_are_split_on_mooncakes_ranks_where_vllm_can_pin_them(rig, version, is_split):
    fleet = await split_fleet(rig, "mooncake", ranks=3, version=version)
    [prefill], messages = fleet.prefill, [{"role": "user", "content": words(300, 0)}]
    await warm(prefill, PATHS["chat"], {"x-data-parallel-rank": "2"}, messages=messages)
    await fleet.gateway.until_mirrors(fleet.engines)
    answer = await fleet.gateway.http.post(
        PATHS["responses"], json={"model": "sim", "input": messages, "max_output_tokens": 2}
    )
    assert (answer.json()["usage"]["input_tokens_details"]["cached_tokens"] > 256) == is_split
    assert fleet.decode[0].transfers == is_split


@pytest.mark.parametrize(("version", "separate_fetches"), [("0.32.0", 3), ("0.36.0", 1)])
async def test_a_bidirectional_decode_engine_is_left_with_nothing_pinned(rig, version, separate_fetches):
    fleet = await split_fleet(rig, "nixl", version=version, bidirectional_kv_xfer=True)
    unsplit = await rig.gateway((await rig.engine()).url)
    async with Clients(fleet.gateway) as ours, Clients(unsplit) as theirs:
        for seed, (api, stream) in enumerate((api, stream) for api in PATHS for stream in (False, True)):
            prompt = words(100, seed)
            assert await ours.ask(api, prompt, stream) == await theirs.ask(api, prompt, stream)
            await fleet.until_idle()
    assert fleet.decode[0].transfers == 8
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="separate_fetch") == separate_fetches
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="stranded_blocks") == 0
    assert await fleet.gateway.metric("retries_total") == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_the_client_is_not_told_of_the_pinned_blocks(rig, stream):
    fleet = await split_fleet(rig, "nixl", version="0.36.0", bidirectional_kv_xfer=True)
    assert "remote_" not in (await fleet.gateway.complete(tokens(100, 0), stream=stream)).text
    await fleet.until_idle()


async def test_pins_that_no_stream_names_are_found_by_the_engines_gauge(rig):
    fleet = await split_fleet(rig, "nixl", num_blocks=256, bidirectional_kv_xfer=True)
    [decode], gateway = fleet.decode, fleet.gateway
    await gateway.complete(tokens(400, 0), stream=True)

    async def is_seen():
        return (await gateway.rank(1))["unseen_blocks"] >= 25

    await eventually(is_seen)
    thinking = {"type": "enabled", "budget_tokens": 1024}
    for seed in range(1, 4):
        body = body_for(PATHS["messages"], words(100, seed), stream=True, thinking=thinking)
        assert (await gateway.http.post(PATHS["messages"], json=body)).status_code == 200
    await eventually(lambda: decode.stranded == 1)
    assert [leg.json["thinking"]["type"] for leg in list(decode.requests)[1:]] == ["adaptive", "enabled"] * 3


async def test_load_that_bypasses_us_costs_one_separate_fetch(rig):
    fleet = await split_fleet(rig, "nixl", num_blocks=256)
    await warm(fleet.decode[0], prompt=tokens(400, 0), kv_transfer_params={"do_remote_decode": True})

    async def is_seen():
        return (await fleet.gateway.rank(1))["unseen_blocks"] >= 25

    await eventually(is_seen)
    for seed in range(1, 4):
        await fleet.gateway.complete(tokens(100, seed), stream=True)
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="separate_fetch") == 1


async def test_sglangs_decode_reserves_nothing_for_a_prefill_worker_that_is_gone(rig):
    fleet = await split_fleet(rig, "sglang", flags={"probe_interval": "600"})
    [prefill], [decode] = fleet.prefill, fleet.decode
    await fleet.gateway.complete(tokens(40, 0))
    await prefill.stop()
    assert (await fleet.gateway.post(prompt=tokens(40, 1))).status_code >= 500
    await fleet.gateway.until("inflight_requests", [0, 0])
    assert len(decode.requests) == 1
