"""Compares the router's tokens with a worker's for a sample of requests, in the background."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from kvrouter.router.tokenize.errors import MALFORMED, NoTokensError
from kvrouter.router.tokenize.features import Features

Comparison = Callable[[], Awaitable[bool | None]]
"""Returns whether the router and the worker agree, or None if they cannot be compared."""

_CHECK_EVERY = 200
_RECHECK_EVERY = 10
_MAX_FEATURE_SETS = 1024
_NAMED_IN_SUMMARY = 4


class SpotChecks:
    def __init__(self) -> None:
        self.disagreeing: set[Features] = set()
        self._seen: dict[Features, int] = {}
        self._running: asyncio.Task[None] | None = None

    @property
    def summary(self) -> str:
        """Names the smallest sets of features on which the tokens disagree."""
        names = sorted((len(features), "+".join(sorted(features))) for features in self.disagreeing)
        shown = ", ".join(name for _, name in names[:_NAMED_IN_SUMMARY])
        return f"{shown} and other" if len(names) > _NAMED_IN_SUMMARY else shown

    def is_due(self, features: Features, is_urgent: bool = False) -> bool:
        """Counts a request. The first with these features is due for a check, as are a few later ones."""
        seen = self._seen.get(features, 0)
        if not seen and len(self._seen) >= _MAX_FEATURE_SETS:
            oldest = next(iter(self._seen))
            del self._seen[oldest]
            self.disagreeing.discard(oldest)
        is_due = seen % (_RECHECK_EVERY if is_urgent or features in self.disagreeing else _CHECK_EVERY) == 0
        if is_due and self._running is not None and not self._running.done():
            return False  # One check runs at a time. This one is left to the next such request.
        self._seen[features] = seen + 1
        return is_due

    def start(self, features: Features, compare: Comparison) -> None:
        self._running = asyncio.create_task(self.check(features, compare))

    async def check(self, features: Features, compare: Comparison) -> None:
        with suppress(NoTokensError, *MALFORMED):  # Without both answers there is nothing to compare.
            if (agrees := await compare()) is not None:
                (self.disagreeing.discard if agrees else self.disagreeing.add)(features)

    def close(self) -> None:
        if self._running:
            self._running.cancel()
