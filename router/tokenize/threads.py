"""Runs slow work off the event loop: tokenizing large prompts, and loading tokenizers."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kvrouter.router.tokenize.counters import TokenizeReason
from kvrouter.router.tokenize.errors import NoTokensError

Result = TypeVar("Result")

_THREADS = 2
_TIMEOUT_S = 5.0
_MAX_JOBS = 256


class TokenizeThreads:
    """A small thread pool whose jobs queue on the event loop, not in the executor.

    While a thread runs Python, the loop must win back the GIL after each system call. Threads that went
    straight from job to job would slow it for a whole burst. Here the loop runs once between any two jobs.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "tokenize")
        self._free = asyncio.Semaphore(_THREADS)
        self._jobs = 0

    async def run(self, job: Callable[[], Result], is_large: bool) -> Result:
        """A small job runs on the event loop. Raises NoTokensError if the threads are too busy."""
        if not is_large:
            return job()
        if self._jobs >= _MAX_JOBS:
            raise NoTokensError(TokenizeReason.LOCAL_BUSY)
        self._jobs += 1
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._free:
                return await asyncio.wrap_future(self._executor.submit(job))
        except TimeoutError:
            raise NoTokensError(TokenizeReason.LOCAL_BUSY) from None
        finally:
            self._jobs -= 1

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def in_daemon_thread(load: Callable[[], Result]) -> Future[Result]:
    """A download cannot be cancelled, and in an executor's thread it would hold up the router's exit."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(load())
        except Exception as error:  # noqa: BLE001 - handed to whoever awaits the future
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
