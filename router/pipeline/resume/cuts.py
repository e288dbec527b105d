"""Finds the token after which a reply can go on, by laying the delivered text over the generated tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import NamedTuple

from kvrouter.router.protocol.resume.events import PROSE, Kind, Piece
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome
from kvrouter.router.tokenize.local import THINK_END, THINK_START, LocalTokenizer

CONTEXT_TOKENS = 8
"""Enough of what precedes a token to decode it as the engine does."""
# The only markup that may lie between pieces. From any other, we could not tell the state of the parser.
_MARKUP_BEFORE = {
    Kind.REASONING: re.compile(rf"(\s*{THINK_START})?"),
    Kind.TEXT: re.compile(rf"(\s*{THINK_START})?(\s*{THINK_END})?"),
}
_MAX_TRIMMED_SPACE = 16
_MAX_TOKENS_BACK = 32
_LAST_WORD = re.compile(r"\s*\S{0,12}\s*\Z")
_NO_MARKUP = re.compile(r"[\w .,]*")


@dataclass(frozen=True)
class Cut:
    token_ids: Sequence[int]
    """The generated tokens that the new engine is given. With none, it begins again."""
    overlap: list[Piece]
    """Output that the client has and the new engine must repeat."""
    kind: Kind | None = None
    """Whether the cut lies in reasoning or in text."""
    lead: Piece | None = None
    """Text of those tokens that the old engine was holding back, in case it began a stop string."""
    has_reasoning: bool = False


class _Span(NamedTuple):
    run: Piece
    start: int
    end: int


def runs_of(pieces: Iterable[Piece]) -> list[Piece]:
    """Joins neighbours of one kind."""
    runs = []
    for kind, group in groupby(pieces, lambda piece: piece.kind):
        run = list(group)
        runs += (
            run if kind is Kind.CALL else [Piece(kind, "".join(each.text for each in run), run[-1].detail)]
        )
    return runs


def as_generated(runs: list[Piece], prompt_end: str) -> str:
    """The text before the first call as the model wrote it, for an engine that streams no token ids."""
    match [(run.kind, run.text) for run in takewhile(lambda run: run.kind in PROSE, runs)]:
        case []:
            return ""
        case [(Kind.TEXT, text)]:
            return text
        case [(Kind.REASONING, thought), *rest] if len(rest) < 2:
            start = "" if prompt_end.rstrip().endswith(THINK_START) else THINK_START
            return start + thought + "".join(THINK_END + text for _, text in rest)
    raise NotResumableError(ResumeOutcome.PARSER_STATE)


class Alignment:
    """Call `align` first. A cut keeps at most `max_tokens` tokens, and splits none of the `stops`."""

    def __init__(
        self, runs: list[Piece], token_ids: Sequence[int], stops: list[str], max_tokens: int
    ) -> None:
        self._runs = runs
        self._token_ids = token_ids
        self._stops = stops
        self._max_tokens = min(max_tokens, len(token_ids))
        self._text = ""
        self._lengths = [0]
        """The length of the text after each number of tokens. It stands still inside a character."""
        self._spans: list[_Span] = []

    def align(self, tokenizer: LocalTokenizer, prompt: Sequence[int], hides_special: bool) -> Iterator[None]:
        """Raises NotResumableError unless the tokens are the delivered text and markup that we know."""
        texts = []
        for text in tokenizer.texts_of(self._token_ids, prompt[-CONTEXT_TOKENS:], hides_special):
            texts.append(text)
            self._lengths.append(self._lengths[-1] + len(text))
            yield
        self._text = "".join(texts)
        for run in takewhile(lambda run: run.kind in PROSE, self._runs):
            if run.kind is Kind.REASONING and tokenizer.think_end is None:
                raise NotResumableError(ResumeOutcome.PARSER_STATE)
            start = self._find(run)
            self._spans.append(_Span(run, start, start + len(run.text)))

    def _find(self, run: Piece) -> int:
        after = self._end
        markup = _MARKUP_BEFORE[run.kind].match(self._text, after)
        for start in (markup.end() if markup else after, after):  # Without a parser, markup is text.
            at = self._text.find(run.text, start, start + _MAX_TRIMMED_SPACE + len(run.text))
            if at >= 0 and not self._text[start:at].strip():
                return at
        raise NotResumableError(ResumeOutcome.PARSER_STATE)

    @property
    def _end(self) -> int:
        """Where the delivered text ends."""
        return self._spans[-1].end if self._spans else 0

    def explains(self, pieces: Iterable[Piece]) -> bool:
        """Whether tokens that we made from the text are likely the engine's own: no delta ends inside one."""
        if len(self._spans) > 1 and not self._spans[0].run.text[-1].isspace():
            return False  # The parser may have trimmed the end of the reasoning.
        boundaries = set(self._lengths)
        for span, (_, run) in zip(self._spans, groupby(pieces, lambda piece: piece.kind), strict=False):
            at = span.start
            if not all((at := at + len(piece.text)) in boundaries for piece in run):
                return False
        return True

    def at_end(self) -> Cut:
        """The cut that leaves the least to repeat."""
        count = bisect_left(self._lengths, self._end)
        # A token without text may be markup. With a call, the text after the end is markup too.
        while 0 < count <= self._max_tokens and self._has_text(count):
            lead = self._text[self._end : self._lengths[count]]
            if lead and (len(self._spans) < len(self._runs) or not _NO_MARKUP.fullmatch(lead)):
                break
            if self._is_clean(count):
                return self._cut(count)
            count += 1
        return self._at_or_before(self._end)

    def before_last_word(self) -> Cut:
        word = _LAST_WORD.search(self._text, max(0, self._end - 2 * _MAX_TRIMMED_SPACE), self._end)
        return self._at_or_before(word.start() if word else 0)

    def _at_or_before(self, position: int) -> Cut:
        last = min(bisect_right(self._lengths, position) - 1, self._max_tokens)
        while last and not self._has_text(last):
            last -= 1
        for count in range(last, max(0, last - _MAX_TOKENS_BACK), -1):
            is_in_run = any(span.start < self._lengths[count] <= span.end for span in self._spans)
            if is_in_run and self._has_text(count) and self._is_clean(count):
                return self._cut(count)
        return Cut((), self._runs)

    def _has_text(self, count: int) -> bool:
        """From inside a character, vLLM's detokenizer would return the whole prompt as output."""
        length = self._lengths[count]
        return length > self._lengths[count - 1] and self._text[length - 1] != "\ufffd"

    def _is_clean(self, count: int) -> bool:
        """An engine looks for stop strings only in its own output, so none may begin before the cut."""
        length = self._lengths[count]
        return not any(
            stop.startswith(self._text[at:length])
            for stop in self._stops
            for at in range(max(0, length - len(stop) + 1), length)
            if self._text[at] == stop[0]
        )

    def _cut(self, count: int) -> Cut:
        length, spans = self._lengths[count], self._spans
        rests = [Piece(run.kind, self._text[max(start, length) : end]) for run, start, end in spans]
        run = next(span.run for span in reversed(spans) if span.start < length)
        lead = self._text[self._end : length]
        return Cut(
            self._token_ids[:count],
            [rest for rest in rests if rest.text] + self._runs[len(spans) :],
            run.kind,
            Piece(run.kind, lead, run.detail) if lead else None,
            spans[0].run.kind is Kind.REASONING,
        )
