"""Whether a rank that owes us replies is getting anywhere. No I/O here."""

from router.proxy.connection import Response


class Pulse:
    def __init__(self) -> None:
        self.waiting: dict[Response, float] = {}
        """Replies that have shown no output yet, each with the time that its prefill should take."""
        self.flowing: set[Response] = set()
        self.silent_since: float | None = None
        """None if it owes nothing. A client that gives up does not end the silence."""
        self._signs: object = None

    def opened(self, response: Response, prefill_s: float, now: float) -> None:
        self.waiting[response] = prefill_s
        self.expect(now)

    def expect(self, now: float) -> None:
        """A request now depends on the rank."""
        if self.silent_since is None:
            self.silent_since = now

    def output_began(self, response: Response, now: float) -> None:
        del self.waiting[response]
        self.flowing.add(response)
        self.silent_since = now

    def closed(self, response: Response) -> None:
        if response in self.flowing:
            self.flowing.remove(response)
            self.silent_since = max(response.heard_at, self.silent_since or 0)
            if response.has_ended and self.is_idle:
                self.silent_since = None
        elif self.waiting.pop(response, None) is not None and response.status >= 400 and self.is_idle:
            self.silent_since = None

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.flowing)

    def progressed(self, at: float) -> None:
        self.silent_since = None if self.is_idle else max(at, self.silent_since or at)

    def excuse(self, seconds: float, now: float) -> None:
        """We were not listening for so long."""
        if self.silent_since is not None:
            self.silent_since = min(now, self.silent_since + seconds)
        for response in self.flowing:
            response.heard_at = min(now, response.heard_at + seconds)

    def take_signs(self, signs: object, now: float) -> None:
        """`signs` is whatever changes only when the engine does some work."""
        if self._signs is not None and signs != self._signs:
            self.progressed(now)
        self._signs = signs
        for response in self.flowing:
            self.progressed(response.heard_at)
