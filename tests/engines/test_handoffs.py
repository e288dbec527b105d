"""Each hand-off between a real pair of engines. A pair serves all these tests in turn; the last kills it."""

import asyncio
from contextlib import ExitStack
from itertools import product

import openai
import pytest

from kvrouter.router.handoff.connectors.lmcache import CONNECTOR as LMCACHE
from tests.engines.clients import APIS, Clients, story
from tests.engines.launch import MODEL
from tests.engines.pairs import PAIRS
from tests.engines.session import Session
from tests.support.choices import STREAMED, content_of, events_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module", params=PAIRS)
def pair(request):
    with ExitStack() as stack:
        yield PAIRS[request.param](stack)


@pytest.fixture
async def session(rig, pair):
    return await Session.start(rig, [pair.prefill, pair.decode], pair.flags)


@pytest.fixture
async def unsplit_text(rig, pair):
    await pair.unsplit.healthy()
    clients = Clients(rig.stack, pair.unsplit.url)

    async def text(api, prompt):
        # The salt keeps the engine from using blocks that a hand-off brought.
        return (await clients.ask(api, prompt, cache_salt="unsplit")).text

    return text


def riddle(seed, sentences=16):
    """Answers quote the prompt, so they depend on its KV."""
    age = "".join(each for each in story(seed) if each.isdigit())[:4]
    return f"Tom is {age} days old. {story(seed, sentences)} How many days old is Tom? Tom is"


async def hand_off(session, pair, api, prompt, stream=False, **extra):
    """Checks the answer against the engines' own counters."""
    engines = pair.prefill.cached_tokens, pair.prefill.computed_tokens, pair.decode.computed_tokens
    before = [await read() for read in engines]
    answer = await session.ask(api, prompt, stream, **extra)

    async def prefill_agrees():
        hit, computed = [await read() - start for read, start in zip(engines[:2], before, strict=False)]
        return hit == answer.cached_tokens and hit + computed >= answer.prompt_tokens

    await eventually(prefill_agrees)
    assert await pair.decode.computed_tokens() - before[2] <= 1, "decode computed the prompt itself"
    return answer


async def begin_prefill(session, pair, prompt):
    """Returns a request that prefill has received and cannot finish until it is resumed."""
    # After this, the router need not ask the stopped engine for anything before it sends the legs.
    await session.gateway.complete("Hello", model=MODEL, max_tokens=1)
    pair.prefill.hang()
    await session.gateway.until("active_blocks", [0, 0])
    asking = asyncio.create_task(session.clients.ask("completions", prompt))

    async def is_booked():
        return any(await session.gateway.each("active_blocks"))

    await eventually(is_booked)
    await asyncio.sleep(1)  # A stopped engine gives no sign that a leg has arrived.
    return asking


async def until_released(session, *engines):
    for engine in engines:
        await eventually(engine.holds_no_blocks, within=60)
    await session.gateway.until("active_blocks", [0, 0])


@pytest.mark.parametrize("api", APIS)
async def test_answers_as_an_unsplit_engine_does(pair, session, unsplit_text, api):
    for stream in (False, True):
        prompt = riddle(f"{api} {stream}")
        cold, warm = [await hand_off(session, pair, api, prompt, stream) for _ in range(2)]
        assert cold.text == warm.text == await unsplit_text(api, prompt)
        assert cold.cached_tokens <= 32 < 128 <= warm.cached_tokens
    await session.assert_all_is_well()
    await until_released(session, pair.prefill, pair.decode)


async def test_all_of_usage_is_an_unsplit_engines(rig, pair, session):
    await pair.unsplit.healthy()
    direct = Clients(rig.stack, pair.unsplit.url)
    for api, stream in product(APIS, (False, True)):
        prompt = riddle(f"usage {api} {stream}", 8)
        for _ in ("cold", "warm"):
            # The salts give each side an empty cache of its own.
            ours, theirs = [
                await clients.ask(api, prompt, stream, cache_salt=f"{side} {api} {stream}")
                for side, clients in enumerate((session.clients, direct))
            ]
            print(f"\n  {api:11} streamed={stream!s:5} {ours.usage.to_dict()}", end=" ")
            assert ours.usage == theirs.usage
        await read_leftover_chunks(pair, direct, api, prompt, f"0 {api} {stream}")


async def read_leftover_chunks(pair, direct, api, prompt, salt):
    """LMCache keeps the chunks that decode already had, until a request without that hit reads them."""
    if any("lmcache" in each for each in pair.flags):
        await direct.ask(
            api, prompt, cache_salt=f"reads {salt}", kv_transfer_params=LMCACHE.salt_params(salt)
        )


@pytest.mark.parametrize("api", APIS)
async def test_only_requests_with_one_salt_share_a_cache(rig, pair, session, api):
    # The APIs share the start of a chat's prompt, so each needs salts of its own.
    prompt, ours, theirs = riddle(f"salt {api}", 12), f"ours {api}", f"theirs {api}"
    cold, warm, other = [
        await hand_off(session, pair, api, prompt, cache_salt=salt) for salt in (ours, ours, theirs)
    ]
    assert (cold.cached_tokens, other.cached_tokens, warm.cached_tokens >= 96) == (0, 0, True)
    assert cold.text == warm.text == other.text
    await read_leftover_chunks(pair, Clients(rig.stack, pair.decode.url), api, prompt, ours)
    await session.assert_all_is_well()


async def test_tokens_are_counted_by_workers_of_either_role(session):
    messages = [{"role": "user", "content": "Hello"}]
    expected, workers = (await session.clients.ask("messages", messages)).prompt_tokens, set()
    for _ in range(2):
        raw = await session.clients.anthropic.messages.with_raw_response.count_tokens(
            model=MODEL, messages=messages
        )
        assert (await raw.parse()).input_tokens == expected
        workers.add(raw.headers["x-kvrouter-prefill"])
    assert len(workers) == 2
    tokens = (await session.gateway.http.post("/tokenize", json={"prompt": "Hello there"})).json()["tokens"]
    assert (
        "Hello there"
        in (await session.gateway.http.post("/detokenize", json={"tokens": tokens})).json().values()
    )


async def test_samples_lists_and_generate_on_an_sglang_pair(rig, pair, session):
    if pair.prefill.kind != "sglang":
        pytest.skip("a vLLM decode engine serves these alone")
    await pair.unsplit.healthy()
    direct, prompts = await rig.gateway(pair.unsplit.url), [riddle(f"several {each}", 4) for each in "ab"]
    greedy, native = (
        {"model": MODEL, "temperature": 0, "max_tokens": 6},
        {"temperature": 0, "max_new_tokens": 6},
    )
    requests = [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": prompts[0]}], "n": 3, **greedy}),
        ("/v1/completions", {"prompt": prompts, **greedy}),
        ("/v1/completions", {"prompt": prompts, "n": 2, "seed": 7, **greedy}),
        ("/generate", {"text": prompts, "sampling_params": native | {"n": 2, "sampling_seed": 7}}),
    ]
    for (path, body), stream in product(requests, (False, True)):
        (ours, our_usage), (theirs, their_usage) = [
            content_of(await each.http.post(path, json=body | (STREAMED if stream else {})), stream)
            for each in (session.gateway, direct)
        ]
        print(f"\n  {path} streamed={stream} {ours} {our_usage}", end=" ")
        assert ours == theirs
        # One engine caches the prompt before it starts any sample, so only the hits differ.
        for usage in (*our_usage, *their_usage):
            del usage["prompt_tokens_details"]
        assert our_usage == their_usage

    for stream, salt, is_hit in [(False, "ours", False), (True, "ours", True), (False, "theirs", False)]:
        body = {"text": story("native"), "sampling_params": native, "stream": stream, "cache_salt": salt}
        answer = await session.gateway.http.post("/generate", json=body)
        cached = (events_of(answer.text)[-1] if stream else answer.json())["meta_info"]["cached_tokens"]
        assert (int(answer.headers["x-kvrouter-cached-tokens"]), cached > 0) == (cached, is_hit)
    await session.assert_all_is_well()
    await until_released(session, pair.prefill, pair.decode)


async def test_a_client_leaves_during_its_stream(pair, session):
    request = {"model": MODEL, "prompt": story("leaves"), "max_tokens": 1800, "stream": True}
    async with await session.clients.openai.completions.create(
        **request, extra_body={"ignore_eos": True}
    ) as stream:
        await anext(stream)

        async def is_decoding():
            return not await pair.decode.holds_no_blocks()

        await eventually(is_decoding, within=60)
    await until_released(session, pair.prefill, pair.decode)


async def test_a_client_leaves_during_prefill(pair, session, unsplit_text):
    asking = await begin_prefill(session, pair, riddle("abandoned", sentences=110))
    asking.cancel()
    await session.gateway.until("active_blocks", [0, 0])
    pair.prefill.resume()

    prompt = riddle("next", sentences=110)
    assert (await session.ask("completions", prompt)).text == await unsplit_text("completions", prompt)
    await until_released(session, pair.prefill, pair.decode)
    await session.assert_all_is_well()


async def outcome_without_prefill(pair, asking, prompt, unsplit_text):
    """vLLM's decode engine takes over. SGLang's cannot, and the client is told."""
    if pair.decode.kind == "vllm":
        assert (await asking).text == await unsplit_text("completions", prompt)
    else:
        with pytest.raises(openai.InternalServerError):
            await asking


async def test_prefill_hangs_and_recovers(pair, session, unsplit_text):
    prompt = riddle("hung")
    asking = await begin_prefill(session, pair, prompt)

    async def is_hung():
        return await session.gateway.metric("watchdog_findings_total", finding="hung_rank")

    try:
        # vLLM's decode engine takes over. SGLang's cannot, so the request waits.
        await (asyncio.wait([asking]) if pair.decode.kind == "vllm" else eventually(is_hung, within=120))
    finally:
        pair.prefill.resume()
    assert (await asking).text == await unsplit_text("completions", prompt)

    async def is_back():
        answer = await session.gateway.explain([1], model=MODEL)
        return not await session.gateway.metric("worker_warning", reason="hung") and (
            answer["prefill"] != answer["decode"]
        )

    await eventually(is_back, within=90)
    prompt = riddle("recovered")
    assert (await session.ask("completions", prompt)).text == await unsplit_text("completions", prompt)
    await pair.prefill.healthy()
    await until_released(session, pair.prefill, pair.decode)


async def test_prefill_is_killed(pair, session, unsplit_text):
    prompt = riddle("killed")
    asking = await begin_prefill(session, pair, prompt)
    pair.prefill.kill()
    await outcome_without_prefill(pair, asking, prompt, unsplit_text)
    # SGLang's decode engine waits 30 s for the dead one to confirm that it writes no more into the blocks.
    await until_released(session, pair.decode)
