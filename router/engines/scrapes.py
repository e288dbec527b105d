"""A worker's last /metrics reply. It is kept as bytes, and parsed only when an exporter asks."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum, auto

from kvrouter.router.engines.client import ProbeError, StatusError, WorkerClient

MAX_SCRAPE_BYTES = 16 * 2**20
_FAILURES_TO_EXPIRE = 3
_CHECKS_PER_SCRAPE = 5
_CATCH_UP_TIMEOUT_S = 2.0
# Scrapes that catch up start a few at a time, so that streams do not wait behind them.
_STARTED_TOGETHER = 4
_START_GAP_S = 0.002


class ScrapeProblem(StrEnum):
    """The reasons of `engine_scrape_problems_total`."""

    # The scrape failed or was of no use.
    UNREACHABLE = auto()
    UNAUTHORIZED = auto()
    OUT_OF_SOCKETS = auto()
    ERROR_STATUS = auto()
    NOT_OFFERED = auto()
    OVERSIZED = auto()
    LATE = auto()
    # A line was left out or renamed.
    MALFORMED_LINE = auto()
    LONG_LINE = auto()
    DUPLICATE = auto()
    TOO_MANY_NAMES = auto()
    DROPPED_FOR_CLASH = auto()
    RENAMED_FOR_CLASH = auto()


@dataclass
class Scrape:
    body: bytes
    problems_counted: bool = False
    """Its bad lines have been counted, so reading it again must not count them twice."""


class Scrapes:
    def __init__(self) -> None:
        self.last: Scrape | None = None
        self.problems: Counter[str] = Counter()
        self.catch_up: Callable[[], asyncio.Task[None]] | None = None
        """Starts a scrape. It is set while `last` is behind, because another process probes the worker."""
        self._failures = 0
        self._checks_to_go = 0

    async def fetch(self, client: WorkerClient) -> bytes:
        """Empty if the worker offers no metrics. Raises ProbeError."""
        try:
            body = await client.call("/metrics")
        except ProbeError as error:
            self.failed(error)
            raise
        self._failures, self.catch_up = 0, None
        if body is not None and len(body) <= MAX_SCRAPE_BYTES:
            self.last = Scrape(body)
        else:
            self.last = None
            self.problems[ScrapeProblem.NOT_OFFERED if body is None else ScrapeProblem.OVERSIZED] += 1
        return body or b""

    def failed(self, error: ProbeError) -> None:
        """The last scrape outlives a few failures, so that one slow reply leaves no gap in the graphs."""
        self.problems[
            ScrapeProblem.ERROR_STATUS if isinstance(error, StatusError) else ScrapeProblem(error.reason)
        ] += 1
        self._failures += 1
        if self._failures >= _FAILURES_TO_EXPIRE:
            self.last = None

    def skip(self, catch_up: Callable[[], asyncio.Task[None]]) -> None:
        """Called for each health check that another process has made for us."""
        self.catch_up = catch_up
        self._checks_to_go -= 1

    def forget(self) -> None:
        self.last = self.catch_up = None
        self._checks_to_go = 0

    def is_due(self) -> bool:
        """Whether to scrape now. Called once per health check, if that check does not fetch /metrics."""
        self._checks_to_go -= 1
        if self._checks_to_go > 0:
            return False
        self._checks_to_go = _CHECKS_PER_SCRAPE
        return True


async def bring_up_to_date(all_scrapes: Iterable[Scrapes]) -> None:
    """Makes the scrapes that were skipped. One that does not come in time leaves its worker without any.

    An old one would do harm, since another process may have served higher counters meanwhile.
    """
    started: dict[asyncio.Task[None], tuple[Scrapes, Scrape | None]] = {}
    for scrapes in all_scrapes:
        if scrapes.catch_up:
            started[scrapes.catch_up()] = scrapes, scrapes.last
            if len(started) % _STARTED_TOGETHER == 0:
                await asyncio.sleep(_START_GAP_S)
    if started:
        await asyncio.wait(started, timeout=_CATCH_UP_TIMEOUT_S)
    for task, (scrapes, old) in started.items():
        if scrapes.last is old:
            scrapes.last = None
        if not task.done():
            scrapes.problems[ScrapeProblem.LATE] += 1
