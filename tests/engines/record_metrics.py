"""Records tests/data/scrapes: `make test-engines ARGS="tests/engines/record_metrics.py -k test_record"`."""

import gzip
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.engines.clients import APIS, story
from tests.engines.launch import HOME, MODEL
from tests.engines.pairs import PAIRS
from tests.engines.session import Session
from tests.support.recordings import DATA
from tests.support.rig import free_port, http_client
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)


async def complete(engine, prompt, **body):
    async with http_client(engine.url) as http:
        request = {"model": MODEL, "prompt": prompt, "max_tokens": 8, "ignore_eos": True, **body}
        return (await http.post("/v1/completions", json=request, timeout=300)).status_code


async def bring_out_sglangs_troubles(pair):
    """It has no series for a retraction or a failed hand-off until it has had one."""
    await pair.unsplit.healthy()
    assert await complete(pair.unsplit, story("unsplit"), stream=True) == 200
    assert await complete(pair.unsplit, [story("unsplit"), story("other")]) == 200
    nobody = {"bootstrap_host": "127.0.0.1", "bootstrap_port": free_port(), "bootstrap_room": 1}
    assert await complete(pair.decode, "Hello", **nobody) != 200


@pytest.mark.parametrize("connector", ["nixl_pull", "sglang"])
async def test_record(rig, connector, monkeypatch):
    monkeypatch.setenv("SGLANG_TEST_RETRACT", "1")  # It touches only a batch of several requests.
    with ExitStack() as stack:
        pair = PAIRS[connector](stack)
        session = await Session.start(rig, [pair.prefill, pair.decode], pair.flags)

        async def is_known_in_full():
            return not any(await session.gateway.each("warnings"))

        await eventually(is_known_in_full, within=120)
        for api in APIS:
            for stream in (False, True):
                await session.clients.ask(api, story(api), stream)

        async def serves_the_transfers():
            return "\nkv_transfer_bytes_sum{" in (await session.gateway.admin.get("/metrics/engines")).text

        await eventually(serves_the_transfers)
        engines = {"prefill": pair.prefill, "decode": pair.decode}
        if connector == "sglang":
            engines["worker"] = pair.unsplit
            await bring_out_sglangs_troubles(pair)
        for role, engine in engines.items():
            async with http_client(engine.url) as http:
                text = (await http.get("/metrics")).raise_for_status().text
            assert not any(str(path) in text for path in (HOME.resolve().parent, Path.home()))
            path = DATA / "scrapes" / f"{connector.removesuffix('_pull')}-{role}.txt.gz"
            path.write_bytes(gzip.compress(text.encode(), mtime=0))
