"""Stored responses in another process's memory."""

import asyncio
import socket

import pytest

from kvrouter.events.time_slicer import end_tasks
from kvrouter.state import shared_responses
from kvrouter.state.redis.link import StoreError
from kvrouter.state.responses import Chain, MemoryResponses, NewResponse
from kvrouter.state.shared_responses import SharedResponses, serve_responses
from tests.support.waiting import eventually

MIB = 2**20


def response(name):
    return NewResponse("tenant", name, name.encode(), Chain(name, 1, MIB), "", b"i" * MIB, b"o")


async def test_callers_share_one_store_and_each_counts_only_the_evictions_that_it_caused():
    store, pairs = MemoryResponses(60, int(2.5 * MIB)), [socket.socketpair() for _ in range(2)]
    serving = [asyncio.create_task(serve_responses(store, ours)) for ours, _ in pairs]
    first, second = (SharedResponses(theirs) for _, theirs in pairs)
    assert await asyncio.gather(*(first.put(response(name)) for name in "ab")) == ["stored"] * 2
    abandoned = asyncio.create_task(second.get("tenant", "a"))
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    abandoned.cancel()
    assert await second.items(await second.chain("tenant", "b", renews=True)) == [b"i" * MIB, b"o"]
    await second.put(response("c"))
    assert [await first.get("tenant", name) for name in "abc"] == [None, b"b", b"c"]
    assert (await first.delete("other", "b"), await first.delete("tenant", "b")) == (False, True)
    assert (first.evictions, second.evictions, first.size) == (0, 1, store.size)
    for each in (first, second):
        await each.close()
    await asyncio.gather(*serving)


async def test_calls_fail_while_the_other_end_is_silent_and_work_again_after(monkeypatch):
    monkeypatch.setattr(shared_responses, "_TIMEOUT_S", 0.01)
    (ours, theirs), store = socket.socketpair(), MemoryResponses(60, 10 * MIB)
    caller = SharedResponses(theirs)
    with pytest.raises(StoreError, match="supervisor does not answer"):
        await caller.put(response("a"))
    serving = asyncio.create_task(serve_responses(store, ours))
    await eventually(lambda: caller.size)
    monkeypatch.setattr(shared_responses, "_TIMEOUT_S", 60)
    assert await caller.get("tenant", "a") == b"a"
    await caller.close()
    await end_tasks(serving)
