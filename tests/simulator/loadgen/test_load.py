import asyncio
import json
import time
from contextlib import closing

import pytest

from kvrouter.router.cli.bench_runs import client_for
from kvrouter.router.http.address import Address
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.simulator.loadgen.client import ClientOptions
from kvrouter.simulator.loadgen.load import LoadGenerator
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.loadgen.stream import ReplyError, StreamReader
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

ONE_PROMPT = RAGWorkload(
    num_documents=2,
    docs_per_request=2,
    document_size=40,
    system_prompt_size=20,
    output_tokens=3,
    request_rate=1000,
)
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
DONE = b"data: [DONE]\n\n"


def stream(*events, head=STREAM_HEAD):
    return head + b"".join(map(chunk, events)) + chunk(b"")


@pytest.fixture
def load_on(rig):
    async def load_on(url, requests=1, cap=1, **options):
        client = client_for(
            rig.stack.enter_context(closing(ConnectionPool())), Address.parse(url), ClientOptions(**options)
        )
        await client.discover_model()
        return LoadGenerator(client, [Stage(ONE_PROMPT, requests, max_concurrent_requests=cap)], seed=0)

    return load_on


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("prompt_format", ["tokens", "text", "chat"])
async def test_each_format_is_served_and_then_hits(rig, load_on, kind, prompt_format):
    engine = await rig.engine(kind=kind, model="mine", api_key="secret")
    cold, warm = await (await load_on(engine.url, 2, api_key="secret", prompt_format=prompt_format)).run()
    assert (cold.error, cold.output_tokens, cold.cached_tokens) == (None, 3, 0)
    assert cold.sent_s < cold.first_token_s <= cold.end_s <= warm.sent_s
    assert warm.prompt_tokens in (range(101, 130) if prompt_format == "chat" else [100])
    assert warm.cached_tokens == (warm.prompt_tokens - 1) // 16 * 16


async def test_the_routers_headers_name_the_workers(rig, load_on):
    gateway = await rig.router(*await rig.pair())
    [outcome] = await (await load_on(gateway.url)).run()
    assert [outcome.prefill_worker, outcome.decode_worker] == await gateway.each("id")
    assert (outcome.completed, outcome.cached_is_predicted) == (True, False)


async def test_without_usage_the_prediction_stands_in_and_events_are_counted(rig, load_on):
    head = STREAM_HEAD.replace(b"\r\n\r\n", b"\r\nX-Kvrouter-Cached-Tokens: 64\r\n\r\n")
    stub = await rig.stub(routes={"/v1/completions": stream(TOKEN, TOKEN, DONE, head=head)})
    load = await load_on(stub.url, extra_body={"ignore_eos": None, "priority": 2})
    [outcome] = await load.run()
    assert (outcome.cached_tokens, outcome.cached_is_predicted, outcome.output_tokens) == (64, True, 2)
    assert any("shorter than asked for: 1" in each for each in load.warnings())
    sent = json.loads(stub.calls[-1].body)
    assert (sent["priority"], "ignore_eos" in sent) == (2, False)


def test_a_chats_opening_event_is_no_token_however_the_stream_is_cut():
    events = [
        {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
        {"choices": [{"delta": {"reasoning_content": "é"}}]},
        {"choices": [{"delta": {"content": "b"}}]},
        {"choices": [{"delta": {}, "finish_reason": "length"}]},
        {
            "choices": [],
            "sglext": {"cached_tokens_details": {"device": 4, "host": 2, "storage_backend": "x"}},
        },
    ]
    outcome = Outcome(arrival_s=0, sent_s=0, prompt_tokens=9)
    reader = StreamReader(outcome)
    for now, event in enumerate(events, 1):
        for byte in f": ping\r\n\r\ndata:{json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode():
            reader.feed(bytes([byte]), now)
    reader.close(9)
    assert (outcome.first_token_s, outcome.end_s, outcome.output_tokens) == (2, 3, 2)
    assert outcome.cached_by_tier == {"device": 4, "host": 2}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (reply({"error": {"message": "bad key secret"}}, 400), "HTTP 400: bad key ***"),
        (reply("<h1>Bad\nGateway</h1>", 502), "HTTP 502: <h1>Bad Gateway</h1>"),
        (reply({"choices": [{"text": "whole"}]}), "the reply streamed no tokens"),
        (stream(TOKEN), "the stream ended early"),
        (stream(TOKEN, b'data: {"error": {"message": "oom"}}\n\n', DONE), "error in the stream: oom"),
        (stream(b"data: [1\n\n"), "an event of the stream is not in OpenAI's format"),
        (b"nonsense\r\n\r\n", "the reply is not valid HTTP"),
        (reply("{}", 429), None),
    ],
)
async def test_a_failure_has_its_cause_and_429_is_shedding(rig, load_on, answer, cause):
    stub = await rig.stub(routes={"/v1/completions": answer})
    [outcome] = await (await load_on(stub.url, api_key="secret")).run()
    assert (outcome.completed, outcome.error, outcome.shed) == (False, cause, cause is None)


async def test_a_silent_server_times_out(rig, load_on):
    stub = await rig.stub(routes={"/v1/completions": b""})
    [outcome] = await (await load_on(stub.url, request_timeout_s=0.01)).run()
    assert outcome.error == "timed out after 0.01 s"


async def test_a_run_gives_up_if_nothing_works_and_groups_like_errors(rig, load_on):
    async def refuse(call):
        return reply({"detail": f"request {len(stub.calls)} is too long"}, 400)

    stub = await rig.stub(routes={"/v1/completions": refuse})
    load = await load_on(stub.url, 1000)
    assert [each.error for each in await load.run()] == ["HTTP 400: request 2 is too long"] * 10
    assert "first 10 requests all failed" in next(load.warnings())


async def test_the_cap_holds_and_a_stop_keeps_what_has_ended(rig, load_on):
    async def answer_two(call):
        return stream(TOKEN, DONE) if len(stub.calls_to(call.path)) <= 2 else None

    stub, stop = await rig.stub(routes={"/v1/completions": answer_two}), asyncio.Event()
    load = await load_on(stub.url, 100, cap=3)
    running = asyncio.create_task(load.run(stop=stop))
    await eventually(lambda: len(stub.calls_to("/v1/completions")) >= 5)
    stop.set()
    assert [each.completed for each in await running] == [True, True]
    assert "interrupted. Requests left out as unfinished: 3." in next(load.warnings())
    await eventually(lambda: not stub.open_writers)


async def test_it_says_when_it_fell_behind(rig, load_on):
    stub = await rig.stub(routes={"/v1/completions": stream(TOKEN, TOKEN, TOKEN, DONE)})
    load = await load_on(stub.url, 2)
    await load.run(on_progress=lambda _: time.sleep(0.04))
    assert any("fell behind its schedule" in each for each in load.warnings())


@pytest.mark.parametrize(
    ("listing", "advice"), [(reply("{}", 401), "--api-key"), (reply({"data": []}), "--model")]
)
async def test_failed_discovery_names_the_flag(rig, load_on, listing, advice):
    stub = await rig.stub(routes={"/v1/models": listing})
    with pytest.raises(ReplyError, match=advice):
        await load_on(stub.url)
