"""Checks a sample of requests against the engine, in the background."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from kvrouter.router.tokenize.errors import MALFORMED, NoTokensError

Shape = frozenset[str]
"""Which of the rules a request exercises. Agreement with the engine is judged per shape."""
Comparison = Callable[[], Awaitable[bool | None]]
"""Whether we agree with the engine, or None if that cannot be told."""

_CHECK_EVERY = 200
_RECHECK_EVERY = 10
_MAX_SHAPES = 1024
_SHAPES_NAMED = 4


class SpotChecks:
    def __init__(self) -> None:
        self.disagreeing: set[Shape] = set()
        self._seen: Counter[Shape] = Counter()
        self._running: asyncio.Task[None] | None = None

    @property
    def summary(self) -> str:
        """The simplest of the shapes that disagree, in words."""
        names = sorted((len(shape), "+".join(sorted(shape))) for shape in self.disagreeing)
        shown = ", ".join(name for _, name in names[:_SHAPES_NAMED])
        return f"{shown} and other" if len(names) > _SHAPES_NAMED else shown

    def sample(self, shape: Shape, compare: Comparison, is_doubtful: bool = False) -> None:
        """Check the first request of each shape, and a few of the later ones. One check runs at a time."""
        if shape not in self._seen and len(self._seen) >= _MAX_SHAPES:
            oldest = next(iter(self._seen))
            del self._seen[oldest]
            self.disagreeing.discard(oldest)
        every = _RECHECK_EVERY if is_doubtful or shape in self.disagreeing else _CHECK_EVERY
        if self._seen[shape] % every == 0:
            if self._running is not None and not self._running.done():
                return
            self._running = asyncio.create_task(self.check(shape, compare))
        self._seen[shape] += 1

    async def check(self, shape: Shape, compare: Comparison) -> None:
        with suppress(NoTokensError, *MALFORMED):  # Without both answers there is nothing to compare.
            if (agrees := await compare()) is not None:
                (self.disagreeing.discard if agrees else self.disagreeing.add)(shape)

    def close(self) -> None:
        if self._running:
            self._running.cancel()
