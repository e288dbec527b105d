"""The prompt's routed experts are prefill's, since decode never runs the prompt."""

import json
from base64 import b64decode, b64encode

import pytest

from tests.support.bodies import body_for
from tests.support.fleets import CONNECTORS, split_engines, split_fleet
from tests.support.rig import http_client, words
from tests.support.stub import reply

PATHS = ("/v1/completions", "/v1/chat/completions")
PARAMS = {"remote_engine_id": "p", "remote_host": "127.0.0.1", "remote_block_ids": [1]}


async def rows_of(http, body, path):
    answer = await http.post(path, json=body)
    assert answer.status_code == 200, answer.text
    lines = [line[6:] for line in answer.text.splitlines() if line.startswith("data: {")]
    payloads = [json.loads(each) for each in lines or [answer.text]]
    [holder] = [each["sglext"] for each in payloads if "sglext" in each] or payloads[-1]["choices"]
    return holder.get("routed_experts")


async def assert_rows_are_unsplit(rig, fleet, cases):
    config = fleet.decode[0].config
    unsplit = await rig.engine(kind=config.kind, version=config.version, routed_experts=True)
    async with http_client(unsplit.url) as direct:
        for seed, (path, fields) in enumerate((path, case) for path in PATHS for case in cases):
            body = body_for(path, words(40 + seed, seed), **{"limit": 5, **fields})
            rows = await rows_of(fleet.gateway.http, body, path)
            assert rows
            assert rows == await rows_of(direct, body, path), (path, fields)
    assert fleet.decode[0].transfers == len(PATHS) * len(cases), "decode computed a prompt itself"


@pytest.mark.parametrize("connector", CONNECTORS[:-1])
async def test_vllm_gives_an_unsplit_engines_rows_and_still_takes_the_transfer(rig, connector):
    fleet = await split_fleet(rig, connector, version="0.36.0", routed_experts=True)
    await assert_rows_are_unsplit(rig, fleet, [{}, {"limit": 1}, {"routed_experts_prompt_start": 33}])
    await fleet.gateway.complete(words(40, 99), stream=True)
    assert fleet.decode[0].transfers == 7, "a stream has no rows, but decode would run its prompt for them"


@pytest.mark.parametrize("version", ["0.5.23", "1.0.1"])
async def test_sglang_gives_an_unsplit_engines_rows(rig, version):
    fleet = await split_fleet(rig, "sglang", version=version, routed_experts=True)
    variants = [{}, {"limit": 1}, {"routed_experts_start_len": 33}]
    cases = [
        {"return_routed_experts": True, "stream": on, **each} for on in (False, True) for each in variants
    ]
    await assert_rows_are_unsplit(rig, fleet, cases)


async def test_rows_without_the_prompts_are_withheld(rig):
    [prefill], _, _ = await split_engines(rig, "sglang", decode=0)
    _, [decode], _ = await split_engines(rig, "sglang", prefill=0, routed_experts=True)
    gateway = await rig.router(prefill, decode)
    assert await rows_of(gateway.http, body_for(PATHS[0], return_routed_experts=True), PATHS[0]) is None
    assert await gateway.metric("handoff_fallbacks_total", reason="routed_experts_lost") == 1


def npy(rows, dtype="|u1"):
    """What numpy.save writes for these rows, each of one layer and two experts."""
    header = f"{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({len(rows)}, 1, 2), }}"
    return b"\x93NUMPY\x01\x00v\x00" + header.encode().ljust(117) + b"\n" + b"".join(map(bytes, rows))


async def answer_of_pair(rig, prefills, decodes):
    def stub_reply(output_tokens, rows, **more):
        choice = {"text": "a", "finish_reason": "length", "routed_experts": rows and b64encode(rows).decode()}
        usage = {"prompt_tokens": 9, "completion_tokens": output_tokens}
        return {PATHS[0]: reply({"choices": [choice], "usage": usage, **more})}

    prefill = await rig.stub(routes=stub_reply(1, kv_transfer_params=PARAMS, **prefills))
    decode = await rig.stub(routes=stub_reply(3, **decodes))
    gateway = await rig.router(prefill=[prefill.url], decode=[decode.url])
    return (await gateway.complete([1] * 9)).json()


async def test_a_decode_engine_that_returns_zeros_for_the_prompt_has_them_replaced(rig):
    prompt, output = [[n, n + 1] for n in range(1, 10)], [[50, 51], [60, 61]]
    answer = await answer_of_pair(rig, {"rows": npy(prompt)}, {"rows": npy([[0, 0]] * 9 + output)})
    assert b64decode(answer["choices"][0]["routed_experts"]) == npy(prompt + output)


async def test_rows_of_another_type_are_withheld(rig):
    answer = await answer_of_pair(rig, {"rows": npy([[1, 2]] * 9)}, {"rows": npy([[1, 0]] * 2, "|i1")})
    assert answer["choices"][0]["routed_experts"] is None


async def test_the_list_that_vllm_0_21_has_for_the_prompt_is_prefills(rig):
    prefills, decodes = ({"rows": None, "prompt_routed_experts": [[[n, n]]] * 9} for n in (7, 0))
    assert (await answer_of_pair(rig, prefills, decodes))["prompt_routed_experts"] == [[[7, 7]]] * 9
