"""Reading large prompts leaves the event loop its turns, and keeps nothing of them."""

import asyncio
import gc
import threading
import tracemalloc

import pytest

from kvrouter.router.tokenize.threads import TokenizeThreads
from tests.support.reading import Reading, with_template
from tests.support.rig import eventually, words
from tests.support.stub import reply

MACRO = (
    "{% macro show(n) %}{{ messages[n].content }}{% if n %}{{ show(n - 1) }}{% endif %}{% endmacro %}"
    "{% set last = messages[-1] %}{% set text = last.content ~ '.' %}{{ show(messages | length - 1) }}"
)


@pytest.mark.parametrize("padding", [20_000, 200_000], ids=["on the loop", "in threads"])
async def test_a_burst_is_tokenized_here_over_many_turns_of_the_loop(rig, padding):
    read, turns = await Reading().start(rig), 0

    async def turn_of_reading(seed):
        await read("chat", messages=[{"role": "user", "content": words(4000, seed)}], user=" " * padding)
        return turns

    burst = asyncio.gather(*map(turn_of_reading, range(50)))
    while not burst.done():
        turns += 1
        await asyncio.sleep(0)
    assert len(set(await burst)) >= 5
    assert read.reader.sources == {"local": 50}


async def test_threads_start_no_further_job_until_the_loop_has_had_a_turn():
    threads, started = TokenizeThreads(), threading.Semaphore(0)
    jobs = asyncio.gather(*(threads.run(started.release, is_large=True) for _ in range(6)))
    await asyncio.sleep(0)
    assert [started.acquire(timeout=seconds) for seconds in (10, 10, 0.1)] == [True, True, False]
    await jobs
    threads.close()


@pytest.mark.parametrize("size", [100_000, 300_000], ids=["on the loop", "in threads"])
@pytest.mark.parametrize("template", [MACRO, MACRO + "{{ raise_exception('no') }}"], ids=["macro", "raising"])
async def test_nothing_of_a_request_waits_for_the_garbage_collector(
    rig, tokenizer_dir, tmp_path, template, size
):
    async def refuse(call):
        call.body = b""
        return reply({}, 400)

    stub = await rig.stub(routes={"/tokenize": refuse})
    read = await Reading().start(rig, stub.url, tokenizer=with_template(tokenizer_dir, tmp_path, template))

    async def read_each(seed):
        turn = {"role": "user", "content": f"{seed}" + " the" * (size // 4)}
        await read("chat", messages=[turn], tools=[{"function": {"name": "f", "description": "d" * 20_000}}])
        await read("messages", messages=[turn])
        await read("messages", messages=[turn, 7])
        await read("responses", input=[turn], tools=[{"type": "namespace", "name": "n" * 5000}])

    await read_each(0)
    gc.disable()
    tracemalloc.start()
    try:
        for seed in range(1, 6):
            await read_each(seed)
        # The stub still has the last body that it read on each connection.
        stub.drop_connections()
        stub.calls.clear()
        await eventually(
            lambda: sum(each.size >= 20_000 for each in tracemalloc.take_snapshot().traces) < 4, 3
        )
    finally:
        tracemalloc.stop()
        gc.enable()
