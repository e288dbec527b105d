"""The scheduler's own CPU time per request, by fleet size and prompt length. Hashing is left out."""

import random
import time
from collections import deque

from benchmarks.figures import show
from kvrouter.events.types import BlockStored
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.dispatcher import MAX_HELD
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.replica import VirtualReplica
from kvrouter.state.index.keys import Prompt

BLOCK_SIZE = 16
REQUESTS = 100


def replica_of(ranks, system=b""):
    """Half of its ranks prefill and half decode. Each holds the system prompt."""
    fleet = VirtualFleet(prefill=ranks // 2, decode=ranks // 2, block_size=BLOCK_SIZE, blocks=10**6)
    replica = VirtualReplica("a", Scheduler("kv_aware", 60), False, fleet, VirtualClock())
    hashes = list(range(len(system) // 4 // BLOCK_SIZE))
    for name in replica.ranks if system else ():
        replica.apply(name, [BlockStored(hashes, None, system, BLOCK_SIZE)])
    return replica


def shape_of(tokens):
    prompt = Prompt(tokens)
    prompt.keys(BLOCK_SIZE)
    return RequestShape({"vllm": prompt})


def booking_us(ranks, system_tokens):
    """With a free rank and an empty queue: choosing, booking and releasing."""
    chance = random.Random(0)
    system = chance.randbytes(4 * system_tokens)
    replica = replica_of(ranks, system)
    shapes = [shape_of(system + chance.randbytes(4 * 128)) for _ in range(REQUESTS)]
    began = time.process_time()
    for now, shape in enumerate(shapes):
        booking = replica.dispatcher.submit(shape, lambda: replica.pool, now)
        booking.prefill_ended(now + 0.02)
        booking.release(now + 0.5)
    return 1e6 * (time.process_time() - began) / REQUESTS


def full_queue_us(ranks):
    """With every rank busy and the queue full: one prefill ends, and the next request is sent."""
    chance, replica, running = random.Random(0), replica_of(ranks), deque()
    while replica.dispatcher.held < MAX_HELD:
        shape = RequestShape({"vllm": Prompt(chance.randbytes(4 * 64), length=4096)})
        result = replica.dispatcher.submit(shape, lambda: replica.pool, 0)
        if isinstance(result, Booking):
            running.append(result)
        else:
            result.on_result = running.append
    began = time.process_time()
    for _ in range(REQUESTS):
        running.popleft().release(0)
        replica.dispatcher.advance(0)
    return 1e6 * (time.process_time() - began) / (MAX_HELD - replica.dispatcher.held)


def main():
    for ranks in (2, 16, 128, 1024):
        print(f"{ranks} ranks, µs per request")
        runs = [
            {"256 tokens": booking_us(ranks, 128), "16,384 tokens": booking_us(ranks, 16_256)}
            for _ in range(3)
        ]
        show(runs)
        show([{f"sent from a queue of {MAX_HELD:,}": full_queue_us(ranks)}])


if __name__ == "__main__":
    main()
