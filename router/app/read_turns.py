"""Makes large uploads take turns. The loop would otherwise read megabytes from each in one turn."""

import asyncio
from collections import deque
from collections.abc import Callable

LARGE_READ_BYTES = 64 * 1024
_READS_PER_TURN = 4


class ReadTurns:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()

    def wait(self, resume: Callable[[], None]) -> None:
        """For a connection that has paused after a large read."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._resume_some)
        self._waiting.append(resume)

    def _resume_some(self) -> None:
        turn = [self._waiting.popleft() for _ in range(min(_READS_PER_TURN, len(self._waiting)))]
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._resume_some)
        for resume in turn:
            resume()
