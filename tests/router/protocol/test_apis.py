"""The descriptions of the APIs agree with what the router and the engines do."""

import pytest

from kvrouter.router.protocol.apis import APIS


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_each_example_is_served(rig, kind):
    gateway = await rig.router(await rig.engine(kind=kind))
    for api in APIS.values():
        assert api.prompt_field in api.example
        answer = await gateway.http.post(api.path, json={"model": "sim", **api.example})
        assert answer.status_code == 200, answer.text
