"""What a resumable stream's events pass through on their way to the client."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import msgspec

from kvrouter.router.engines.resume_rules import ResumeRules
from kvrouter.router.pipeline.body_budget import Kept
from kvrouter.router.pipeline.resume.holdback import Holdback
from kvrouter.router.protocol.resume.client_stream import ClientStream
from kvrouter.router.protocol.resume.events import Event
from kvrouter.router.protocol.resume.outcomes import ResumeOutcome
from kvrouter.router.protocol.sse import payloads

_BATCH_EVENTS = 128
BYTES_PER_PIECE = 160
"""About what a piece and its token id take in memory, once they have been read."""


class Tap(ABC):
    """One for each leg that is relayed. It hides the token ids that we asked for."""

    def __init__(self, rules: ResumeRules, has_ids: bool, source: type[ClientStream], kept: Kept) -> None:
        self.holdback = Holdback(source.read)
        self.prompt_ids = b""
        """As a JSON list, if the engine has sent them."""
        self.token_ids: list[int] | None = []
        """Those of the events that have gone out. None if the engine streams none."""
        self.misfit: ResumeOutcome | None = None
        """Why it can pass on no more of the engine's stream."""
        self._rules = rules
        self._kept = kept
        self._has_ids = has_ids
        self._hide_ids: Callable[[bytes], bytes] = rules.without_token_ids if has_ids else bytes

    def take_prompt_ids(self, events: bytes) -> bytes:
        """Call it on the stream's first events. The ids can be a megabyte, so they are not decoded."""
        if not (self._has_ids and (found := self._rules.prompt_ids_start.search(events))):
            return events
        end = events.find(b"]", found.end()) + 1
        self.prompt_ids = events[found.end() : end]
        return events[: found.start()] + self._rules.no_prompt_ids + events[end:]

    @abstractmethod
    def feed(self, events: bytes, needs_holdback: bool, now: float) -> bytes:
        """Takes whole events of the engine's, and returns what the client is to get now."""

    @abstractmethod
    def finish(self, rest: bytes) -> bytes:
        """The engine has completed the reply, in these last bytes. Returns all that the client lacks."""

    def catch_up(self, stream: ClientStream) -> Iterator[None]:
        """Brings `stream` and `token_ids` up to what the client has been sent, in short steps."""
        return iter(())

    def forget(self) -> None:
        """The stream will not be resumed, so nothing more need be kept for that."""
        self.prompt_ids, self.token_ids = b"", None

    def _note_ids(self, event: Event) -> None:
        if self.token_ids is not None and event.token_ids:
            self.token_ids += event.token_ids
        elif event.pieces:
            self.token_ids = None


class Recorder(Tap):
    """The tap of a stream's first leg. Most never break, so it keeps their bytes unread."""

    def __init__(self, rules: ResumeRules, has_ids: bool, source: type[ClientStream], kept: Kept) -> None:
        super().__init__(rules, has_ids, source, kept)
        self._recent: list[bytes] = []
        self._compressed: list[bytes] = []
        """Events differ in little but their token, so they shrink to about a twentieth."""

    def feed(self, events: bytes, needs_holdback: bool, now: float) -> bytes:
        if needs_holdback or self.holdback.held:
            events = self.holdback.feed(events, now)
        recent = self._recent
        recent.append(events)
        if len(recent) == _BATCH_EVENTS:
            self._compress()
        return self._hide_ids(events)

    def finish(self, rest: bytes) -> bytes:
        return self._hide_ids(self.holdback.give_up() + rest)

    def catch_up(self, stream: ClientStream) -> Iterator[None]:
        self._compress()
        while self._compressed:
            for payload in payloads(zlib.decompress(self._compressed.pop(0))):
                self._note_ids(stream.follow(msgspec.json.decode(payload)))
                self._kept.grow(BYTES_PER_PIECE)
                yield

    def forget(self) -> None:
        super().forget()
        self._compressed.clear()

    def _compress(self) -> None:
        if self._kept.is_held:
            self._compressed.append(batch := zlib.compress(b"".join(self._recent), 1))
            self._kept.grow(len(batch))
        self._recent.clear()
