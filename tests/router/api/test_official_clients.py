"""The official clients and the Agents SDK do multi-turn work with tools, unchanged."""

import pytest

from kvrouter.simulator.sampler import CUE
from kvrouter.simulator.tokenizer import END_TOKEN, decode, encode
from tests.support.apis import Clients
from tests.support.tool_use import WAYS, Work

CALL = '<think>Look it up.</think><tool_call>weather {"city": "Santa Fe"}</tool_call>'


def forecaster(sequence):
    """Calls the tool until the last message is its result, and then repeats that."""
    prompt = sequence.prompt.tokens
    role, _, text = decode(prompt[: -len(encode(CUE))][-40:]).rstrip().rpartition("\n")
    script = [*encode(text if role.endswith("tool") else CALL), END_TOKEN]
    return script[len(sequence.tokens) - len(prompt)]


@pytest.mark.parametrize(("kind", "stream"), [("vllm", True), ("sglang", False)])
async def test_each_client_calls_its_tool_and_answers_twice(rig, kind, stream):
    gateway = await rig.router(*await rig.pair(kind=kind, sampler=forecaster), api_key="key")
    async with Clients(gateway, "key") as clients:
        for name, way in WAYS.items():
            await way(clients, work := Work("sim", stream))
            assert work.answers == ["Report 1: it is warm.", "Report 2: it is warm."], name
            work.check()
    assert await gateway.metric("requests_total") == await gateway.metric("requests_total", outcome="ok")
