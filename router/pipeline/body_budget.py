"""Limits the bytes that all open requests' bodies take together. No I/O here."""

from collections import Counter
from collections.abc import Callable

from kvrouter.router.errors import ApiError

_SMALL_BYTES = 64 * 1024
_KEPT_FOR_SMALL = 64
"""One part in this many is kept for small bodies, so that a few large ones cannot shut everybody out."""
_CHECK_EVERY_S = 1.0
_LEAST_PROGRESS_BYTES = 64 * 1024
_MOST_PER_FREE = 3
"""A tenant may hold this many times the room that is free. So one can fill three quarters, and none all."""


def check_own_part(tenant: str, own: int, free: int, what: str) -> None:
    if own > _MOST_PER_FREE * free:
        message = f"The router is short of room, and the tenant '{tenant}' has too many {what} open."
        raise ApiError(429, "overloaded", message, retry_after_s=1)


class BodyBudget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.used_by_tenant: Counter[str] = Counter()
        """Only where there are several."""
        self.uploads: set[Share] = set()
        """Those that hold room for bytes that have yet to come."""
        self.kept = 0
        """The bytes that streams keep in case they must be resumed. They make way for any new body."""
        self.keepers: dict[Kept, Callable[[], None]] = {}
        """Oldest first, each with what frees its memory."""
        self._check_at = 0.0

    def take(self, held: int, wanted: int, tenant: str | None = None) -> None:
        """Change one body's part from `held` bytes to `wanted`. Raises ApiError if that does not fit."""
        others = self.used - held
        kept = self.limit // _KEPT_FOR_SMALL if others and wanted > _SMALL_BYTES else 0
        if wanted > held and others + wanted > self.limit - kept:
            message = f"The open requests' bodies are at their limit of {self.limit} bytes."
            raise ApiError(503, "too_many_requests", message)
        if tenant:
            own_others = self.used_by_tenant[tenant] - held
            if own_others and wanted > held:
                check_own_part(tenant, own_others + wanted, self.limit - others - wanted, "bytes")
            self.used_by_tenant[tenant] = own_others + wanted
            if not self.used_by_tenant[tenant]:
                del self.used_by_tenant[tenant]
        self.used = others + wanted
        while self.kept and self.used + self.kept > self.limit:
            next(reversed(self.keepers)).evict()  # The newest stream has the least to lose.

    def tick(self, now: float) -> None:
        if now >= self._check_at:
            self._check_at = now + _CHECK_EVERY_S
            for share in list(self.uploads):
                share.check_progress()


class Share:
    """One body's part of the budget."""

    __slots__ = ("_arrived", "_budget", "_expected", "_held", "_tenant")

    def __init__(self, budget: BodyBudget, tenant: str | None = None) -> None:
        self._budget = budget
        self._tenant = tenant
        self._held = self._arrived = self._expected = 0

    def reserve(self, declared: int) -> None:
        """Take room for the whole body first, so that a refusal comes before the upload and not during it."""
        self._resize(declared)
        self._budget.uploads.add(self)

    def arrived(self, total: int) -> None:
        self._arrived = total
        if total >= self._held:
            self._budget.uploads.discard(self)
            self._resize(total)

    def check_progress(self) -> None:
        """An upload that stalls keeps only what it has sent, and must find room for the rest as it comes."""
        if self._arrived < self._expected:
            self._budget.uploads.discard(self)
            self._resize(self._arrived)
        self._expected = self._arrived + _LEAST_PROGRESS_BYTES

    def release(self) -> None:
        """Safe to repeat."""
        self._budget.uploads.discard(self)
        self._resize(0)

    def _resize(self, size: int) -> None:
        if size != self._held:
            self._budget.take(self._held, size, self._tenant)
            self._held = size


class Kept:
    """One stream's part of the budget. All streams together get at most half of it."""

    __slots__ = ("_budget", "_size")

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._size = 0

    @property
    def is_held(self) -> bool:
        return self in self._budget.keepers

    def hold(self, size: int, on_evicted: Callable[[], None]) -> None:
        self._budget.keepers[self] = on_evicted
        self.grow(size)

    def grow(self, size: int) -> None:
        """If there is no room, it is evicted."""
        if self.is_held:
            budget = self._budget
            self._size += size
            budget.kept += size
            if budget.kept > min(budget.limit // 2, budget.limit - budget.used):
                self.evict()

    def evict(self) -> None:
        on_evicted = self._budget.keepers[self]
        self.release()
        on_evicted()

    def release(self) -> None:
        """Safe to repeat."""
        self._budget.keepers.pop(self, None)
        self._budget.kept -= self._size
        self._size = 0
