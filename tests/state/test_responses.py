"""The store of responses in memory. tests/router/pipeline/test_stored_responses.py runs both stores."""

import asyncio

from kvrouter.events import time_slicer
from kvrouter.state.responses import Chain, MemoryResponses, NewResponse


def response(name, size):
    return NewResponse("a", name, b"{}", Chain(name, 1, size), "", bytes(size), b"")


async def test_other_requests_run_while_a_large_response_evicts_many(monkeypatch):
    store = MemoryResponses(3600, 100_000)
    for number in range(120):
        await store.put(response(str(number), 10))
    monkeypatch.setattr(time_slicer, "_TIME_SLICE_S", -1)  # Every step uses up its slice.
    putting, seen = asyncio.gather(*(store.put(response(name, 40_000)) for name in "xy")), set()
    while not putting.done():
        await asyncio.sleep(0)
        seen.add(store.evictions)
    assert len(seen) > 10
    assert 99_000 < store.size <= 100_000
    assert [await store.get("a", name) for name in ("0", "119", "x", "y")] == [None, b"{}", b"{}", b"{}"]
