"""Detects that an engine has restarted. One run of an engine's process is called an incarnation."""

import math

from kvrouter.events.reasons import ResetReason

LINK_DOWN_LIMIT_S = 10.0


class RestartDetector:
    """Finds the restarts that sequence numbers miss: the engine is idle, or has passed its old number.

    The event stream and the health probe often notice the same restart. This class decides whether the
    indexed blocks predate the restart, so that a rank is cleared once per incarnation.
    """

    def __init__(self) -> None:
        self.pending_reset: ResetReason | None = None
        """Why the rank must be cleared, once the batches already received are applied."""
        self.probed_at = -math.inf
        self._start_time: float | None = None
        self._start_time_at = -math.inf
        self._unsure_since = -math.inf
        self._indexed_since: float | None = None
        self._link_lost_at: float | None = None
        self._link_ever_lost = False

    @property
    def is_unverified(self) -> bool:
        """The event link was lost, and nothing has shown since that the engine is the same process."""
        return self._link_lost_at is not None

    @property
    def is_probed(self) -> bool:
        """A probe has been answered since the last sign that the process may have changed."""
        return self.probed_at > self._unsure_since

    @property
    def start_time(self) -> float | None:
        """The start time of the engine's process, or None while it may be out of date."""
        is_sure = self._start_time_at > self._unsure_since and not (self.pending_reset or self.is_unverified)
        return self._start_time if is_sure else None

    def batch_applied(self, now: float) -> None:
        if self._indexed_since is None:
            self._indexed_since = now
        self.mark_verified()

    def mark_verified(self) -> None:
        self._link_lost_at = None

    def cleared(self) -> None:
        self._indexed_since = self._link_lost_at = self.pending_reset = None
        self._link_ever_lost = False

    def restored(self) -> None:
        self.cleared()
        self._indexed_since = -math.inf

    def may_have_changed(self, now: float) -> None:
        self._unsure_since = now

    def link_lost(self, now: float) -> None:
        self._unsure_since = now
        if self._indexed_since is not None and self._link_lost_at is None:
            self._link_lost_at, self._link_ever_lost = now, True

    def probed(self, start_time: float | None, asked_at: float, linked: bool, can_replay: bool) -> None:
        """The engine answered an HTTP probe sent at `asked_at`, with its start time if it reports one."""
        comparable = start_time is not None and self._start_time is not None
        if comparable and start_time != self._start_time:
            since = self._indexed_since
            if since is not None and (since < self._start_time_at or self._link_ever_lost):
                self.pending_reset = ResetReason.RESTART
        elif self._link_lost_at is not None and asked_at > self._link_lost_at:
            if comparable and linked:
                self.mark_verified()
            elif not (comparable or can_replay) or asked_at > self._link_lost_at + LINK_DOWN_LIMIT_S:
                self.pending_reset = ResetReason.LINK_LOST
        self.probed_at = asked_at
        if start_time is not None:
            self._start_time, self._start_time_at = start_time, asked_at
