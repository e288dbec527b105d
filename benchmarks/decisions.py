"""The scheduler's own CPU time per request, by fleet size and prompt length. Hashing is left out.

The sizes take turns within each run, so that a change in the machine's speed affects all alike.
"""

import argparse
import gc
import random
import time
from collections import deque
from statistics import median

from kvrouter.events.types import BlockStored
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.dispatcher import MAX_HELD
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.replica import MODEL, VirtualReplica
from kvrouter.state.index.keys import Prompt

BLOCK_SIZE = 16
REQUESTS = 200
_QUESTION_TOKENS = 128
_REQUESTS_PER_RANK_S = 2
_IN_FLIGHT_PER_RANK = 4


def replica_of(ranks, is_split=True):
    """If it is split, half of its ranks prefill and half decode."""
    roles = {"prefill": ranks // 2, "decode": ranks // 2} if is_split else {"unsplit": ranks}
    fleet = VirtualFleet(**roles, block_size=BLOCK_SIZE, blocks=10**6)
    return VirtualReplica("a", Scheduler("kv_aware", 60), False, fleet, VirtualClock())


class Case:
    """Each rank has a few replies running, and holds a system prompt. One of each role has the history."""

    def __init__(self, ranks, system_tokens, history_tokens=0, is_split=True):
        self.replica, self.now = replica_of(ranks, is_split), 0.0
        self._chance, self._running, self._history_tokens = random.Random(0), deque(), history_tokens
        self._system, self._hashes = self._chance.randbytes(4 * system_tokens), 0
        self._gap_s = 1 / (_REQUESTS_PER_RANK_S * ranks)
        for name in self.replica.ranks:
            self.replica.apply(
                name, [BlockStored(list(range(system_tokens // BLOCK_SIZE)), None, self._system, BLOCK_SIZE)]
            )
        self._last_system_hash = self._hashes = system_tokens // BLOCK_SIZE - 1
        for _ in range(_IN_FLIGHT_PER_RANK * ranks):
            self._book(self._shape(b""))

    def _shape(self, history):
        prompt = Prompt(self._system + history + self._chance.randbytes(4 * _QUESTION_TOKENS))
        prompt.keys(BLOCK_SIZE)
        return RequestShape({"vllm": prompt})

    def _cached_history(self):
        history, pool = self._chance.randbytes(4 * self._history_tokens), self.replica.pool
        hashes = [self._hashes + 1 + each for each in range(self._history_tokens // BLOCK_SIZE)]
        self._hashes += len(hashes)
        for ranks in filter(None, (pool.unsplit, pool.prefill, pool.standalone)) if history else ():
            event = BlockStored(hashes, self._last_system_hash, history, BLOCK_SIZE)
            self.replica.apply(self._chance.choice(ranks).worker.id, [event])
        return history

    def _book(self, shape):
        self.now += self._gap_s
        booking = self.replica.dispatcher.submit(shape, lambda: self.replica.pool, self.now)
        booking.prefill_ended(self.now + self._gap_s / 2)
        self._running.append(booking)
        return booking

    def run(self):
        """With a free rank and an empty queue: choosing, booking and releasing."""
        shapes = [self._shape(self._cached_history()) for _ in range(REQUESTS)]
        self.replica.scheduler.tick(self.now, [MODEL])
        began, missed = time.thread_time(), 0
        for shape in shapes:
            chosen = self._book(shape).prefill
            missed += chosen.prompt.length - chosen.cached_tokens > _QUESTION_TOKENS
            self._running.popleft().release(self.now)
        spent_s = time.thread_time() - began
        if missed > REQUESTS / 2:
            raise SystemExit(f"{missed} of {REQUESTS} requests missed the rank that held their history.")
        return 1e6 * spent_s / REQUESTS


class FullQueue:
    """With every rank busy and the queue full: one prefill ends, and the next request is sent."""

    def __init__(self, ranks):
        self._chance, self._replica, self._running = random.Random(0), replica_of(ranks), deque()

    def run(self):
        dispatcher = self._replica.dispatcher
        while dispatcher.held < MAX_HELD:
            shape = RequestShape({"vllm": Prompt(self._chance.randbytes(4 * 64), length=4096)})
            result = dispatcher.submit(shape, lambda: self._replica.pool, 0)
            if isinstance(result, Booking):
                self._running.append(result)
            else:
                result.on_result = self._running.append
        began = time.thread_time()
        for _ in range(REQUESTS):
            self._running.popleft().release(0)
            dispatcher.advance(0)
        return 1e6 * (time.thread_time() - began) / (MAX_HELD - dispatcher.held)


CASES = {
    "256 tokens": lambda ranks: Case(ranks, 128),
    "16,384 tokens, on every rank": lambda ranks: Case(ranks, 16_256),
    "8,192 tokens, most on one pair": lambda ranks: Case(ranks, 1024, 7040),
    "The same, unsplit": lambda ranks: Case(ranks, 1024, 7040, is_split=False),
    f"From a queue of {MAX_HELD:,}": FullQueue,
}


def main(options):
    sizes = options.ranks
    headings = [f"{size:,} ranks, µs" for size in sizes]
    print(f"| Request | {' | '.join(headings)} | Last over first |\n{'|---' * (len(sizes) + 2)}|")
    for label, build in CASES.items():
        cases = list(map(build, sizes))
        gc.freeze()  # As `kvrouter serve` does.
        runs = [[case.run() for case in cases] for _ in range(1 + options.repeats)][1:]
        ratios = [run[-1] / run[0] for run in runs]
        cells = " | ".join(f"{median(each):,.0f}" for each in zip(*runs, strict=True))
        print(
            f"| {label} | {cells} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 128, 1024])
    parser.add_argument("--repeats", type=int, default=7)
    gc.set_threshold(10_000)
    main(parser.parse_args())
