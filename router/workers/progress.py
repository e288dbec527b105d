"""Tracks the replies that a rank has open, and when it last showed any work. No I/O here."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvrouter.router.http.connection import Response


@dataclass(eq=False, slots=True)
class OpenReply:
    response: Response
    heard_at: float
    """When the request was sent, and later when output last came. SSE comments do not count."""
    prefill_s: float
    """How long its prefill should take."""
    can_move: Callable[[], bool]
    """Whether a rank that is not under suspicion would take the request if it failed here."""
    is_leased: bool = False
    """Its KV waits on a prefill worker, which frees it unless this rank keeps renewing the lease."""


class ProgressTracker:
    def __init__(self) -> None:
        self.waiting: set[OpenReply] = set()
        """Replies with no output yet."""
        self.flowing: set[OpenReply] = set()
        self.progress_at = -math.inf
        self._expected_since: float | None = None
        self._counters: object = None

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.flowing)

    @property
    def is_expected(self) -> bool:
        """Whether we wait for it to show work. A client that gives up does not end that wait."""
        return self._expected_since is not None

    def silence_s(self, now: float) -> float:
        return 0.0 if self._expected_since is None else now - max(self._expected_since, self.progress_at)

    def expect(self, since: float) -> None:
        if self._expected_since is None:
            self._expected_since = since

    def expect_nothing(self) -> None:
        self._expected_since = None

    def opened(self, reply: OpenReply) -> None:
        self.waiting.add(reply)
        self.expect(reply.heard_at)

    def output_began(self, reply: OpenReply, now: float) -> None:
        self.waiting.remove(reply)
        self.flowing.add(reply)
        self.progress_at = reply.heard_at = now

    def closed(self, reply: OpenReply) -> None:
        if reply in self.flowing:
            self.flowing.remove(reply)
            was_answered = reply.response.has_ended
        else:
            was_answered = reply in self.waiting and reply.response.status >= 400
            self.waiting.discard(reply)
        if was_answered and self.is_idle:
            self._expected_since = None

    def progressed(self, now: float) -> None:
        self.progress_at = now
        if self.is_idle:
            self._expected_since = None

    def observe(self, counters: object, now: float) -> None:
        """`counters` is anything that changes only when the engine does some work."""
        if self._counters is not None and counters != self._counters:
            self.progressed(now)
        self._counters = counters

    def discount(self, seconds: float, now: float) -> None:
        """The router itself was stalled for so long, which is not the rank's silence."""
        if self._expected_since is not None and seconds > 0:
            self._expected_since = min(now, now - self.silence_s(now) + seconds)
            for reply in self.flowing:
                reply.heard_at = min(now, reply.heard_at + seconds)
