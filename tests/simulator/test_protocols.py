"""Each hand-off done right, and what each does to a router that gets it wrong."""

import asyncio
from dataclasses import dataclass
from itertools import count

import httpx
import msgspec
import pytest
import zmq

from kvrouter.simulator.engine import Engine
from tests.simulator.clients import HELLO, Client, cached_tokens, ids, sse_events
from tests.support.waiting import eventually

CONNECTORS = ["nixl", "nixl_push", "mooncake", "lmcache", "sglang"]
PROMPT = ids(300)
SEND = {"do_remote_decode": True}
SOON = 0.05


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["text"]


@dataclass
class Pair:
    prefill: Engine
    to_prefill: Client
    decode: Engine
    to_decode: Client
    notices: zmq.Socket
    right: str
    names: count

    async def legs(self):
        """The fields of two legs that go out together."""
        name, handoff = next(self.names), self.prefill.config.handoff
        if handoff == "sglang":
            port = (await self.to_prefill.json("/server_info"))["disaggregation_bootstrap_port"]
            room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": name}
            return room | {"max_tokens": 8}, room | {"max_tokens": 8}
        if handoff == "mooncake":
            address = f"http://127.0.0.1:{spec_keys(self.prefill)['bootstrap_port']}"
            engine_id = (await self.to_prefill.json(f"{address}/query"))["0"]["engine_id"]
            sent = SEND | {"transfer_id": f"t{name}"}
            taken = {
                "transfer_id": f"t{name}",
                "remote_engine_id": engine_id,
                "remote_bootstrap_addr": address,
            }
            taken["do_remote_prefill"] = True
            return {"kv_transfer_params": sent}, {"kv_transfer_params": taken, "max_tokens": 8}
        earlier = await self.to_prefill.complete(ids(4), kv_transfer_params=SEND, request_id="earlier")
        params = earlier["kv_transfer_params"]
        await self.to_decode.send(ids(4), kv_transfer_params=params, model="refused")
        await eventually(lambda: not self.prefill.stranded)
        kept = ("do_remote_prefill", "remote_engine_id", "remote_host", "remote_port", "tp_size")
        taken = {key: params[key] for key in kept} | {"remote_request_id": "unknown"}
        same = {"headers": {"x-request-id": f"r{name}"}}
        return same | {"kv_transfer_params": SEND}, same | {"kv_transfer_params": taken, "max_tokens": 8}

    async def together(self, first, second):
        return await asyncio.gather(
            self.to_prefill.send(PROMPT, **first), self.to_decode.send(PROMPT, **second)
        )

    def disagg(self, **changes):
        keys = spec_keys(self.decode)
        ports = {
            f"receiver_{key}": list(map(int, keys[key].split(":"))) for key in ("init_port", "alloc_port")
        }
        return {"disagg_spec": {"req_id": "r1", "receiver_host": "127.0.0.1", **ports, **changes}}

    async def notice(self):
        async with asyncio.timeout(20):
            return msgspec.msgpack.decode(await self.notices.recv())

    async def hand_off(self, prefilled=PROMPT, **fields):
        """Decode's response after a correct hand-off."""
        handoff, same = self.prefill.config.handoff, {"request_id": f"r{next(self.names)}"}
        if handoff in ("sglang", "mooncake"):
            first, second = await self.legs()
            legs = self.to_prefill.send(prefilled, **first), self.to_decode.send(PROMPT, **second, **fields)
            return (await asyncio.gather(*legs))[1]
        sent = self.disagg() if handoff == "lmcache" else SEND
        params = (await self.to_prefill.complete(prefilled, kv_transfer_params=sent, **same))[
            "kv_transfer_params"
        ]
        if handoff == "lmcache":
            await self.notice()
        return await self.to_decode.send(PROMPT, max_tokens=8, kv_transfer_params=params, **same, **fields)

    async def nothing_is_held(self):
        engines = (self.prefill, self.decode)
        await eventually(lambda: not any(e.stranded or e.open_requests or e.ranks[0].usage for e in engines))


def spec_keys(engine):
    return dict(pair.split("=") for pair in engine.spec.split(",")[1:])


@pytest.fixture
def pair_of(launch, sockets):
    async def start(connector, **settings):
        kind = "sglang" if connector == "sglang" else "vllm"
        settings |= {"kind": kind, "connector": connector, "replay": False}
        notices = sockets(zmq.PULL)
        endpoint = f"tcp://127.0.0.1:{notices.bind_to_random_port('tcp://127.0.0.1')}"
        _, to_worker = await launch(kind=kind, events="off")
        prefill = await launch(role="prefill", lmcache_notify=endpoint, **settings)
        decode = await launch(role="decode", **settings)
        return Pair(*prefill, *decode, notices, await to_worker.text(PROMPT), count(100))

    return start


@pytest.mark.parametrize(("connector", "cached"), list(zip(CONNECTORS, [0, 0, 300, 299, 0], strict=True)))
async def test_a_hand_off_gives_an_unsplit_engines_text_even_after_a_restart(pair_of, connector, cached):
    pair = await pair_of(connector)
    specs = pair.prefill.spec, pair.decode.spec
    for _ in range(2):
        response = await pair.hand_off()
        assert (text_of(response), cached_tokens(response.json())) == (pair.right, cached)
        assert pair.decode.transfers == 1
        await pair.nothing_is_held()
        await pair.prefill.restart()
        await pair.decode.restart()
        assert (pair.prefill.spec, pair.decode.spec) == specs


@pytest.mark.parametrize("connector", ["nixl_push", "mooncake", "sglang"])
async def test_another_prompts_kv_gives_wrong_text(pair_of, connector):
    pair = await pair_of(connector)
    assert text_of(await pair.hand_off(ids(300, 2000))) != pair.right


@pytest.mark.parametrize("connector", CONNECTORS)
async def test_a_failed_load_is_a_500_or_an_error_event(pair_of, connector):
    pair = await pair_of(connector)
    pair.decode.faults.fail_transfers = True
    assert (await pair.hand_off()).status_code == 500
    streamed = await pair.hand_off(stream=True)
    failure, done = sse_events(streamed.text)
    assert (streamed.status_code, failure["error"]["code"], done) == (200, 500, "[DONE]")
    assert pair.decode.transfers == 0
    await pair.nothing_is_held()


@pytest.mark.parametrize("connector", [each for each in CONNECTORS if each != "lmcache"])
async def test_only_sglangs_decode_refuses_a_plain_token(pair_of, connector):
    pair = await pair_of(connector)
    assert (await pair.to_prefill.send(PROMPT)).status_code == 200
    assert (await pair.to_decode.send(PROMPT)).status_code == (400 if connector == "sglang" else 200)
    assert pair.decode.transfers == 0


@pytest.mark.parametrize("connector", ["nixl_push", "mooncake", "sglang"])
async def test_decode_holds_its_reservation_until_prefill_has_run(pair_of, connector):
    pair = await pair_of(connector)
    first, second = await pair.legs()
    pair.prefill.pause()
    both = asyncio.create_task(pair.together(first, second))
    await eventually(lambda: pair.decode.stranded == 1 and pair.prefill.open_requests == 1)
    pair.prefill.resume()
    response = (await both)[1]
    assert (text_of(response), cached_tokens(response.json())) == (
        pair.right,
        0 if connector == "sglang" else 300,
    )
    await pair.nothing_is_held()


@pytest.mark.parametrize("connector", ["nixl_push", "mooncake", "sglang"])
async def test_a_decode_leg_alone_times_out(pair_of, connector):
    pair = await pair_of(connector, transfer_timeout=SOON)
    _, second = await pair.legs()
    assert (await pair.to_decode.send(PROMPT, **second)).status_code == 500
    await pair.nothing_is_held()


@pytest.mark.parametrize(("connector", "held"), [("mooncake", 0), ("nixl_push", 1)])
async def test_an_abort_in_decodes_queue_frees_only_blocks_that_it_can_name(pair_of, connector, held):
    pair = await pair_of(connector)
    first, second = await pair.legs()
    await pair.to_prefill.complete(PROMPT, **first)
    assert pair.prefill.stranded == 1
    pair.decode.pause()
    async with pair.to_decode.pending(PROMPT, **second):
        await eventually(lambda: pair.decode.ranks[0].waiting)
    await eventually(lambda: not pair.decode.open_requests)
    await pair.to_prefill.metrics()
    await eventually(lambda: pair.prefill.stranded == held)


async def test_sglang_refuses_a_missing_room_and_several_samples(pair_of):
    pair = await pair_of("sglang")
    first, _ = await pair.legs()
    for client in (pair.to_prefill, pair.to_decode):
        assert (await client.send(PROMPT, max_tokens=2)).status_code == 400
        assert (await client.send(PROMPT, **first, n=2, stream=True)).status_code == 400
        streamed = await client.send(PROMPT, bootstrap_host="127.0.0.1", stream=True)
        assert streamed.status_code == 200
        assert "without bootstrap room" in sse_events(streamed.text)[0]["error"]["message"]


async def test_sglangs_prefill_waits_for_a_reservation_and_fails_when_decode_leaves(pair_of):
    pair = await pair_of("sglang")
    first, second = await pair.legs()
    pair.decode.pause()
    async with pair.to_prefill.pending(PROMPT, **first) as prefilling:
        async with pair.to_decode.pending(PROMPT, **second):
            await eventually(lambda: pair.prefill.open_requests and pair.decode.ranks[0].waiting)
            [load] = (await pair.to_prefill.json("/v1/loads"))["loads"]
            assert (load["num_waiting_reqs"], load["total_prefill_steps"]) == (1, 0)
        assert (await prefilling).status_code == 500
    await pair.nothing_is_held()


async def test_sglangs_decode_fails_when_prefill_dies(pair_of):
    pair = await pair_of("sglang")
    async with pair.to_decode.pending(PROMPT, **(await pair.legs())[1]) as decoding:
        await eventually(lambda: pair.decode.stranded)
        await pair.prefill.stop()
        assert (await decoding).status_code == 500


async def test_sglangs_room_picks_the_rank_and_serves_once(pair_of):
    pair = await pair_of("sglang", ranks=2)
    first, second = (leg | {"bootstrap_room": 7} for leg in await pair.legs())
    prefilled, decoded = await pair.together(first, second)
    assert (prefilled.json()["usage"]["completion_tokens"], text_of(decoded)) == (1, pair.right)
    assert pair.prefill.requests[-1].rank == 1
    assert all("Duplicate" in response.text for response in await pair.together(first, second))
    pinned = await pair.to_prefill.send(PROMPT, **first | {"bootstrap_room": 9, "routed_dp_rank": 0})
    assert (pinned.status_code, "follow_bootstrap_room conflict" in pinned.text) == (500, True)


async def test_sglangs_decode_caches_nothing_and_reports_prefills_hit(pair_of, subscribe):
    pair = await pair_of("sglang")
    subscriber = await subscribe(pair.decode.ranks[0])
    await pair.hand_off()
    assert cached_tokens((await pair.hand_off()).json()) == 288
    assert (pair.decode.ranks[0].cached_hashes, await subscriber.live.poll(0)) == (set(), 0)
    [load] = (await pair.to_decode.json("/v1/loads"))["loads"]
    assert load["decode_moments"][0] == 14


async def test_mooncake_offers_nothing_after_a_stop_token(pair_of):
    pair = await pair_of("mooncake")
    pair.prefill.faults.first_token_stops = True
    first, second = await pair.legs()
    stopped = await pair.to_prefill.complete(PROMPT, **first)
    assert (stopped["choices"][0]["finish_reason"], pair.prefill.stranded) == ("stop", 0)
    assert text_of((await pair.together(first | {"ignore_eos": True}, second))[1]) == pair.right


async def test_mooncake_fails_on_the_engine_id_of_an_earlier_life(pair_of):
    pair = await pair_of("mooncake")
    first, second = await pair.legs()
    await pair.prefill.restart()
    assert (await pair.together(first, second))[1].status_code == 500
    assert pair.prefill.stranded == 1


@pytest.mark.parametrize(
    ("connector", "role", "params", "reason"),
    [
        ("mooncake", "prefill", {"do_remote_prefill": True}, "kv_producer"),
        ("mooncake", "decode", SEND, "kv_consumer"),
        ("nixl_push", "decode", {"do_remote_prefill": True, "remote_engine_id": "e"}, "remote_host"),
        ("lmcache", "prefill", {"disagg_spec": {"req_id": "r"}}, "receiver_host"),
        ("lmcache", "prefill", None, "transfer_spec"),
    ],
)
async def test_fatal_params_kill_the_engine(launch, connector, role, params, reason):
    engine, client = await launch(role=role, connector=connector)
    with pytest.raises(httpx.TransportError):
        await client.send(PROMPT, kv_transfer_params=params)
    assert reason in engine.crash_reason
    await engine.restart()
    assert ((await client.get("/health")).status_code, engine.crash_reason) == (200, None)


@pytest.mark.parametrize("mistake", ["request id", "route"])
async def test_push_legs_meet_only_with_one_id_on_one_route(pair_of, mistake):
    pair = await pair_of("nixl_push", transfer_timeout=SOON)
    first, second = await pair.legs()
    if mistake == "route":
        body = {"messages": HELLO, "max_tokens": 1, "kv_transfer_params": SEND}
        await pair.to_prefill.post("/v1/chat/completions", json=body, headers=first["headers"])
    else:
        await pair.to_prefill.complete(PROMPT, **first | {"headers": {"x-request-id": "other"}})
    assert (await pair.to_decode.send(PROMPT, **second)).status_code == 500
    assert pair.prefill.stranded == 1


async def test_lmcache_notifies_once_a_tp_rank_and_continues_from_the_first_token(pair_of):
    pair = await pair_of("lmcache", tp_size=2)
    reply = await pair.to_prefill.complete(PROMPT, kv_transfer_params=pair.disagg() | {"ret_first_tok": True})
    assert [await pair.notice(), await pair.notice()] == [{"type": "ProxyNotif", "req_id": "r1"}] * 2
    assert pair.decode.stranded == 2
    rest = await pair.to_decode.send([*PROMPT, reply["kv_transfer_params"]["first_tok"]], max_tokens=7)
    assert reply["choices"][0]["text"] + text_of(rest) == pair.right
    assert (cached_tokens(rest.json()), pair.decode.stranded) == (300, 0)


async def test_lmcaches_decode_computes_what_has_not_arrived(pair_of):
    pair = await pair_of("lmcache")
    await pair.to_prefill.complete(PROMPT[:256], kv_transfer_params=pair.disagg())
    await pair.notice()
    pair.prefill.faults.drop_notices = True
    await pair.to_prefill.complete(PROMPT, kv_transfer_params=pair.disagg())
    response = await pair.to_decode.send(PROMPT, max_tokens=8)
    assert (text_of(response), cached_tokens(response.json())) == (pair.right, 256)
    assert not await pair.notices.poll(0)


async def test_lmcache_dies_of_a_port_that_is_no_list(pair_of):
    pair = await pair_of("lmcache")
    params = pair.disagg(receiver_init_port=int(spec_keys(pair.decode)["init_port"]))
    with pytest.raises(httpx.TransportError):
        await pair.to_prefill.send(PROMPT, kv_transfer_params=params)
    assert "not a list" in pair.prefill.crash_reason


@pytest.mark.parametrize("extra", [{}, {"ret_first_tok": False}])
async def test_lmcache_dies_of_an_abort_only_with_ret_first_tok(pair_of, extra):
    pair = await pair_of("lmcache")
    pair.prefill.pause()
    async with pair.to_prefill.pending(PROMPT, kv_transfer_params=pair.disagg() | extra):
        await eventually(lambda: pair.prefill.ranks[0].waiting)
    await eventually(lambda: not pair.prefill.open_requests)
    assert bool(pair.prefill.crash_reason) == bool(extra)
