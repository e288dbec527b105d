import httpx
import msgspec
import pytest

from tests.simulator.clients import events_of, ids, number_of, sse_events
from tests.support.waiting import eventually


async def publish_batches(client, *firsts):
    for first in firsts:
        await client.complete(ids(40, first))


async def test_dropped_batches_are_missing_live_but_can_be_replayed(launch, subscribe):
    engine, client = await launch()
    subscriber = await subscribe(engine.ranks[0])
    engine.faults.drop_batches = 2
    await publish_batches(client, 1000, 2000, 3000)
    assert number_of(await subscriber.frames()) == 2
    assert [event["token_ids"][0] for event in await subscriber.history()] == [1000, 2000, 3000]


async def test_a_corrupt_batch_is_garbage_live_and_in_replay(launch, subscribe):
    engine, client = await launch()
    subscriber = await subscribe(engine.ranks[0])
    engine.faults.corrupt_batches = 1
    await publish_batches(client, 1000, 2000)
    for frames in (await subscriber.frames(), (await subscriber.replay())[0]):
        with pytest.raises(msgspec.DecodeError):
            events_of(frames)
    assert (await subscriber.events())[0]["token_ids"][0] == 2000


async def test_muted_events_take_no_number(launch, subscribe):
    engine, client = await launch()
    subscriber = await subscribe(engine.ranks[0])
    engine.faults.mute_events = True
    await publish_batches(client, 1000)
    engine.faults.mute_events = False
    await publish_batches(client, 2000)
    frames = await subscriber.frames()
    assert (number_of(frames), events_of(frames)[0]["token_ids"][0]) == (0, 2000)


async def test_a_silent_replay_socket_does_not_answer(launch, subscribe):
    engine, _ = await launch()
    subscriber = await subscribe(engine.ranks[0])
    engine.faults.replay_silent = True
    ignored = await subscriber.ask_replay(0)
    assert not await ignored.poll(200)
    engine.faults.replay_silent = False
    assert len(await subscriber.replay()) == 1


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_injected_statuses_come_in_the_kinds_error_body(launch, kind):
    engine, client = await launch(kind=kind)
    engine.faults.fail_status, engine.faults.tokenize_status = 503, 500
    responses = {503: await client.send("Hi"), 500: await client.post("/tokenize", json={"prompt": "Hi"})}
    for status, response in responses.items():
        error = response.json()["error"] if kind == "vllm" else response.json()
        assert response.status_code == error["code"] == status
    assert engine.requests[0].outcome == "rejected"


async def test_a_hung_engine_stays_healthy_and_notices_the_client_leave(launch):
    engine, client = await launch()
    engine.faults.hang = True
    async with client.pending("Hi") as hanging:
        await eventually(lambda: engine.requests)
        assert (await client.get("/health")).status_code == 200
        assert (hanging.done(), engine.requests[0].outcome) == (False, None)
    await eventually(lambda: engine.requests[0].outcome == "aborted")


@pytest.mark.parametrize("count", [0, 3])
async def test_a_stream_is_cut_after_so_many_events(launch, count):
    engine, client = await launch()
    engine.faults.break_after_chunks = count
    chunks = []

    async def read():
        body = {"prompt": "Hi", "max_tokens": 5000, "stream": True}
        async with client.stream("POST", "/v1/completions", json=body) as response:
            async for chunk in response.aiter_text():
                chunks.append(chunk)

    with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
        await read()
    assert len(sse_events("".join(chunks))) == count
    await eventually(lambda: engine.requests[0].outcome == "aborted" and not engine.ranks[0].active_blocks)


async def test_only_a_reused_connection_is_reset(launch):
    engine, client = await launch()
    engine.faults.reset_reused_connections = 1
    await client.complete("Hi")
    with pytest.raises(httpx.RemoteProtocolError, match="without sending a response"):
        await client.send("Hi")
    await client.complete("Hi")
    await client.complete("Hi")
    assert [request.outcome for request in engine.requests] == [
        "finished",
        "rejected",
        "finished",
        "finished",
    ]


async def test_prefill_can_withhold_its_params(launch):
    engine, client = await launch(role="prefill")
    engine.faults.no_handoff_params = True
    reply = await client.complete(ids(40), kv_transfer_params={"do_remote_decode": True})
    assert (reply["kv_transfer_params"], engine.ranks[0].active_blocks) == (None, 0)


@pytest.mark.parametrize(("kind", "path"), [("vllm", "/health"), ("sglang", "/health"), ("sglang", "/ready")])
async def test_an_unhealthy_engine_fails_its_probes(launch, kind, path):
    engine, client = await launch(kind=kind)
    engine.faults.unhealthy = True
    assert (await client.get(path)).status_code == 503
