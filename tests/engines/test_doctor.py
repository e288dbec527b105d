"""`kvrouter doctor` on real engines: alone, beside a router, and on a pair that is set up wrongly."""

import json
from contextlib import ExitStack

import pytest

from tests.engines.clients import story
from tests.engines.launch import HOME, sglang
from tests.engines.pairs import PAIRS, lmcache
from tests.engines.session import Session
from tests.support.process import Command
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module", params=PAIRS)
def pair(request):
    with ExitStack() as stack:
        yield PAIRS[request.param](stack)


async def doctor(rig, engines, *flags):
    """Its checks that did not pass, and the names of those that did."""
    for engine in engines:
        await engine.healthy()
    logs = [f"--log={engine.url}={engine.log}" for engine in engines]

    command = await Command.start(rig.stack, "doctor", "--json", *logs, *flags)
    status = await command.ended()
    checks, _ = json.JSONDecoder().raw_decode(command.output)
    for check in checks["checks"]:
        print(f"\n  {check['worker']} {check['status']} {check['name']:12} {check['detail']}", end=" ")
    others = [check for check in checks["checks"] if check["status"] != "pass"]
    assert status == any(check["status"] == "fail" for check in others)
    return others, {check["name"] for check in checks["checks"] if check["status"] == "pass"}


async def test_an_sglang_server_passes(rig):
    engine = sglang(rig.stack, "doctor-sglang")
    others, passed = await doctor(rig, [engine], f"--worker={engine.url}", f"--bundle={HOME}/sglang.tar.gz")
    assert others == []
    assert passed >= {"tokenizer", "event_socket", "replay", "block_size", "request", "events", "cache"}


async def test_a_pair_passes(rig, pair):
    others, passed = await doctor(rig, pair[:2], *pair.flags, f"--bundle={HOME}/pair.tar.gz")
    assert others == []
    assert passed >= {"tokenizer", "replay", "block_size", "prefill", "decode", "transfer", "events", "cache"}
    for engine in pair[:2]:
        await eventually(engine.holds_no_blocks, within=60)


async def test_a_router_serves_on_beside_it(rig, pair):
    session = await Session.start(rig, pair[:2], pair.flags)
    others, passed = await doctor(rig, pair[:2], *pair.flags)
    # The router has the address of LMCache's notices.
    assert {(check["name"], check["ran"]) for check in others} <= {("notice", False)}
    assert "transfer" in passed
    await session.ask("completions", story("after doctor"))
    await session.assert_all_is_well()


async def test_lmcache_set_up_wrongly(rig):
    pair = lmcache(rig.stack, decode_environ={"PYTHONHASHSEED": 1})

    bare = f"--prefill={pair.prefill.url}", f"--decode={pair.decode.url}"
    others, _ = await doctor(rig, pair[:2], *bare)
    assert [check["name"] for check in others if check["status"] == "fail"] == ["connector"] * 2

    others, passed = await doctor(rig, pair[:2], *pair.flags)
    assert [check["name"] for check in others if check["status"] == "fail"] == ["transfer"]
    assert "silently recomputed" in others[0]["detail"]
    assert passed >= {"prefill", "notice", "decode"}
