"""Work that waits until the event loop has read every socket that is ready."""

import asyncio
from collections import deque
from collections.abc import Callable


class Batch:
    """Chunks cost less CPU when they are all read, then all relayed, and then all written.

    A system call between two chunks leaves the CPU's caches cold for the second. There is no timer, so a
    chunk waits only for those that arrived with it.
    """

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._is_due = False

    def add(self, job: Callable[[], None]) -> None:
        """Jobs run in order. Those that a job adds run in the same batch."""
        self._jobs.append(job)
        if not self._is_due:
            self._schedule()

    def _schedule(self) -> None:
        self._is_due = True
        asyncio.get_running_loop().call_soon(self._run)

    def _run(self) -> None:
        jobs = self._jobs
        try:
            while jobs:
                jobs.popleft()()
        finally:
            self._is_due = False
            if jobs:  # One has raised, which must not hold up the other streams.
                self._schedule()
