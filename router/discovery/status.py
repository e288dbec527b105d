"""What discovery reports. The field names are part of the admin API."""

import logging
import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

log = logging.getLogger(__name__)

_MAX_ERROR_CHARACTERS = 500


class ErrorReason(StrEnum):
    """The `reason` label of `discovery_errors_total`."""

    # A watch ended. These two are routine, and a new list follows.
    EXPIRED = "expired"
    WATCH_ENDED = "watch_ended"
    # Listing or watching failed.
    UNREACHABLE = "unreachable"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    BAD_CREDENTIALS = "bad_credentials"
    REFUSED = "refused"
    THROTTLED = "throttled"
    SERVER_ERROR = "server_error"
    BAD_REPLY = "bad_reply"
    TOO_MANY_PODS = "too_many_pods"
    CRD_MISSING = "crd_missing"
    POOL_MISSING = "pool_missing"
    # Reloading the config file failed. A pool can be invalid too.
    UNREADABLE = "unreadable"
    INVALID = "invalid"
    INCOMPLETE = "incomplete"
    # A bug in the router.
    INTERNAL_ERROR = "internal_error"


class PodSkipReason(StrEnum):
    """Why a pod of a selector or pool is not a worker: the `reason` label of `discovery_skipped_pods`."""

    NO_ADDRESS = "no_address"
    BAD_ANNOTATION = "bad_annotation"
    UNKNOWN_ROLE = "unknown_role"
    TWO_SELECTORS = "two_selectors"
    ADDRESS_TAKEN = "address_taken"
    NAME_TAKEN = "name_taken"
    FLEET_FULL = "fleet_full"


class SourceError(Exception):
    """A source of workers, which is a pod selector, a pool or the config file, could not be read."""

    def __init__(self, reason: ErrorReason, message: str) -> None:
        super().__init__(message[:_MAX_ERROR_CHARACTERS])
        self.reason = reason


@dataclass
class SourceStatus:
    """One selector, the pool, or the config file. Times are in Unix seconds."""

    source: str
    """The setting's name, such as `prefill_selector` or `config`."""
    target: str
    """The setting's value: a label selector, a pool's name or a path."""
    state: Literal["connecting", "ok", "failing"] = "connecting"
    found: int = 0
    reads: int = 0
    last_read_at: float | None = None
    last_error: str | None = None
    """Kept after the source has recovered."""
    last_error_at: float | None = None
    errors: dict[ErrorReason, int] = field(default_factory=dict)

    def record_read(self, found: int) -> None:
        self.found, self.last_read_at = found, time.time()
        self.reads += 1

    def mark_ok(self) -> None:
        if self.state == "failing":
            log.info("discovery works again", extra={"source": self.source})
        self.state = "ok"

    def count_error(self, reason: ErrorReason) -> None:
        self.errors[reason] = self.errors.get(reason, 0) + 1

    def mark_failing(self, error: SourceError) -> None:
        text = f"{error.reason}: {error}"
        if (self.state, self.last_error) != ("failing", text):
            details = {"source": self.source, "reason": error.reason, "cause": str(error)}
            log.warning("a source of workers is failing", extra=details)
        self.state, self.last_error, self.last_error_at = "failing", text, time.time()
        self.count_error(error.reason)


@dataclass(frozen=True)
class SkippedPod:
    pod: str
    reason: PodSkipReason
    detail: str


@dataclass
class DiscoveryStatus:
    namespace: str | None
    sources: list[SourceStatus]
    skipped_pods: list[SkippedPod]
    needs_restart: list[str]
    """Settings that have changed in the config file, and that only a restart applies."""
