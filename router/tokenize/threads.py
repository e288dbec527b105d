"""Runs the work on large prompts off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvrouter.router.tokenize.errors import NoTokensError

Result = TypeVar("Result")

_THREADS = 2
_TIMEOUT_S = 5.0
_MAX_JOBS = 256


class Threads:
    """Jobs wait on the loop, not in the executor's queue.

    While a thread runs Python, the loop waits for the interpreter after each of its system calls. Threads
    that went from job to job would slow it for a whole burst. This way it has a full turn between two jobs.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "tokenize")
        self._free = asyncio.Semaphore(_THREADS)
        self._jobs = 0

    async def run(self, job: Callable[[], Result], is_large: bool) -> Result:
        """A small job is done at once. Raises NoTokensError if the threads are too busy."""
        if not is_large:
            return job()
        if self._jobs >= _MAX_JOBS:
            raise NoTokensError("local_busy")
        self._jobs += 1
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._free:
                return await asyncio.wrap_future(self._executor.submit(job))
        except TimeoutError:
            raise NoTokensError("local_busy") from None
        finally:
            self._jobs -= 1

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
