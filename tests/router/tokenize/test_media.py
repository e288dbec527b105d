"""Cache credit past images."""

import pytest

from benchmarks.image_turns import converse, opening
from kvrouter.router.tokenize import media
from tests.support.reading import Reading
from tests.support.rig import prefill_of, warm, words
from tests.support.stub import reply

CHAT = "/v1/chat/completions"
FOLLOW_UP = [{"role": "assistant", "content": "A cat."}, {"role": "user", "content": words(60, 9)}]


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture
def only_confirmed(monkeypatch):
    """A prompt is no longer assumed to be cached just because it was sent a moment ago."""
    monkeypatch.setattr("kvrouter.state.index.provisional.ProvisionalBlocks.add", lambda *_: None)


@pytest.mark.usefixtures("only_confirmed")
@pytest.mark.parametrize("config", [{"render_routes": True}, {}, {"kind": "sglang"}], ids=str)
async def test_conversations_that_open_with_an_image_stay_and_are_followed(rig, config):
    engines = await rig.engines(3, **config)
    gateway = await rig.router(*engines)
    stayed, hit_rate = await converse(gateway, engines)
    assert (stayed, hit_rate > 0.8) == (27, True)
    assert all(each.requests for each in engines)
    [residency] = gateway.router.scheduler.residencies.values()
    assert [each.turns >= 2 for each in residency.table._by_age] == [True] * 9
    assert await gateway.each("warnings") == [[]] * 3


@pytest.mark.usefixtures("only_confirmed")
async def test_a_large_fleets_shortlist_has_the_rank_in_our_record(rig):
    engine = await rig.engine(
        kind="sglang", ranks=20, num_blocks=100_000
    )  # Too large to follow so short a chat.
    gateway = await rig.router(engine)
    for turns in ([], FOLLOW_UP):
        for seed in range(6):
            await gateway.chat(opening(seed) + turns)
    ranks = [each.rank for each in engine.requests]
    assert (ranks[:6], len(set(ranks))) == (ranks[6:], 6)


async def test_rendered_images_match_the_events_of_traffic_that_we_never_saw(rig):
    engine = await rig.engine(render_routes=True, block_size=48)
    gateway = await rig.router(engine)
    second = {
        "role": "user",
        "content": [image("data:,a"), image("data:,b"), {"type": "text", "text": "And?"}],
    }
    chat = [*opening(0), FOLLOW_UP[0], second, *FOLLOW_UP]
    await warm(engine, CHAT, messages=chat, cache_salt="ours")
    await gateway.until_mirrors([engine])
    swapped = second | {"content": [image("data:,a"), image("data:,c"), second["content"][2]]}
    hits = []
    for messages in (chat, [*chat[:2], swapped, *FOLLOW_UP], opening(1)):
        answer = await gateway.chat(messages, cache_salt="ours")
        hits.append(engine.requests[-1].cached_tokens)
        assert int(answer.headers["x-kvrouter-cached-tokens"]) == hits[-1]
    assert hits[0] > hits[1] > 64 > hits[2]


async def test_only_a_turn_with_a_new_image_is_rendered(rig):
    read = await Reading().start(rig, render_routes=True)
    fresh = await Reading().start(rig, read.engine.url)
    await read("chat", messages=opening(0))
    later = await read("chat", messages=opening(0) + FOLLOW_UP)
    assert read.reader.fallbacks == {("worker", "media"): 1}
    rendered = await fresh("chat", messages=opening(0) + FOLLOW_UP)
    assert (later.tokens, later.keys(16), later.is_exact) == (rendered.tokens, rendered.keys(16), True)

    # Neither another start nor another tenant may reuse it.
    await read("chat", messages=opening(0), cache_salt="theirs")
    await read("chat", messages=[{"role": "system", "content": "Be brief."}, *opening(0)])
    assert read.reader.fallbacks == {("worker", "media"): 3}


async def test_no_worker_renders_what_would_be_slow_or_has_failed(rig, tokenizer_dir):
    routes = {f"{CHAT}/render": reply({}, 500), "/version": reply({"version": "0.32.0"})}
    stub = await rig.stub(routes=routes)
    read = await Reading().start(rig, stub.url, tokenizer=tokenizer_dir)
    for url in ("http://127.0.0.1:1/cat.png", "data:," + "A" * 2**23, "data:,a", "data:,a"):
        assert (await read("chat", messages=[{"role": "user", "content": [image(url)]}])).has_stand_ins
    (call,) = [each for each in stub.calls if b"image_url" in each.body]
    assert b'"data:,a"' in call.body
    assert b'"mm_payload":"none"' in call.body


@pytest.mark.usefixtures("only_confirmed")
async def test_our_record_tells_images_apart_and_forgets_what_text_has_evicted(rig):
    engine = await rig.engine(kind="sglang", num_blocks=100)
    gateway = await rig.router(engine)
    await gateway.chat(opening(0))
    other = [{"role": "user", "content": [image("data:,other"), opening(0)[0]["content"][1]]}]
    assert await gateway.cached(messages=other) == [0]
    assert (await gateway.cached(messages=opening(0) + FOLLOW_UP))[0] > 200
    for seed in range(2):
        await gateway.complete(words(900, seed))
    assert await gateway.cached(messages=opening(0) + FOLLOW_UP) == [0]


async def test_a_stand_in_that_no_event_confirms_is_no_fault(rig):
    gateway = await rig.router(await rig.engine(kind="sglang"))
    await gateway.chat(opening(0))
    index = next(iter(gateway.router.fleet.workers)).ranks[0].state.index
    index.expire(float("inf"))
    assert (index.status.expired_provisional, index.status.unmatched_streak) == (0, 0)


@pytest.mark.usefixtures("only_confirmed")
async def test_generate_follows_its_first_image(rig):
    gateway = await rig.router(*await rig.engines(2, kind="sglang"))

    async def generate(picture, text):
        body = {"text": text, "image_data": [picture], "sampling_params": {"max_new_tokens": 1}}
        answer = await gateway.http.post("/generate", json=body)
        return prefill_of(answer), int(answer.headers["x-kvrouter-cached-tokens"]) > 0

    home, _ = await generate("cat", words(99, 0))
    assert [await generate("cat", words(99, 0) + " And?") for _ in range(2)] == [(home, True)] * 2
    assert (await generate("dog", words(99, 0)))[1] is False


def test_renderings_are_bounded(monkeypatch):
    monkeypatch.setattr(media, "_MAX_REMEMBERED_BYTES", 5000)
    renderings, ours, theirs = (
        media.Renderings(),
        b"ours" + b"tail",
        media.Rendering(b"x" * 1000 + b"tail", ()),
    )
    for key in range(10):
        renderings.remember(b"%d" % key, ours, theirs)
    assert [renderings.recall(b"%d" % key, ours) for key in range(10)] == [None] * 7 + [theirs] * 3
