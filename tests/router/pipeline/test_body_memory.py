"""How long, and in how many copies, the router holds a body. The garbage collector is switched off."""

import gc
import json
import tracemalloc
from pathlib import Path

import pytest

from kvrouter import router
from kvrouter.router.protocol.body import Body
from tests.support.bodies import body_for
from tests.support.fleets import split_engines
from tests.support.raw_client import RawClient, request
from tests.support.rig import words
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
SIZE = 300_000
FLEETS = ["unsplit", "nixl", "lmcache", "sglang"]


def chat(text="hello", **fields):
    """Its bulk is in a message, so that it is decoded too, but not in the prompt, which would be slow."""
    body = body_for(CHAT, text, limit=8, stream=True, **fields)
    body["messages"][0]["note"] = "x" * SIZE
    return body


@pytest.fixture
def copies():
    """Counts the blocks of about a body's size that the router's code has allocated and not freed."""

    def count():
        ours = str(Path(router.__file__).parent)
        large = [each for each in tracemalloc.take_snapshot().traces if each.size >= SIZE]
        return sum(each.traceback[0].filename.startswith(ours) for each in large)

    def start():
        tracemalloc.start()
        return count

    gc.disable()
    yield start
    tracemalloc.stop()
    gc.enable()


class Fleet:
    """Two workers can give a request its output, and the first of them is tried first."""

    @classmethod
    async def start(cls, rig, kind, **flags):
        self, self.rig = cls(), rig
        if kind == "unsplit":
            self.prefill, self.decode, needed = [], await rig.engines(2), {}
        else:
            self.prefill, self.decode, needed = await split_engines(rig, kind, decode=2)
        self.engines = [*self.prefill, *self.decode]
        self.gateway = await rig.router(*self.engines, policy="round_robin", **needed, **flags)
        await self.gateway.until("state", ["ready"] * len(self.engines))
        return self

    async def open(self, body=None):
        return await RawClient.open(self.rig, self.gateway, request(CHAT, body or chat()))

    async def post(self):
        return await self.gateway.http.post(CHAT, json=chat())


def set_faults(engines, **faults):
    for engine in engines:
        for name, value in faults.items():
            setattr(engine.faults, name, value)


async def leaves_after_its_first_token(fleet):
    set_faults(fleet.decode, stall_after_chunks=2)
    client = await fleet.open()
    assert (await client.reply()).status_code == 200
    client.leave()
    await eventually(lambda: not any(engine.open_requests for engine in fleet.decode))


async def leaves_before_any_output(fleet):
    for engine in fleet.engines:
        engine.pause()
    client = await fleet.open()
    await eventually(lambda: any(engine.open_requests for engine in fleet.engines))
    client.leave()
    await eventually(lambda: fleet.gateway.metric("requests_total", outcome="client_left"))
    for engine in fleet.engines:
        engine.resume()


async def is_refused_by_the_engine(fleet):
    set_faults(fleet.engines, fail_status=400)
    assert (await fleet.post()).status_code == 400


async def fails_on_every_worker(fleet):
    set_faults(fleet.engines, fail_status=500)
    assert (await fleet.post()).status_code == 500


async def breaks_off(fleet):
    set_faults(fleet.decode, break_after_chunks=3)
    answer = await fleet.gateway.http.post(CHAT, json=chat() | {"max_tokens": 100})
    assert "worker_failed" in answer.text
    assert await fleet.gateway.metric("resumed_streams_total", outcome="continued")


async def is_served_by_a_retry(fleet):
    set_faults(fleet.decode[:1], fail_status=500)
    while not await fleet.gateway.metric("retries_total"):
        assert (await fleet.post()).status_code == 200


async def finds_its_workers_gone(fleet):
    for engine in fleet.engines:
        await engine.stop()
    assert (await fleet.post()).status_code in (502, 503)


async def times_out(fleet):
    for engine in fleet.engines:
        engine.pause()
    assert (await fleet.post()).status_code == 504
    for engine in fleet.engines:
        engine.resume()


@pytest.mark.parametrize("kind", FLEETS)
@pytest.mark.parametrize(
    "ending",
    [
        leaves_after_its_first_token,
        leaves_before_any_output,
        is_refused_by_the_engine,
        fails_on_every_worker,
        breaks_off,
        is_served_by_a_retry,
        finds_its_workers_gone,
        times_out,
    ],
)
async def test_no_copy_outlives_a_request_however_it_ends(rig, copies, kind, ending):
    fleet = await Fleet.start(rig, kind, request_timeout="0.1" if ending is times_out else "60")
    count = copies()
    await ending(fleet)
    await eventually(lambda: count() == 0, within=5)


async def test_no_copy_outlives_a_request_that_reaches_no_engine(rig, copies):
    fleet = await Fleet.start(rig, "unsplit", max_body_bytes=str(4 * SIZE))
    http, count = fleet.gateway.http, copies()

    async def in_chunks():
        yield b" " * 5 * SIZE

    for path in (CHAT, "/admin/explain"):
        assert (await http.post(path, json=chat(model="unknown"))).status_code == 404
        assert (await http.post(path, content=b'{"a": "%b' % (b"x" * SIZE))).status_code == 400
        assert (await http.post(path, content=in_chunks())).status_code == 413
        leaving = await RawClient.open(rig, fleet.gateway, request(path, chat())[:-1])
        await eventually(count)
        leaving.leave()
        await eventually(lambda: count() == 0, within=5)


async def test_no_copy_outlives_a_prompt_that_cannot_be_served(rig, copies):
    fleet = await Fleet.start(rig, "unsplit")
    count = copies()
    for path, content in [("/v1/completions", words(SIZE // 4, 0)), (CHAT, ["x" * SIZE, 7])]:
        assert (await fleet.gateway.http.post(path, json=body_for(path, content))).status_code == 400
        await eventually(lambda: count() == 0, within=5)


@pytest.mark.parametrize("kind", FLEETS)
async def test_a_request_holds_one_copy_until_its_first_output_and_none_after(rig, copies, kind):
    fleet = await Fleet.start(rig, kind, max_open_bytes=str(SIZE * 3 // 2))
    set_faults(fleet.decode, stall_after_chunks=2)
    for engine in fleet.decode:
        engine.pause()
    count = copies()
    first = await fleet.open()
    await eventually(lambda: any(engine.open_requests for engine in fleet.decode))
    await eventually(lambda: count() == 1, within=5)
    assert (await (await fleet.open()).reply()).status_code == 503
    for engine in fleet.decode:
        engine.resume()
    assert (await first.reply()).status_code == 200
    assert (await (await fleet.open()).reply()).status_code == 200
    await eventually(lambda: count() == 0, within=5)
    assert await fleet.gateway.metric("open_requests") == 2


async def test_a_stream_holds_its_prompts_token_ids_only_where_they_are_counted(rig, copies):
    engine = await rig.engine(block_size=1024, num_blocks=100, max_model_len=100_000)
    gateway = await rig.router(engine)
    engine.faults.stall_after_chunks = 2
    # Its ids take over SIZE as text. The body and the packed tokens take less.
    body = body_for(CHAT, " the of" * 15 + " lazy" * 58_000 + "?" * 5000, 8, stream=True)
    count = copies()
    async with gateway.http.stream("POST", CHAT, json=body):
        await eventually(lambda: count() == 1, within=5)
        assert gateway.router.open_requests.bodies.kept > SIZE + len(json.dumps(body))


async def test_a_retrys_output_leaves_the_body_to_the_failed_attempts_clean_up(rig):
    fleet = await Fleet.start(rig, "lmcache")
    set_faults(fleet.decode[:1], fail_status=500)
    body = chat(words(300, 0))
    while not await fleet.gateway.metric("retries_total"):
        assert (await fleet.gateway.http.post(CHAT, json=body)).status_code == 200
    await eventually(lambda: len(fleet.decode[0].requests) >= 2)
    assert all(each.json["messages"] == body["messages"] for each in fleet.decode[0].requests)


@pytest.mark.parametrize("without", [(), ("n",), ("a", "n"), ("a", "b"), ("a", "b", "n")])
@pytest.mark.parametrize("changes", [{}, {"a": 0}, {"new": [1]}])
def test_a_large_body_is_edited_in_pieces_that_form_the_same_json(changes, without):
    fields = {"a": "x" * SIZE, "n": 1, "b": ["y" * SIZE]}
    pieces = Body(json.dumps(fields).encode()).edited(changes, without)
    expected = {key: value for key, value in (fields | changes).items() if key not in without}
    assert json.loads(b"".join(pieces)) == expected
