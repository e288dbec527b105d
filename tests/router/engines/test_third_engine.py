"""A new engine needs only a module in `router/engines`. This file is such a module, and its own test."""

import shutil
import sys
from dataclasses import replace
from fractions import Fraction

import pytest
from msgspec import Struct

from kvrouter.router import engines
from kvrouter.router.engines.client import ProbeError
from kvrouter.router.engines.facts import HealthReading, RankFacts
from kvrouter.router.engines.metric_source import MetricSource
from kvrouter.router.engines.profile import EngineProfile
from kvrouter.router.engines.registry import profiles
from kvrouter.router.stats.warnings import WorkerWarning
from tests.support.publisher import stored
from tests.support.rig import tokens
from tests.support.scrapes import values_of
from tests.support.stub import reply
from tests.support.waiting import eventually


class About(Struct):
    version: str
    ranks: int


class Toy(EngineProfile):
    kind = "toy"
    display_name = "Toy"
    rank_header = b"x-toy-rank"
    events_flag = "--toy-events"
    metric_sources = (MetricSource("kv_cache_usage_perc", "toy:percent_full", Fraction(1, 100)),)

    async def describe(self, client, spec, listed, problems):
        about = await client.read("/about", About)
        ranks = {number: RankFacts(block_size=16) for number in range(about.ranks)}
        return replace(listed, version=about.version, ranks=ranks)

    async def check(self, client, scrapes):
        if await client.call("/alive") != b"yes":
            raise ProbeError(WorkerWarning.UNHEALTHY, "/alive says no", certain=True)
        return HealthReading()

    def adapter_names(self, adapter, models):
        return {f"{model}+{adapter}": adapter for model in models}


PROFILE = Toy()


@pytest.fixture(autouse=True)
def this_file_is_in_the_engines_package(tmp_path, monkeypatch):
    shutil.copy(__file__, tmp_path / "toy.py")
    monkeypatch.setattr(engines, "__path__", [*engines.__path__, str(tmp_path)])
    profiles.cache_clear()
    yield
    profiles.cache_clear()
    sys.modules.pop(f"{engines.__name__}.toy", None)


async def toy_server(rig, ranks=1):
    cards = [{"id": "sim", "owned_by": "toy"}, {"id": "sql", "owned_by": "toy", "parent": "sim"}]
    routes = {
        "/v1/models": reply({"data": cards}),
        "/about": reply({"version": "3.1", "ranks": ranks}),
        "/alive": reply("yes"),
        "/metrics": reply("toy:percent_full 25\ntoy:spins_total 7\n"),
        "/v1/completions": reply({"choices": [{"text": "from the toy"}]}),
        "/v1/chat/completions": reply({"choices": [{"message": {"content": "from the toy"}}]}),
    }
    return await rig.stub(routes=routes)


async def test_it_is_discovered_and_probed_by_its_own_routes(rig):
    server = await toy_server(rig, ranks=2)
    gateway = await rig.router(server.url)
    (worker,) = await gateway.workers()
    assert (worker["engine"], worker["version"], len(worker["ranks"])) == ("toy", "3.1", 2)
    assert "start the engine with --toy-events" in await gateway.until_warned("no_events")

    server.routes["/alive"] = reply("no")
    await gateway.until("state", ["down"])
    server.routes["/alive"] = reply("yes")
    await gateway.until("state", ["ready"])
    assert not server.calls_to("/health")


async def test_requests_reach_it_with_its_own_rank_header_and_adapter_names(rig):
    server = await toy_server(rig, ranks=2)
    gateway = await rig.router(server.url, policy="round_robin")
    for model in ("sim", "sim+sql"):
        answer = await gateway.complete("Hello", model=model)
        assert answer.json()["choices"][0]["text"] == "from the toy"
    assert {call.headers["x-toy-rank"] for call in server.calls_to("/v1/completions")} == {"0", "1"}
    assert "from the toy" in (await gateway.chat([{"role": "user", "content": "Hello"}])).text
    assert (await gateway.post(prompt="Hello", model="sql")).status_code == 404


async def test_a_prompt_goes_to_the_worker_whose_events_announced_it(rig):
    cold, warm, publisher = await toy_server(rig), await toy_server(rig), rig.publisher()
    gateway = await rig.router(cold.url, f"{warm.url},{publisher.spec}")
    await publisher.subscribed()
    prompt = tokens(65, seed=1)
    publisher.send(stored([1, 2, 3, 4], prompt[:64], block_size=16))
    await gateway.until_cached([0, 64], prompt)
    await gateway.complete(prompt)
    assert [len(each.calls_to("/v1/completions")) for each in (cold, warm)] == [0, 1]


async def test_its_metrics_are_served_beside_those_of_another_engine(rig):
    gateway = await rig.router((await toy_server(rig)).url, await rig.engine(model="other"))

    async def both_are_scraped():
        text = (await gateway.admin.get("/metrics/engines")).text
        return len(values_of(text, "kv_cache_usage_perc")) == 2 and text

    text = await eventually(both_are_scraped)
    assert values_of(text, "kv_cache_usage_perc", engine_kind="toy") == [0.25]
    assert values_of(text, "spins_total", engine_kind="toy") == [7]
    assert (await gateway.admin.get("/admin/cache")).status_code == 200
