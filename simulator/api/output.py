"""An engine's front end for one choice: tokens become text, stop strings end it, and parsers sort it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.http.body import Body
from kvrouter.simulator.tokenizer import END_TOKEN, MARKUP, decode, decode_stream, encode

Part = Literal["reasoning", "text", "name", "arguments"]
Piece = tuple[Part, str]

_THINK, _THINK_END, _CALL, _CALL_END = MARKUP
# In each part of a reply, the markers that lead to another.
_TRANSITIONS: dict[Part, dict[str, Part]] = {
    "text": {_THINK: "reasoning", _CALL: "name"},
    "reasoning": {_THINK_END: "text"},
    "name": {" ": "arguments"},
    "arguments": {_CALL_END: "text"},
}
_MARKERS = {part: re.compile("|".join(markers)) for part, markers in _TRANSITIONS.items()}
_MAX_CHARACTER_TOKENS = 4


@dataclass(slots=True)
class Step:
    """What one token has added. It may be nothing but the token."""

    token: int
    is_first: bool
    pieces: list[Piece] = field(default_factory=list)


class Output:
    def __init__(self, sequence: Sequence, body: Body, kind: str) -> None:
        self.sequence = sequence
        self.tokens: list[int] = []
        self.pieces: list[Piece] = []
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._is_vllm = kind == "vllm"
        self._ignores_eos = body.ignore_eos
        self._stops = [
            stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop or ()) if stop
        ]
        self._parser = _Parser(sequence.prompt.tokens) if body.messages is not None else None
        self._decoder = decode_stream()
        self._unsent = ""

    @property
    def calls(self) -> int:
        return sum(part == "name" for part, _ in self.pieces)

    @property
    def reasoning_tokens(self) -> int | None:
        """None if this model does not seem to reason.

        Both engines count until the reply closes its reasoning, even if the prompt has closed it already.
        SGLang includes the markers.
        """
        start, end = encode(_THINK + _THINK_END)
        if self._parser is None or not (start in self.tokens or start in self.sequence.prompt.tokens):
            return None
        counted = self.tokens[: self.tokens.index(end) + 1] if end in self.tokens else self.tokens
        return sum(token not in (start, end) for token in counted) if self._is_vllm else len(counted)

    def text_of(self, wanted: Part) -> str:
        return "".join(text for part, text in self.pieces if part == wanted)

    def advance(self, aborts: bool = False) -> Step:
        """Takes the sequence's next token."""
        token = self.sequence.tokens[len(self.sequence.prompt.tokens) + len(self.tokens)]
        step = Step(token, is_first=not self.tokens)
        self.tokens.append(token)
        self._unsent += self._text_of(step)
        if token == END_TOKEN and not self._ignores_eos:
            self.finish_reason = "stop"
        elif found := [(self._unsent.index(stop), stop) for stop in self._stops if stop in self._unsent]:
            at, self.stop_string = min(found)
            self.finish_reason, self._unsent = "stop", self._unsent[:at]
        elif len(self.tokens) == self.sequence.max_tokens:
            self.finish_reason = "length"
        elif aborts:
            self.finish_reason = "abort"
        ready = self._ready_length() if self._stops and not self.finish_reason else len(self._unsent)
        text, self._unsent = self._unsent[:ready], self._unsent[ready:]
        if self._parser:
            step.pieces += self._parser.feed(text, is_last=bool(self.finish_reason))
        elif text:
            step.pieces.append(("text", text))
        self.pieces += step.pieces
        return step

    def _text_of(self, step: Step) -> str:
        prompt = self.sequence.prompt.tokens
        if step.is_first and self._is_vllm and _completes_character(prompt, step.token):
            return decode([*prompt, step.token])  # vLLM's detokenizer takes all of it for output.
        return self._decoder.step(step.token) or ""

    def _ready_length(self) -> int:
        """vLLM always lags by the longest stop string. SGLang sends nothing while one may have begun."""
        if self._is_vllm:
            return max(0, len(self._unsent) - max(map(len, self._stops)) + 1)
        return 0 if any(_partial_length(self._unsent, stop) for stop in self._stops) else len(self._unsent)


def _completes_character(prompt: list[int], token: int) -> bool:
    tail = prompt[-_MAX_CHARACTER_TOKENS:]
    return decode([token]).startswith("\ufffd") and decode(tail).endswith("\ufffd")


def _partial_length(text: str, marker: str) -> int:
    """The length of the longest end of `text` with which `marker` begins."""
    return next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)


class _Parser:
    """As on real engines, reasoning that the prompt has opened goes on, but a tool call is not taken up."""

    def __init__(self, prompt: list[int]) -> None:
        start, end = encode(_THINK + _THINK_END)
        last = next((token for token in reversed(prompt) if token in (start, end, END_TOKEN)), None)
        self.part: Part = "reasoning" if last == start else "text"
        self._unparsed = ""

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        text = self._unparsed + text
        while marker := _MARKERS[self.part].search(text):
            if marker.start():
                yield self.part, text[: marker.start()]
            self.part, text = _TRANSITIONS[self.part][marker[0]], text[marker.end() :]
        ready = len(text)
        if self.part == "name":
            ready = 0
        elif "<" in text and not is_last:
            ready -= max(_partial_length(text, each) for each in _TRANSITIONS[self.part])
        self._unparsed = text[ready:]
        if ready:
            yield self.part, text[:ready]


def blocks_of(pieces: list[Piece]) -> list[tuple[Part, str, str]]:
    """Each run of reasoning or text, and each call: its first part, the tool's name if any, and its text."""
    blocks: list[tuple[Part, str, list[str]]] = []
    for part, text in pieces:
        if part == "name":
            blocks.append((part, text, []))
        elif blocks and part in (blocks[-1][0], "arguments"):
            blocks[-1][2].append(text)
        else:
            blocks.append((part, "", [text]))
    return [(part, name, "".join(texts)) for part, name, texts in blocks]
