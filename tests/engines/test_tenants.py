"""Tenants on a real engine: private caches and stored responses, and usage that no client asked for."""

import pytest

from tests.engines.clients import story
from tests.engines.launch import MODEL, sglang, vllm
from tests.engines.session import Session
from tests.support.apis import PATHS
from tests.support.bodies import body_for
from tests.support.streams import read_stream
from tests.support.tenants import key_of, usage_by_tenant, write_tenants
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)


async def charged_for(gateway, name, send):
    """What the tenant's account gains from one request."""
    before = (await usage_by_tenant(gateway))[name]
    await send()

    async def has_ended():
        after = (await usage_by_tenant(gateway))[name]
        return after["requests"] > before["requests"] and {key: after[key] - before[key] for key in after}

    return await eventually(has_ended)


@pytest.mark.parametrize("launch", [vllm, sglang])
async def test_a_tenant_learns_nothing_of_another(rig, tmp_path, launch):
    engine = launch(rig.stack, "tenants")
    # Each API has two tenants of its own, so that a first request has nothing at all to hit.
    names = ["a", "b", *(f"{api}-{side}" for api in PATHS for side in "ab")]
    config = write_tenants(tmp_path / "router.yaml", **{name: {} for name in names})
    gateway = (await Session.start(rig, [engine], [f"--worker={engine.url}", f"--config={config}"])).gateway

    for api, path in PATHS.items():
        body = body_for(path, story(f"tenants {api}", 40), 8, MODEL, stream=True, temperature=0)
        hits = []
        for name in [f"{api}-{side}" for side in "aabb"]:

            async def send(name=name, path=path, body=body):
                reply = await gateway.http.post(path, json=body, headers=key_of(name))
                assert read_stream(path, reply.text).parts
                assert '"prompt_tokens"' not in reply.text

            charged = await charged_for(gateway, name, send)
            assert (charged["prompt_tokens"] > 250, 1 <= charged["completion_tokens"] <= 8) == (True, True)
            hits.append(charged["cached_tokens"])
        print(f"\n  {api:11} cached for a, a, b, b: {hits}", end=" ")
        assert (hits[0], hits[1] >= 256, hits[2], hits[3] >= 256) == (0, True, 0, True)

    async def leave_early():
        body = body_for(PATHS["chat"], story("left"), 500, MODEL, stream=True, ignore_eos=True)
        async with gateway.http.stream("POST", PATHS["chat"], json=body, headers=key_of("a")) as reply:
            lines = reply.aiter_lines()
            for _ in range(20):
                await anext(lines)

    assert 8 <= (await charged_for(gateway, "a", leave_early))["completion_tokens"] < 100

    body = body_for(PATHS["responses"], "Keep this.", 4, MODEL)
    stored = (await gateway.http.post(PATHS["responses"], json=body, headers=key_of("a"))).json()["id"]
    reads = [await gateway.http.get(f"/v1/responses/{stored}", headers=key_of(name)) for name in "ab"]
    assert [each.status_code for each in reads] == [200, 404]
    assert await gateway.each("warnings") == [[]]
