"""LMCache's transfer notices."""

import msgspec
import pytest
import zmq

from kvrouter.router.config.values import ConfigError
from kvrouter.router.handoff.connectors import lmcache
from tests.support.fleets import split_engines, split_fleet, text_of, unsplit_text
from tests.support.rig import free_port, tokens, until_acquainted, warm
from tests.support.stub import reply
from tests.support.waiting import eventually

PROMPT = tokens(600, 0)


async def test_decode_starts_only_after_a_notice_from_each_tp_rank(rig):
    address, answer = f"tcp://127.0.0.1:{free_port()}", {"/v1/completions": reply({"choices": []})}
    prefill, decode = await rig.stub(routes=answer), await rig.stub(routes=answer)
    gateway = await rig.router(
        prefill=[f"{prefill.url},connector=lmcache"],
        decode=[f"{decode.url},connector=lmcache,init_port=7300:7301,alloc_port=7400:7401"],
        lmcache_notify=address,
        lmcache_timeout="600",
    )
    client = gateway.begin(PROMPT)
    [call] = await eventually(lambda: prefill.calls_to("/v1/completions"))
    [(key, spec)] = msgspec.json.decode(call.body)["kv_transfer_params"].items()
    assert (key, spec["receiver_init_port"], spec["receiver_alloc_port"]) == (
        "disagg_spec",
        [7300, 7301],
        [7400, 7401],
    )

    context = zmq.Context()
    rig.stack.callback(context.destroy, 0)
    push = context.socket(zmq.PUSH)
    push.connect(address)
    notice = msgspec.msgpack.encode({"type": "ProxyNotif", "req_id": spec["req_id"]})
    for frame in (b"\xc1", msgspec.msgpack.encode({"req_id": "another's"}), notice):
        push.send(frame)
    for outcome in ("malformed", "unknown", "received"):
        await eventually(lambda: gateway.metric("lmcache_notices_total", outcome=outcome))  # noqa: B023
    await gateway.until("inflight_requests", [0, 1])
    assert not decode.calls_to("/v1/completions")
    push.send(notice)
    assert (await client).status_code == 200
    assert b"kv_transfer_params" not in decode.calls_to("/v1/completions")[0].body


async def test_without_its_notice_decode_recomputes(rig):
    fleet = await split_fleet(rig, "lmcache", flags={"lmcache_timeout": "50ms"})
    fleet.prefill[0].faults.drop_notices = True
    assert text_of(await fleet.gateway.complete(PROMPT)) == await unsplit_text(rig, "lmcache", PROMPT)
    assert await fleet.gateway.metric("handoff_fallbacks_total", reason="notice_timeout") == 1
    assert "pd_proxy_port" in await fleet.gateway.until_warned("notices")


async def test_decode_never_reads_the_chunks_of_a_transfer_that_a_full_buffer_has_stalled(rig, monkeypatch):
    monkeypatch.setattr(lmcache, "_LATE_NOTICE_TIMEOUT_S", 0.05)
    fleet = await split_fleet(rig, "lmcache", flags={"lmcache_timeout": "1"}, num_blocks=64)
    [prefill], [decode] = fleet.prefill, fleet.decode
    await fleet.gateway.complete(tokens(40, 1))
    params = prefill.requests[-1].json["kv_transfer_params"]
    for seed, length in enumerate([1000] * 15 + [500], 2):  # All but two of the buffer's 64 chunks.
        await warm(prefill, prompt=tokens(length, seed), kv_transfer_params=params)
    await eventually(lambda: decode.stranded == 62)

    expected = await unsplit_text(rig, "lmcache", PROMPT)
    assert text_of(await fleet.gateway.complete(PROMPT)) == expected
    await eventually(lambda: len(decode.requests) == 3 and decode.requests[-1].outcome == "finished")
    assert decode.stranded == 62
    assert text_of(await (await rig.gateway(decode.url)).complete(PROMPT)) == expected


async def test_notices_reach_the_right_replica_and_no_request_waits_long_without_redis(rig):
    redis = await rig.redis()
    [prefill], [decode], flags = await split_engines(rig, "lmcache", tp_size=2)
    listener, other = [
        await rig.router(prefill, decode, redis=redis.url, lmcache_timeout="600", **flags) for _ in range(2)
    ]
    await until_acquainted(listener, other)
    await other.complete(PROMPT)
    assert await listener.metric("lmcache_notices_total", outcome="passed_on") == 2
    assert (decode.transfers, await other.metric("handoff_fallbacks_total")) == (1, 0)

    await redis.kill()
    await other.until_store("state", "down")
    await other.complete(tokens(600, 1))
    assert await other.metric("handoff_fallbacks_total", reason="notice_store_down") == 1

    async def hears_for_itself():
        await other.complete(PROMPT)
        return await other.metric("lmcache_notices_total", outcome="received") > 2

    await listener.stop()
    await eventually(hears_for_itself)


async def test_a_missing_address_or_port_is_named(rig):
    [prefill], [decode], flags = await split_engines(rig, "lmcache")
    deaf = await rig.router(prefill, decode, lmcache_timeout="600")
    await deaf.complete(PROMPT)
    assert "give --lmcache-notify" in await deaf.until_warned("notices")

    portless = await rig.router(prefill=[prefill.spec], decode=[f"{decode.url},connector=lmcache"], **flags)
    assert "init_port" in await portless.until_warned("connector", worker=1)
    await portless.complete(PROMPT)
    assert len(prefill.requests) == 1
    with pytest.raises(ConfigError, match=r"lmcache_notify: cannot listen on .*in use"):
        await rig.router(prefill, decode, **flags)


async def test_a_thinking_budget_is_never_set_against_a_limit_of_one_token(rig):
    async def as_vllm_does(call):
        body = msgspec.json.decode(call.body)
        is_waived = body.get("kv_transfer_params", {}).get("do_remote_decode")
        return reply({"stop_reason": "max_tokens"}, 200 if is_waived or body["max_tokens"] > 1024 else 400)

    prefill = await rig.stub(routes={"/v1/messages": as_vllm_does})
    decode = await rig.stub(routes={"/v1/messages": reply({}, 429)})
    gateway = await rig.router(
        prefill=[f"{prefill.url},connector=lmcache"],
        decode=[f"{decode.url},connector=lmcache,init_port=1,alloc_port=2"],
        lmcache_timeout="1ms",
    )
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert (await gateway.post("/v1/messages", max_tokens=2000, thinking=thinking)).status_code == 429
    _, emptying = await eventually(lambda: len(calls := decode.calls_to("/v1/messages")) == 2 and calls)
    assert b'"max_tokens":2000' in emptying.body
