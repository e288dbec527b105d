"""Wherever a stream breaks, the client gets the unbroken reply, or a true start of it and then an error."""

import os
import random

import pytest

from kvrouter.router.pipeline.resume import holdback
from kvrouter.router.pipeline.resume.cuts import Alignment
from kvrouter.router.protocol.resume.events import Kind, Piece
from kvrouter.router.tokenize.local import load_tokenizers
from kvrouter.simulator.sampler import CUE
from kvrouter.simulator.tokenizer import decode, encode
from tests.support.apis import PATHS
from tests.support.fleets import split_engines
from tests.support.resuming import ANSWER, CALLS, THOUGHT, model, share_breaks, streamed_body
from tests.support.streams import read_stream

# For each API and fleet. RESUME_REQUESTS=100 searches further.
REQUESTS = int(os.environ.get("RESUME_REQUESTS", "3"))
BREAKS_PER_REQUEST = 3
SCRIPTS = {
    "text": [ANSWER],
    "reasoning": [THOUGHT, ANSWER],
    "calls": [CALLS],
    "reasoning and calls": [THOUGHT, CALLS],
    "everything": [THOUGHT, ANSWER, CALLS],
    # A model may split its text otherwise than the tokenizer would.
    "odd tokens": ["It is", " wa", "rm", " to", "day and the we", "ather is good."],
}
# The first begins twice before it is whole, and the others lie across tokens of several bytes, or in a call.
STOPS = [None, None, [" stop now", "never"], ["🌞 to", "üße"]]


async def fleet_of(rig, name, sampler):
    """The engines whose streams reach the client, and a router."""
    if name in ("vllm", "sglang"):
        engines = await rig.engines(2, kind=name, sampler=sampler)
        return engines, await rig.router(*engines)
    prefill, decode, flags = await split_engines(rig, name.removeprefix("split "), 1, 2, sampler=sampler)
    return decode, await rig.router(*prefill, *decode, bypass="never", **flags)


def place_in(text, chance):
    """Mostly where events end, since each such place is a state of its own. Otherwise inside an event."""
    data = text.encode()
    ends = [at + 2 for at in range(len(data)) if data.startswith(b"\n\n", at)]
    roll = chance.random()
    return chance.choice(ends[-5:] if roll < 0.2 else ends) if roll < 0.7 else chance.randrange(len(data))


@pytest.mark.parametrize("fleet", ["vllm", "sglang", "split nixl", "split sglang"])
async def test_a_broken_stream_is_the_unbroken_one_or_ends_in_an_error(rig, monkeypatch, fleet):
    def sampler(sequence):
        return models[script](sequence)

    models, script = {name: model(*texts) for name, texts in SCRIPTS.items()}, "text"
    engines, gateway = await fleet_of(rig, fleet, sampler)
    kind = engines[0].config.kind
    direct = await rig.gateway((await rig.engine(sampler, kind=kind)).url)
    breaks, chance, errors = share_breaks(engines), random.Random(fleet), 0
    for path in [*PATHS.values()] * REQUESTS:
        script = chance.choice(list(SCRIPTS))
        body = streamed_body(path, chance.choice([200, 200, chance.randint(1, 60)]), chance.choice(STOPS))
        # The router asks for token ids, which moves the ends of the events.
        asks_ids = kind == "vllm" or path == PATHS["completions"]
        unbroken = (await direct.http.post(path, json=body | {"return_token_ids": asks_ids})).text
        expected = read_stream(path, unbroken.replace("token_ids", "ids"))
        for _ in range(BREAKS_PER_REQUEST):
            # A sampled reply goes on from the same text, and this model would need the same tokens.
            is_greedy, holds_calls = chance.random() < 0.5 or script == "odd tokens", chance.random() < 0.7
            monkeypatch.setattr(holdback, "HOLD_CALLS_S", 1e6 if holds_calls else 0)
            breaks[:] = [place_in(unbroken, chance)] + [chance.randrange(4000)] * chance.choice([0, 0, 1])
            case = f"{path} {script} {body} {breaks} {is_greedy=} {holds_calls=}"
            answer = await gateway.http.post(path, json=body | {"temperature": 0 if is_greedy else 1})
            if (got := read_stream(path, answer.text)).has_error:
                errors += 1
                assert got.leads_to(expected), case
                assert (CALLS in SCRIPTS[script], holds_calls, is_greedy) == (True, False, False), case
            else:
                assert got == expected, case
    assert await gateway.metric("resumed_streams_total", outcome="continued") > REQUESTS * BREAKS_PER_REQUEST
    assert await gateway.metric("resumed_streams_total", outcome="tool_call") == errors
    await gateway.until("inflight_requests", [0] * len(await gateway.workers()))
    assert gateway.router.open_requests.bodies.kept == 0


@pytest.mark.parametrize("stops", [[], ["op now", "🌞 to", "m in"]])
def test_no_cut_lies_inside_a_character_or_a_stop_string(tokenizer_dir, stops):
    [tokenizer] = load_tokenizers(str(tokenizer_dir), may_download=False)
    token_ids = encode(ANSWER)
    for length in range(1, len(ANSWER)):
        alignment = Alignment([Piece(Kind.TEXT, ANSWER[:length])], token_ids, stops, len(token_ids))
        list(alignment.align(tokenizer, encode(CUE), hides_special=True))
        for cut in (alignment.at_end(), alignment.before_last_word()):
            kept = decode(list(cut.token_ids))
            repeated, lead = "".join(each.text for each in cut.overlap), cut.lead.text if cut.lead else ""
            assert kept + repeated == ANSWER[:length] + lead
            assert len(repeated) < 16
            assert not any(kept.endswith(stop[:size]) for stop in stops for size in range(1, len(stop)))
