"""Doctor on working fleets, beside a router, and on those that hang."""

import asyncio

from kvrouter.router.config.settings import Settings
from kvrouter.router.doctor.examination import Options
from kvrouter.router.doctor.logs import EngineLog
from tests.support.doctor import faults_of, name_of, run_doctor
from tests.support.fleets import CONNECTORS, split_engines
from tests.support.rig import free_port, tokens
from tests.support.stub import reply
from tests.support.waiting import eventually

OF_ANY = {"reachable", "model", "tokenizer"}
OF_EVENTS = {"event_socket", "replay", "block_size", "events"}


def stages_of(config):
    if config.role == "worker":
        return OF_ANY | OF_EVENTS | {"request", "cache"}
    if config.role == "decode":
        return OF_ANY | {"connector", "decode", "transfer"} | (OF_EVENTS if config.kind == "vllm" else set())
    own = {"sglang": set(), "lmcache": {"notice"}}.get(config.handoff, {"handoff"})
    return OF_ANY | OF_EVENTS | {"connector", "prefill", "cache"} | own


def check_of(report, engine, name):
    [check] = [each for each in report.checks if (each.worker, each.name) == (name_of(engine), name)]
    return check


async def test_every_rank_of_a_working_fleet_passes(rig):
    engines = [await rig.engine(ranks=2), await rig.engine(kind="sglang", ranks=2, block_size=1)]
    engines.append(await rig.engine(events="connect", events_endpoint=f"tcp://127.0.0.1:{free_port()}"))
    engines.append(await rig.engine(block_size=256, max_model_len=1024))
    flags = {}
    for connector in CONNECTORS:
        senders, receivers, needed = await split_engines(rig, connector, 1, 2, ranks=2, tp_size=2)
        engines += senders + receivers
        flags |= needed

    report = await run_doctor(*engines, **flags)

    assert [check for check in report.checks if check.status != "pass"] == []
    for engine in engines:
        own = [check for check in report.checks if check.worker == name_of(engine)]
        assert {check.name for check in own} == stages_of(engine.config)
        ranks = set(range(engine.config.ranks))
        assert {request.rank for request in engine.requests} == ranks
        for name in stages_of(engine.config) - OF_ANY - {"connector"}:
            assert {check.rank for check in own if check.name == name} == ranks
        # Two prompts for each of the four decode ranks, and no more.
        assert len(engine.requests) == (8 if engine.config.role == "prefill" else 2 * len(ranks))
    await eventually(lambda: not any(each.stranded or each.open_requests for each in engines))
    assert (
        len(report.as_text(1000).splitlines())
        < len(engines) + 5
        < len(report.as_text(1000, verbose=True).splitlines())
    )


async def test_it_disturbs_no_running_router(rig):
    """The router has the addresses of the notices and of a publisher that connects out."""
    [prefill], [decode], flags = await split_engines(rig, "lmcache")
    dialling = await rig.engine(
        model="other", events="connect", events_endpoint=f"tcp://127.0.0.1:{free_port()}"
    )
    engines, redis = [prefill, decode, dialling], await rig.redis()
    gateway = await rig.router(*engines, redis=redis.url, **flags)
    await gateway.until("state", ["ready"] * 3)
    await eventually(lambda: all(each.ranks[0].subscribed for each in engines))
    doctor = asyncio.create_task(run_doctor(*engines, redis=redis.url, lmcache_timeout="1", **flags))
    served = 0
    while not doctor.done():
        await gateway.complete(tokens(600, served))
        assert len((await gateway.store())["replicas"]) <= 1
        served += 1
        await asyncio.wait([doctor], timeout=0.1)
    report = await doctor

    assert faults_of(report) == {}
    skipped = {(check.worker, check.name) for check in report.checks if not check.ran}
    assert skipped == {(name_of(prefill), "notice"), (name_of(dialling), "event_socket")}
    assert "through replay" in check_of(report, dialling, "events").detail
    assert ("redis", "pass") in {(check.name, check.status) for check in report.checks}
    await gateway.until_mirrors(engines)
    assert await gateway.metric("handoff_fallbacks_total") == 0
    assert (prefill.crash_reason, decode.stranded, decode.transfers) == (None, 0, served + 2)


async def test_an_lmcache_prefill_gets_no_request_that_would_kill_it(rig):
    [mislabelled, lonely], [decode], flags = await split_engines(rig, "lmcache", 2, lmcache_metrics=False)
    given = {"prefill": [f"{mislabelled.url},name=bare"], "decode": [f"{decode.url},name=bare-decode"]}

    report = await run_doctor(lonely, **given, **flags)

    assert "connector=lmcache" in faults_of(report, "bare")["connector", "fail"].fix
    assert "its peers as nixl" in faults_of(report, name_of(lonely))["connector", "fail"].detail
    assert not check_of(report, lonely, "prefill").ran
    assert [list(each.requests) for each in (mislabelled, lonely, decode)] == [[], [], []]


async def test_a_rank_whose_peer_is_broken_gets_another(rig):
    prefill, decode, _ = await split_engines(rig, "nixl", 2, 2)
    prefill[0].faults.fail_status = decode[1].faults.fail_status = 500

    report = await run_doctor(*prefill, *decode)

    failed = {(check.worker, check.name) for check in report.checks if check.status == "fail"}
    assert failed == {(name_of(prefill[0]), "prefill"), (name_of(decode[1]), "decode")}
    transfer = check_of(report, decode[0], "transfer")
    assert (transfer.status, transfer.peer) == ("pass", name_of(prefill[1]))
    assert check_of(report, prefill[1], "cache").status == "pass"


async def test_what_cannot_be_checked_does_not_pass(rig):
    busy, mute, other = await rig.engine(), await rig.engine(), await rig.engine(model="other")
    busy.faults.fail_status, mute.faults.tokenize_status = 429, 404
    no_redis = f"redis://127.0.0.1:{free_port()}"

    report = await run_doctor(busy, mute, other, options={"model": "sim"}, redis=no_redis)

    for engine, name in [(busy, "request"), (busy, "cache"), (busy, "events"), (mute, "tokenizer")]:
        check = check_of(report, engine, name)
        assert (check.status, check.ran, check.detail[:12]) == ("warn", False, "not checked:")
    assert faults_of(report).keys() == {("redis", "fail"), ("model", "fail")}
    assert "'other', not 'sim'" in check_of(report, other, "model").detail


async def test_a_fleet_that_serves_no_request_fails(rig):
    busy = await rig.engine()
    busy.faults.fail_status = 429

    report = await run_doctor(busy)

    assert report.has_failed
    assert faults_of(report).keys() == {("request", "fail")}
    assert "no request was served" in faults_of(report, "")["request", "fail"].detail


async def test_an_embedding_model_is_asked_for_an_embedding(rig):
    stub = await rig.stub(routes={"/v1/embeddings": reply({"data": []})})

    report = await run_doctor(worker=[f"{stub.url},events=off"])

    assert not report.has_failed
    assert [(each.status, each.ran) for each in report.checks if each.name == "request"] == [("pass", True)]


async def test_the_default_outwaits_a_step_that_the_router_would_call_a_hang(rig, monkeypatch):
    monkeypatch.setattr(Settings, "hang_timeout", 0.2)
    engine = await rig.engine()
    engine.pause()
    doctor = asyncio.create_task(run_doctor(engine, hang_timeout="0.2"))
    await eventually(lambda: engine.open_requests)
    await asyncio.wait([doctor], timeout=1)
    engine.resume()

    assert faults_of(await doctor) == {}
    assert Options().timeout_s / 4 >= 300


async def test_a_request_gets_more_time_while_its_engine_shows_progress(rig):
    async def metrics(call):
        count = 1000 * len(stub.calls)
        return reply(f"vllm:generation_tokens_total {count}\nvllm:prompt_tokens_total {count}\n")

    async def complete(call):
        if len(stub.calls_to("/v1/completions")) == 1:
            await asyncio.sleep(2)  # A quarter of the timeout is 1.5 s.
        return reply({"choices": [{"text": "a"}], "usage": {"prompt_tokens": 600, "completion_tokens": 1}})

    stub = await rig.stub(routes={"/metrics": metrics, "/v1/completions": complete})

    report = await run_doctor(
        worker=[f"{stub.url},events=off"], probe_interval="0.1", options={"timeout_s": 6}
    )

    assert [each.status for each in report.checks if each.name == "request"] == ["pass"]


async def test_a_hung_engine_is_named(rig):
    """By the router's watchdog or, if that is more patient, by the request's own deadline."""
    [prefill], [decode], _ = await split_engines(rig, "nixl")
    unsplit = await rig.engine()
    decode.faults.hang = unsplit.faults.hang = True

    watched = await run_doctor(prefill, decode, hang_timeout="1")
    timed = await run_doctor(unsplit, options={"timeout_s": 6})

    assert faults_of(watched).keys() == {("decode", "fail")}
    assert "Restart the engine" in check_of(watched, decode, "decode").fix
    assert timed.has_failed
    timed_out = ("deadline", "fail") in faults_of(timed)
    assert check_of(timed, unsplit, "request").status != "pass"
    # On a slow machine, the time can be up before the request is sent.
    assert not unsplit.requests or timed_out or "no reply within 1.5 s" in timed.as_text(1000)


async def test_it_ends_in_time_though_every_part_hangs(rig):
    async def never(call):
        await call.reader.read()

    silent = await rig.stub(routes={"/v1/models": never})
    slow = await rig.stub(routes={"/metrics": never})
    hung = await rig.engine()
    hung.faults.hang = True

    async with asyncio.timeout(60):
        report = await run_doctor(hung, worker=[silent.url, slow.url], options={"timeout_s": 0.6})

    assert report.has_failed
    assert not any(check.status == "pass" for check in report.checks if check.name in ("request", "cache"))
    await eventually(lambda: not hung.open_requests)


async def test_an_interrupt_frees_what_a_transfer_holds(rig, tmp_path):
    [prefill], [decode], flags = await split_engines(rig, "lmcache")
    log, stop = tmp_path / "engine.log", asyncio.Event()
    log.write_text("CUDA out of memory\nPrometheusLogger instance already created\n")
    prefill.pause()
    doctor = asyncio.create_task(
        run_doctor(prefill, decode, stop=stop, options={"logs": [EngineLog(log)]}, **flags)
    )
    await eventually(lambda: prefill.open_requests)
    stop.set()
    prefill.resume()
    report = await doctor

    assert faults_of(report).keys() == {("deadline", "fail"), ("logs", "warn")}
    assert "from before this run" in faults_of(report)["logs", "warn"].detail
    assert not check_of(report, decode, "transfer").ran
    assert (len(decode.requests), decode.stranded, prefill.crash_reason) == (1, 0, None)
