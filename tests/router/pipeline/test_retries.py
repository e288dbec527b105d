"""What is retried, who is blamed, and what the client sees when nothing helps."""

import asyncio
import errno
from types import SimpleNamespace

import anthropic
import openai
import pytest

from kvrouter.router.http import pool
from kvrouter.router.pipeline.failover import RetryBudget
from kvrouter.router.workers.outlier_detector import OutlierDetector
from tests.support.apis import PATHS, Clients
from tests.support.bodies import body_for
from tests.support.fleets import split_fleet
from tests.support.rig import tokens, words
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually


async def stubs_answering(rig, *answers, **flags):
    stubs = [await rig.stub(routes={"/v1/completions": answer}) for answer in answers]
    gateway = await rig.router(*(stub.url for stub in stubs), policy="round_robin", **flags)
    await gateway.until("state", ["ready"] * len(stubs))
    return gateway, lambda: [len(stub.calls_to("/v1/completions")) for stub in stubs]


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_worker_is_passed_over_and_stays_in_good_standing(rig, status):
    gateway, calls = await stubs_answering(rig, reply({}, status), reply({}))
    for _ in range(10):
        await gateway.complete([1])
    assert (calls()[0] < 6, calls()[1], await gateway.each("state")) == (True, 10, ["ready", "ready"])
    assert await gateway.metric("worker_warning", reason="failing") == 0


async def test_a_busy_prefill_workers_refusal_is_relayed_and_decode_is_spared(rig):
    fleet = await split_fleet(rig, "nixl")
    fleet.prefill[0].faults.fail_status = 503
    assert (await fleet.gateway.post(prompt=[1])).status_code == 503
    assert [len(each.requests) for each in fleet.engines] == [1, 0]


@pytest.mark.parametrize("status", [400, 500])
async def test_fault_29_requests_that_fail_everywhere_count_against_nobody(rig, status):
    answer = reply({"error": {"message": "bad prompt"}}, status)
    gateway, calls = await stubs_answering(rig, answer, answer)
    for _ in range(50):
        refusal = await gateway.post(prompt=[1])
        assert (refusal.status_code, refusal.json()) == (status, {"error": {"message": "bad prompt"}})
    assert sum(calls()) == (50 if status == 400 else 100)
    assert await gateway.each("state") == ["ready", "ready"]
    assert await gateway.metric("worker_warning", reason="failing") == 0


async def test_a_worker_that_fails_what_others_serve_is_avoided_while_there_is_another(rig):
    failing, sound = await rig.engines(2)
    gateway = await rig.router(failing, sound, policy="round_robin")
    failing.faults.fail_status = 500
    for _ in range(5):
        await gateway.complete([1])
    assert len(failing.requests) < 5
    assert "avoided" in await gateway.until_warned("failing")

    failing.faults.fail_status, sound.faults.fail_status = None, 500
    await gateway.complete([1])


def test_each_pause_of_a_failing_worker_is_longer_up_to_a_limit():
    outliers, pauses = OutlierDetector(), []
    for _ in range(8):
        pauses.append(outliers.ejected_until if outliers.count_failure(0) else 0)
        outliers.ejected_until = None
    assert pauses == [0, 0, 5, 10, 20, 40, 60, 60]
    for _ in range(24):
        outliers.served()
    assert not outliers.count_failure(0)


@pytest.mark.parametrize(("max_retries", "attempts"), [("0", 1), ("2", 3)])
async def test_retries_are_bounded(rig, max_retries, attempts):
    gateway, calls = await stubs_answering(rig, *[reply({}, 500)] * 4, max_retries=max_retries)
    assert (await gateway.post(prompt=[1])).status_code == 500
    assert sum(calls()) == attempts
    assert await gateway.metric("retries_refused_total", reason="max_retries") == 1


async def test_an_overloaded_fleet_is_not_stormed(rig):
    gateway, calls = await stubs_answering(rig, *[reply({}, 503)] * 4)
    for _ in range(150):
        assert (await gateway.post(prompt=[1])).status_code == 503
    assert sum(calls()) < 2 * 150  # Unchecked, each request would try all four.
    assert await gateway.metric("retries_refused_total", reason="budget") > 0


def test_the_budget_refills_with_time():
    budget = RetryBudget()
    assert budget.has_room(100)
    budget.add(-1000)
    assert (budget.has_room(100.5), budget.has_room(101)) == (False, True)


async def test_a_burst_of_retries_that_succeed_is_not_held_back(rig):
    failing, sound = await rig.engines(2)
    gateway = await rig.router(failing, sound, policy="round_robin")
    failing.faults.hang = True
    clients = [gateway.begin([1]) for _ in range(140)]
    await eventually(lambda: failing.open_requests == 70)
    await failing.stop()
    assert {each.status_code for each in await asyncio.gather(*clients)} == {200}


async def test_a_worker_that_refuses_our_key_is_not_the_clients_fault(rig):
    gateway, _ = await stubs_answering(rig, reply({}, 401), worker_key="ours")
    answer = await gateway.post(prompt=[1])
    assert (answer.status_code, "router's key" in answer.text) == (502, True)


OPENING = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (reply(b""), 502),
        (STREAM_HEAD + chunk(b""), 502),
        (STREAM_HEAD + chunk(OPENING) + chunk(b'data: {"error": {"message": "full", "code": 503}}\n\n'), 503),
        (STREAM_HEAD + chunk(b'data: {"object": "error", "message": "too long", "code": 400}\n\n'), 400),
    ],
    ids=["empty", "empty stream", "error after the role", "flat error"],
)
async def test_fault_24_a_reply_with_no_output_is_never_a_200(rig, answer, status):
    gateway, _ = await stubs_answering(rig, answer)
    refusal = await gateway.post(prompt=[1], stream=True)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (status, "worker_failed")


@pytest.mark.parametrize("is_whole", [True, False])
async def test_fault_24_a_stream_that_ends_at_close_must_have_its_last_event(rig, is_whole):
    events = b'data: {"n": 1}\n\n' + b"data: [DONE]\n\n" * is_whole

    async def then_close(call):
        call.writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + events)
        call.writer.close()

    gateway, _ = await stubs_answering(rig, then_close)
    text = (await gateway.complete([1], stream=True)).content
    assert (text.startswith(events), b"worker_failed" in text) == (True, not is_whole)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("fault", ["break_after_chunks", "stall_after_chunks"])
async def test_fault_24_each_official_client_raises_on_a_stream_that_ends_early(rig, kind, fault):
    engines = await rig.engines(2, kind=kind)
    gateway = await rig.router(*engines, stall_timeout="200ms" if "stall" in fault else "600", resume="never")
    for engine in engines:
        setattr(engine.faults, fault, 8)
    async with Clients(gateway) as clients:
        for api in PATHS:
            with pytest.raises((openai.APIError, anthropic.APIStatusError), match=r"Worker '.*' failed"):
                await clients.ask(api, words(20, 0), stream=True, limit=30)
    assert sum(len(each.requests) for each in engines) == len(PATHS)
    assert await gateway.metric("retries_refused_total", reason="output_sent") == len(PATHS)
    assert await gateway.each("state") == ["ready", "ready"]
    await eventually(lambda: not any(each.open_requests for each in engines))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_fault_24_a_refusal_keeps_its_status_and_body_in_every_api(rig, kind):
    engines = await rig.engines(2, kind=kind, max_model_len=64)
    gateway, direct = await rig.router(*engines), await rig.gateway(engines[0].url)
    bodies = {path: body_for(PATHS[api], words(100, 0)) for api, path in PATHS.items()}
    for path, body in {**bodies, "/v1/embeddings": {"model": "sim", "input": tokens(100, 0)}}.items():
        ours, theirs = await gateway.http.post(path, json=body), await direct.http.post(path, json=body)
        assert (ours.status_code, ours.content) == (400, theirs.content)
    assert await gateway.metric("retries_total") + await gateway.metric("worker_faults_total") == 0


async def test_running_out_of_sockets_takes_no_worker_down(rig, monkeypatch):
    async def refuse(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    engine = await rig.engine(keep_alive=0.01)
    gateway = await rig.router(engine)
    monkeypatch.setattr(
        pool,
        "asyncio",
        SimpleNamespace(
            timeout=asyncio.timeout, get_running_loop=lambda: SimpleNamespace(create_connection=refuse)
        ),
    )
    await gateway.until_warned("out_of_sockets")
    answer = await gateway.post(prompt=[1])
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "out_of_sockets")
    assert await gateway.each("state") == ["ready"]


@pytest.mark.parametrize("ending", [b"", chunk(b'data: {"n') + chunk(b"")], ids=["cut", "ended mid-event"])
async def test_a_worker_that_breaks_every_stream_is_avoided(rig, ending):
    async def break_off(call):
        call.writer.write(STREAM_HEAD + chunk(b"data: 1\n\n") + ending)
        call.writer.close()

    gateway, calls = await stubs_answering(rig, break_off, reply({}))
    answers = [await gateway.complete([1], stream=True) for _ in range(10)]
    assert sum("worker_failed" in each.text for each in answers) == calls()[0] < 5


async def test_one_clients_bad_prompts_do_not_use_up_anothers_retry(rig):
    async def unless_poisoned(call):
        return reply({}, 500 if b"poison" in call.body else 200)

    gateway, _ = await stubs_answering(rig, reply({}, 500), *[unless_poisoned] * 3)
    for _ in range(30):
        await gateway.complete([1])
        assert (await gateway.post(prompt=[1], user="poison")).status_code == 500
        assert (await gateway.post(prompt=[1], user="poison")).status_code == 500
    assert await gateway.metric("retries_refused_total", reason="budget") > 0
