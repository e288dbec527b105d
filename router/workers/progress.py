"""Tracks the requests in flight on a rank, and when the rank last made progress."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from kvrouter.router.http.connection import Response
from kvrouter.router.http.errors import UpstreamError


@dataclass(eq=False, slots=True)
class OpenReply:
    response: Response
    heard_at: float
    """When the request was sent, and later when output last came. SSE comments do not count."""
    prefill_s: float
    """How long the request's prefill should take."""
    can_move: Callable[[], bool]
    """Whether the request could be retried on a rank that is not suspect."""
    is_leased: bool = False
    """The request's KV is held by a prefill worker, which frees it unless this rank renews the lease."""
    move: Callable[[UpstreamError], None] | None = None
    """Asks a stream that has begun to go on elsewhere, for this cause. One that cannot keeps running."""


class ProgressTracker:
    def __init__(self) -> None:
        self.waiting: set[OpenReply] = set()
        """Replies with no output yet."""
        self.streaming: set[OpenReply] = set()
        """Replies whose output has begun."""
        self.progress_at = -math.inf
        self._expected_since: float | None = None
        self._counters: object = None

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.streaming)

    @property
    def is_expected(self) -> bool:
        """Whether the rank is expected to make progress. A client that gives up does not change that."""
        return self._expected_since is not None

    def silence_s(self, now: float) -> float:
        """How long progress has been expected and not seen."""
        return 0.0 if self._expected_since is None else now - max(self._expected_since, self.progress_at)

    def has_reply_silent_since(self, since: float) -> bool:
        return any(reply.heard_at < since for reply in chain(self.waiting, self.streaming))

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
        self.streaming.add(reply)
        self.progress_at = reply.heard_at = now

    def closed(self, reply: OpenReply) -> None:
        if reply in self.streaming:
            self.streaming.remove(reply)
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

    def discount_router_stall(self, seconds: float, now: float) -> None:
        """Time for which the router's own event loop was stalled does not count as the rank's silence."""
        if self._expected_since is not None and seconds > 0:
            self._expected_since = min(now, now - self.silence_s(now) + seconds)
            for reply in self.streaming:
                reply.heard_at = min(now, reply.heard_at + seconds)
