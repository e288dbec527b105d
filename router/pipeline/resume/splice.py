"""Joins a new engine's stream to what the client already has."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from kvrouter.router.engines.resume_rules import ResumeRules
from kvrouter.router.handoff.exchange import Request
from kvrouter.router.pipeline.body_budget import Kept
from kvrouter.router.pipeline.resume.cuts import CONTEXT_TOKENS, Cut
from kvrouter.router.pipeline.resume.holdback import MALFORMED
from kvrouter.router.pipeline.resume.taps import BYTES_PER_PIECE, Tap
from kvrouter.router.protocol.resume.client_stream import ClientStream
from kvrouter.router.protocol.resume.events import PROSE, Event, Json, Kind, Piece
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome
from kvrouter.router.protocol.sse import payloads
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.tokenize.local import LocalTokenizer


@dataclass(frozen=True)
class Continuation:
    """A request that makes another engine produce the rest of a reply."""

    request: Request
    shape: RequestShape
    cut: Cut
    prompt_tokens: int | None = None
    """The length that its prompt must have. None if it is the client's own request again."""
    tokenizer: LocalTokenizer | None = None
    wants_running_usage: bool = False
    """The client asked for usage in each event. We may ask for it too, to learn the prompt's length."""


class Splice(Tap):
    """Until it has returned bytes, it has changed nothing, and raises NotResumableError at a misfit."""

    def __init__(
        self, continuation: Continuation, stream: ClientStream, rules: ResumeRules, has_ids: bool, kept: Kept
    ) -> None:
        source = continuation.request.api.client_stream
        assert source is not None
        super().__init__(rules, has_ids, source, kept)
        self.cut = cut = continuation.cut
        self.token_ids = list(cut.token_ids)
        self._continuation = continuation
        self._stream = stream
        self._read = source.read
        self._overlap = deque(cut.overlap)
        self._is_first_piece = not cut.overlap
        self._is_prompt_checked = continuation.prompt_tokens is None
        self._waiting: list[Event] = []
        """Events that open or end the stream, and wait for the takeover."""
        self._finish: Event | None = None
        self._usage: Json | None = None
        self._has_written = self._has_ended = False

    def take_prompt_ids(self, events: bytes) -> bytes:
        events = super().take_prompt_ids(events)
        if self.prompt_ids:
            self._check_prompt(self.prompt_ids.count(b",") + 1)
            self.prompt_ids = b""
        return events

    def feed(self, events: bytes, needs_holdback: bool, now: float) -> bytes:
        if needs_holdback or self.holdback.held:
            events = self.holdback.feed(events, now)
        return self._rewrite(events, is_last=False)

    def finish(self, rest: bytes) -> bytes:
        return self._rewrite(self.holdback.give_up() + rest, is_last=True)

    def _rewrite(self, events: bytes, is_last: bool) -> bytes:
        if self._has_ended or self.misfit:
            return b""
        written = bytearray()
        try:
            for each in self._rewritten(events, is_last):
                written += each
                self._has_written = True
        except (NotResumableError, *MALFORMED) as error:
            self.misfit = error.outcome if isinstance(error, NotResumableError) else ResumeOutcome.UNSUPPORTED
            if not self._has_written:
                raise NotResumableError(self.misfit) from None
        return self._hide_ids(bytes(written))

    def _rewritten(self, events: bytes, is_last: bool) -> Iterator[bytes]:
        for payload in payloads(events):
            if payload.strip() != b"[DONE]":
                event = self._fitted(self._read(msgspec.json.decode(payload)))
                if self._has_written:
                    yield from self._write(event)
                elif event.pieces:
                    if not self._is_prompt_checked:
                        raise NotResumableError(ResumeOutcome.PROMPT_MISMATCH)
                    yield from self._take_over(event, *self._waiting, event)
                elif event.is_opening or self._finish:
                    self._waiting.append(event)
        if is_last:
            self._has_ended = True
            is_native = self._read is type(self._stream).read
            if self._finish is None or not (is_native or self._usage):
                raise NotResumableError(ResumeOutcome.UNSUPPORTED)
            if not self._has_written:  # Nothing was missing but the ending.
                yield from self._take_over(self._finish, *self._waiting)
            yield from self._stream.end(self._finish, None if is_native else self._usage)

    def _take_over(self, first_news: Event, *events: Event) -> Iterator[bytes]:
        if self._overlap:
            raise NotResumableError(ResumeOutcome.DIVERGED)
        if self.cut.lead:
            first_news.pieces.insert(0, self.cut.lead)
        self._waiting = []
        for event in events:
            yield from self._write(event)

    def _write(self, event: Event) -> Iterator[bytes]:
        self._kept.grow(BYTES_PER_PIECE * len(event.pieces))
        return self._stream.write(event)

    def _fitted(self, event: Event) -> Event:
        """Checks the event, and leaves in it only what the client lacks."""
        self._note_ids(event)
        if event.prompt_tokens:
            self._check_prompt(event.prompt_tokens)
        if event.finish_reason:
            self._finish = event
        if event.pieces and self._is_first_piece:
            self._is_first_piece = False
            self._check_parser(event.pieces[0])
        event.pieces = [new for piece in event.pieces if (new := self._beyond_overlap(piece))]
        self._fit_usage(event.fields)
        return event

    def _check_prompt(self, tokens: int) -> None:
        if self._continuation.prompt_tokens not in (None, tokens):
            raise NotResumableError(ResumeOutcome.PROMPT_MISMATCH)
        self._is_prompt_checked = True

    def _check_parser(self, first: Piece) -> None:
        """With no overlap to show it, check that the engine's parser took up where the old one stood."""
        cut, tokenizer = self.cut, self._continuation.tokenizer
        if tokenizer is None or first.kind not in PROSE:
            return
        if self.token_ids is None:
            is_right = first.kind in (cut.kind, Kind.TEXT)
        elif first.kind is cut.kind:
            texts = tokenizer.texts_of(
                self.token_ids[len(cut.token_ids) :], cut.token_ids[-CONTEXT_TOKENS:], True
            )
            is_right = "".join(texts).startswith(first.text)
        else:
            is_right = first.kind is Kind.TEXT and tokenizer.think_end in self.token_ids[len(cut.token_ids) :]
        if not is_right:
            raise NotResumableError(ResumeOutcome.PARSER_STATE)

    def _beyond_overlap(self, piece: Piece) -> Piece | None:
        if not self._overlap:
            return piece
        expected = self._overlap.popleft()
        shared = min(len(piece.text), len(expected.text)) if piece.kind is not Kind.CALL else None
        if piece.kind is not expected.kind or piece.text[:shared] != expected.text[:shared]:
            raise NotResumableError(ResumeOutcome.DIVERGED)
        if len(piece.text) < len(expected.text):
            self._overlap.appendleft(Piece(expected.kind, expected.text[shared:]))
        if len(piece.text) <= len(expected.text):
            return None
        return self._beyond_overlap(Piece(piece.kind, piece.text[shared:], piece.detail))

    def _fit_usage(self, fields: Json) -> None:
        """The tokens before the cut were part of this engine's prompt, but are part of the client's reply."""
        if not (self.cut.token_ids and (usage := fields.get("usage"))):
            return
        if fields.get("choices") and not self._continuation.wants_running_usage:
            del fields["usage"]
            return
        usage["prompt_tokens"] -= len(self.cut.token_ids)
        usage["completion_tokens"] += len(self.cut.token_ids)
        for figures in (usage, usage.get("completion_tokens_details") or {}):
            if self.cut.has_reasoning and figures.get("reasoning_tokens") is not None:
                figures["reasoning_tokens"] = self._reasoning_tokens(figures["reasoning_tokens"])
        left, details = usage["prompt_tokens"], usage.get("prompt_tokens_details") or {}
        for name in ("cached_tokens", "created_cache_tokens", "cache_write_tokens"):
            if details.get(name):
                details[name] = min(details[name], left)
                left -= details[name] if name == "cached_tokens" else 0
        self._usage = usage

    def _reasoning_tokens(self, reported: int) -> int:
        """An engine whose prompt has closed the reasoning counts its answer as reasoning, so we count."""
        ids, tokenizer = self.token_ids or self.cut.token_ids, self._continuation.tokenizer
        assert tokenizer is not None
        has_markers = self._rules.counts_markers_as_reasoning
        start = (
            ids.index(tokenizer.think_start) + 1 if tokenizer.think_start in ids and not has_markers else 0
        )
        if tokenizer.think_end in ids:
            return ids.index(tokenizer.think_end) + has_markers - start
        return len(self.cut.token_ids) - start + reported
