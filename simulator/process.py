"""The state that an engine's HTTP handlers share, from one start to the next stop."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.faults import Faults
from kvrouter.simulator.handoff.connector import Connector
from kvrouter.simulator.rank import Rank


@dataclass(slots=True, eq=False)
class ReceivedRequest:
    path: str
    headers: dict[str, str]
    body: bytes = field(repr=False)
    client_port: int
    json: Any = field(default=None, repr=False)
    rank: int | None = None
    outcome: Literal["finished", "aborted", "rejected"] | None = None
    sequences: list[Sequence] = field(default_factory=list, repr=False)

    @property
    def cached_tokens(self) -> int | None:
        """This engine's own hit, for the last choice if there are several. None until scheduled."""
        return self.sequences[-1].cached_tokens if self.sequences else None

    @property
    def cached_by_tier(self) -> dict[str, int] | None:
        """The same hit, by the tier that it came from."""
        return None if self.cached_tokens is None else self.sequences[-1].cached_by_tier


@dataclass(slots=True)
class RequestLog:
    """What an engine was asked, for tests to read. It is kept across restarts."""

    requests: deque[ReceivedRequest]
    tokenize_calls: int = 0
    open_requests: int = 0


@dataclass(frozen=True, slots=True)
class Process:
    config: EngineConfig
    faults: Faults
    request_log: RequestLog
    ranks: list[Rank]
    connector: Connector
    reset_cache: Callable[[], bool]
    started_at: float = field(default_factory=time.time)
    load_reports: Iterator[int] = field(default_factory=count)
