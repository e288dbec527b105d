"""An engine that shows another role or connector than it was given is sent nothing that could kill it."""

import gzip

import pytest

from kvrouter.router.config.worker_spec import parse_spec
from kvrouter.router.engines.connector_traits import connectors_for
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.engines.vllm import kv_transfer as vllm_transfer
from kvrouter.router.handoff.connector import all_connectors
from kvrouter.router.workers import roles
from tests.support.doctor import faults_of, run_doctor
from tests.support.fleets import split_engines
from tests.support.recordings import DATA
from tests.support.rig import tokens
from tests.support.stub import reply
from tests.support.waiting import eventually

PROMPT = tokens(600, 0)


def spec_of(engine, **keys):
    return engine.url + "".join(f",{key}={value}" for key, value in keys.items())


@pytest.mark.parametrize("role", ["worker", "decode"])
async def test_an_lmcache_sender_in_another_role_gets_nothing(rig, role):
    sender, other = await rig.engine(role="prefill", connector="lmcache"), await rig.engine()
    given = {role: [spec_of(sender, name="sender")]}
    gateway = await rig.router(other, policy="round_robin", **given)
    assert "runs as 'prefill'" in await gateway.until_warned(
        "role", (await gateway.each("id")).index("sender")
    )
    for _ in range(2):
        await gateway.complete(PROMPT)
    assert "--prefill" in faults_of(await run_doctor(**given))["connector", "fail"].fix
    assert (list(sender.requests), sender.crash_reason) == ([], None)


async def test_a_sender_without_lmcaches_series_is_known_once_it_has_served(rig):
    [sender], [receiver], flags = await split_engines(rig, "lmcache", lmcache_metrics=False)
    await (await rig.router(sender, receiver, **flags)).complete(PROMPT)
    mistaken = await rig.router(sender.url, ready=False)
    await mistaken.until_warned("role")
    assert ((await mistaken.post(prompt=PROMPT)).status_code, sender.crash_reason) == (503, None)


async def test_an_lmcache_pair_that_shows_no_connector_is_not_taken_for_nixl(rig):
    [sender], [receiver], _ = await split_engines(rig, "lmcache", lmcache_metrics=False)
    gateway = await rig.router(prefill=[sender.url], decode=[receiver.url])
    assert "connector=lmcache" in await gateway.until_warned("connector")
    await gateway.complete(PROMPT)
    assert (len(sender.requests), len(receiver.requests)) == (0, 1)


@pytest.mark.parametrize(("connector", "version"), [("lmcache", "0.32.0"), ("mooncake", "0.36.0")])
async def test_a_connector_that_was_not_given_is_learnt(rig, connector, version):
    [prefill], [decode], flags = await split_engines(rig, connector, version=version)
    bare = {
        each.config.role: [each.spec.replace(f",connector={connector}", "")] for each in (prefill, decode)
    }
    gateway = await rig.router(**bare, **flags)
    await gateway.until("connector", [connector] * 2)
    await gateway.until("state", ["ready"] * 2)
    await gateway.complete(PROMPT)
    assert (decode.transfers, prefill.crash_reason) == (1, None)


async def test_mooncake_engines_in_each_others_roles_get_nothing(rig):
    """On one host, the real producer's bootstrap server answers for the consumer too."""
    [producer, stray_producer], [consumer, stray_consumer], _ = await split_engines(rig, "mooncake", 2, 2)
    given = {
        "prefill": [producer.spec.replace(producer.url, stray_consumer.url), producer.spec],
        "decode": [spec_of(stray_producer, connector="mooncake"), consumer.spec],
    }
    gateway = await rig.router(policy="round_robin", **given)
    assert "kv_consumer" in await gateway.until_warned("role", worker=0)
    assert "loads no KV" in await gateway.until_warned("role", worker=2)
    await gateway.until("state", ["ready"] * 4)
    for seed in range(4):
        await gateway.complete(tokens(40, seed))
    assert faults_of(await run_doctor(**given)).keys() == {("connector", "fail")}
    assert (len(stray_producer.requests), len(stray_consumer.requests), consumer.transfers) == (0, 0, 6)


async def test_a_mooncake_producer_that_loads_from_a_cache_tier_is_paired(rig):
    engines = await rig.pair(connector="mooncake", host_blocks=64, version="0.36.0")
    gateway = await rig.router(*engines)
    await gateway.until("state", ["ready"] * 2)
    await gateway.complete(PROMPT)
    assert engines[1].transfers == 1


async def test_development_mode_shows_the_config_and_is_asked_once(rig):
    sender = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_producer", "kv_connector_extra_config": {}}
    multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [sender]}}
    shown = await rig.stub(routes={"/server_info": reply({"vllm_config": {"kv_transfer_config": multi}})})
    broken = await rig.stub(routes={"/server_info": reply({}, 500)})
    gateway = await rig.router(shown.url, broken.url, probe_interval="0.02")
    assert "runs as 'prefill'" in await gateway.until_warned("role")
    await eventually(lambda: all(len(each.calls_to("/v1/models")) > 2 for each in (shown, broken)))
    assert [len(each.calls_to("/server_info")) for each in (shown, broken)] == [1, 1]
    assert not any(each.startswith(("role", "discovery")) for each in (await gateway.each("warnings"))[1])


@pytest.mark.parametrize(
    ("recording", "keys", "is_refused", "can_pair", "takes_plain"),
    [
        ("scrapes/nixl-prefill", {"role": "prefill"}, False, True, True),
        ("scrapes/nixl-prefill", {"role": "prefill", "connector": "nixl_push"}, False, True, True),
        ("scrapes/nixl-prefill", {"role": "prefill", "connector": "lmcache"}, False, False, False),
        ("scrapes/nixl-prefill", {"role": "worker"}, False, True, True),
        ("scrapes/nixl-prefill", {"role": "decode"}, True, True, False),
        ("scrapes/nixl-decode", {"role": "decode"}, False, True, True),
        # It may be kv_both.
        ("scrapes/nixl-decode", {"role": "prefill"}, False, True, True),
        ("roles/lmcache-sender-multiprocess", {"role": "prefill"}, False, True, False),
        ("roles/lmcache-sender-multiprocess", {"role": "worker"}, True, True, False),
        ("roles/lmcache-sender", {"role": "prefill"}, False, False, False),
        ("roles/lmcache-sender", {"role": "prefill", "connector": "nixl"}, False, False, False),
        ("roles/lmcache-sender", {"role": "decode"}, True, False, False),
        # Until its first request, nothing tells it from an engine without a connector.
        ("roles/lmcache-sender", {"role": "worker"}, False, True, True),
        # With --disable-log-stats.
        (None, {"role": "prefill"}, False, True, False),
        (None, {"role": "prefill", "connector": "mooncake"}, False, True, True),
        (None, {"role": "decode"}, False, True, True),
    ],
)
def test_what_real_metrics_allow(recording, keys, is_refused, can_pair, takes_plain):
    metrics = gzip.decompress((DATA / f"{recording}.txt.gz").read_bytes()) if recording else b""
    connectors = connectors_for("vllm", all_connectors())
    transfer = vllm_transfer.from_metrics(metrics, (0, 32, 0), False, connectors)
    facts = EngineFacts("vllm", ("smol",), transfer=transfer, supported_connectors=connectors)
    spec = parse_spec({"url": "127.0.0.1:1", **keys}, None, None)
    assert bool(roles.role_problem(spec, facts)) == is_refused
    assert (roles.connector_problem(spec, facts) is None) == can_pair
    assert roles.takes_plain_requests(spec, facts) == takes_plain
    assert roles.prefill_serves_whole(spec, facts) == (takes_plain and spec.role == "prefill")


@pytest.mark.parametrize("role", ["worker", "prefill", "decode"])
def test_only_an_unsplit_sglang_takes_plain_requests(role):
    spec = parse_spec({"url": "127.0.0.1:1", "role": role}, None, None)
    connectors = connectors_for("sglang", all_connectors())
    facts = EngineFacts("sglang", ("smol",), reported_role=role, supported_connectors=connectors)
    assert roles.takes_plain_requests(spec, facts) == (role == "worker")


@pytest.mark.parametrize(
    ("version", "series"),
    [("0.37.0", "vllm:external_prefix_cache_queries_total 0\n"), ("0.36.0", "")],
    ids=["a newer release", "a filtered scrape"],
)
async def test_a_missing_series_refuses_nobody_where_it_proves_nothing(rig, version, series):
    routes = {
        "/version": reply({"version": version}),
        "/metrics": reply(f"vllm:num_requests_running 0\n{series}"),
    }
    prefill, decode = [await rig.stub(routes=routes) for _ in range(2)]
    gateway = await rig.router(prefill=[prefill.url], decode=[decode.url])
    await gateway.until("state", ["ready", "ready"])
    choice = await gateway.explain([1])
    assert choice["prefill"] != choice["decode"]
