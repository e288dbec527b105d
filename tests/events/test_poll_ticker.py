import asyncio
from types import SimpleNamespace

from kvrouter.events import poll_ticker
from tests.support.waiting import eventually


async def test_subscribers_wait_for_the_tick_only_while_batches_are_many(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(poll_ticker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    shared = poll_ticker.PollTicker()

    async def wakes_at_once(batches, seconds=1.0):
        shared.batches, subscribers = batches, [asyncio.Event(), asyncio.Event()]
        clock.now += seconds
        for each in subscribers:
            shared.wake(each)
        at_once = [each.is_set() for each in subscribers]
        await eventually(lambda: all(each.is_set() for each in subscribers))
        return at_once

    assert await wakes_at_once(70) == [True, True]
    assert await wakes_at_once(90) == [False, False]
    assert await wakes_at_once(90) == [False, False]
    assert await wakes_at_once(3) == [True, True]
    assert await wakes_at_once(79, seconds=0.1) == [True, True]
    assert await wakes_at_once(80, seconds=0.1) == [False, False]
