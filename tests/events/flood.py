"""Fills a subscriber's queue. It runs as a process of its own, since libzmq aborts where it fails."""

import asyncio
import sys
import time

from kvrouter.events.sockets import EventSource, Heartbeat, new_context
from kvrouter.events.subscriber import Subscriber
from kvrouter.events.time_slicer import TimeSlicer
from tests.support.publisher import Publisher, removed, stored
from tests.support.ranks import new_rank
from tests.support.waiting import eventually

BATCHES = 15_000
STALL_S = 1.0


async def main(ending):
    publisher, rank, context = Publisher(replay=False), new_rank(), new_context()
    # One abort needs a heartbeat to time out. The other needs it not to, until the publisher has gone.
    heartbeat = Heartbeat(interval_s=0.02, timeout_s=60 if ending == "publisher dies" else STALL_S / 2)
    source = EventSource(publisher.endpoint)
    subscriber = Subscriber(context, TimeSlicer(), source, rank, lambda: None, heartbeat=heartbeat)
    following, status = asyncio.create_task(subscriber.run()), subscriber.status
    await publisher.subscribed()
    await eventually(lambda: status.joined)

    # Nothing is read while this task keeps the event loop, as in a router that is busy.
    for number in range(BATCHES):
        publisher.send(stored([number], [number] * 4), removed(number - 1))
    time.sleep(STALL_S)  # noqa: ASYNC251
    if ending == "publisher dies":
        publisher._context.destroy()
        time.sleep(10 * heartbeat.interval_s)  # noqa: ASYNC251
        await eventually(lambda: not status.linked)
    else:
        await eventually(lambda: status.batches == BATCHES, within=50)
        assert (set(rank.index.blocks.device), status.gaps, status.resets) == ({BATCHES - 1}, {}, {})
        await publisher.stop()
    following.cancel()
    await asyncio.wait([following])
    context.destroy()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
