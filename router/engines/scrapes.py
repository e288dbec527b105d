"""A worker's last `/metrics`, kept as it came. Nothing is parsed until somebody asks."""

from collections import Counter
from dataclasses import dataclass

from kvrouter.router.engines.client import ProbeError, WorkerClient
from kvrouter.router.stats.warnings import WorkerWarning

MAX_SCRAPE_BYTES = 16 * 2**20
_FAILURES_TO_LAPSE = 3
_CHECKS_PER_SCRAPE = 5


@dataclass
class Scrape:
    body: bytes
    is_counted: bool = False
    """What is wrong in it has been added to its worker's problems, however often it is read."""


class Scrapes:
    def __init__(self) -> None:
        self.last: Scrape | None = None
        self.problems: Counter[str] = Counter()
        self._failures = 0
        self._checks_to_go = 0

    async def fetch(self, client: WorkerClient) -> bytes:
        """Empty if the worker offers no metrics. Raises ProbeError."""
        try:
            body = await client.call("/metrics")
        except ProbeError as error:
            self.failed(error)
            raise
        self._failures = 0
        if body is not None and len(body) <= MAX_SCRAPE_BYTES:
            self.last = Scrape(body)
        else:
            self.last = None
            self.problems["not_offered" if body is None else "oversized"] += 1
        return body or b""

    def failed(self, error: ProbeError) -> None:
        """One slow reply should not leave a gap in every graph, but old gauges must not pass for new."""
        self.problems["error_status" if error.reason == WorkerWarning.UNHEALTHY else error.reason] += 1
        self._failures += 1
        if self._failures >= _FAILURES_TO_LAPSE:
            self.last = None

    def forget(self) -> None:
        self.last = None
        self._checks_to_go = 0

    def read(self) -> Scrape | None:
        """A reader makes the next scrape due, which keeps scrapes in step with a regular one."""
        self._checks_to_go = 0
        return self.last

    def is_due(self) -> bool:
        """Called at each check of an engine whose checks do not need its metrics."""
        self._checks_to_go -= 1
        if self._checks_to_go > 0:
            return False
        self._checks_to_go = _CHECKS_PER_SCRAPE
        return True
