"""What discovery reports. The field names are part of the admin API."""

import logging
import time
from dataclasses import dataclass, field
from typing import Literal

log = logging.getLogger(__name__)

_MAX_ERROR_CHARACTERS = 500


class SourceError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message[:_MAX_ERROR_CHARACTERS])
        self.reason = reason


@dataclass
class SourceStatus:
    """One selector, or the config file. Times are in Unix seconds."""

    source: str
    """The setting that names it."""
    target: str
    state: Literal["connecting", "ok", "failing"] = "connecting"
    found: int = 0
    reads: int = 0
    last_read_at: float | None = None
    last_error: str | None = None
    """It stays after the source has recovered."""
    last_error_at: float | None = None
    errors: dict[str, int] = field(default_factory=dict)

    def was_read(self, found: int) -> None:
        self.found, self.last_read_at = found, time.time()
        self.reads += 1

    def works(self) -> None:
        if self.state == "failing":
            log.info("discovery works again", extra={"source": self.source})
        self.state = "ok"

    def count(self, reason: str) -> None:
        self.errors[reason] = self.errors.get(reason, 0) + 1

    def failed(self, error: SourceError) -> None:
        text = f"{error.reason}: {error}"
        if (self.state, self.last_error) != ("failing", text):
            details = {"source": self.source, "reason": error.reason, "cause": str(error)}
            log.warning("discovery is failing; the workers stay as they are", extra=details)
        self.state, self.last_error, self.last_error_at = "failing", text, time.time()
        self.count(error.reason)


@dataclass(frozen=True)
class SkippedPod:
    pod: str
    reason: str
    detail: str


@dataclass
class DiscoveryStatus:
    namespace: str | None
    sources: list[SourceStatus]
    skipped_pods: list[SkippedPod]
    needs_restart: list[str]
    """Settings that have changed in the config file, and that only a restart applies."""
