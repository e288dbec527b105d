"""Encodes a rendered chat turn by turn, and remembers the turns that come again.

A tokenizer first cuts its input at added tokens, and then treats each piece by itself. So cutting just
before such a token changes nothing, provided that the token is matched wherever its text stands.
"""

import sys
import threading
from array import array
from collections import OrderedDict

from tokenizers import CompiledTokenizer

from kvrouter.events.types import pack_tokens
from kvrouter.router.tokenize.template import ChatTemplate

MAX_BYTES = 32 * 1024 * 1024
_ENTRY_BYTES = 160  # The table's own share, and the header of the tokens.
_MAX_CUTS = 1024
_SEEN_SLOTS = 2**16


def can_cut_before(marker: str, tokenizer: CompiledTokenizer) -> bool:
    added = {token.content: (number, token) for number, token in tokenizer.added_tokens.items()}
    number, token = added[marker]
    # A bracket ends a word as the end of the text does, which matters to a whole-word token before it.
    if token.normalized or token.lstrip or token.single_word or marker[0] not in "<[":
        return False
    starts = tuple(marker[:length] for length in range(1, len(marker)))
    if any(other.endswith(starts) or (marker in other and other != marker) for other in added):
        return False  # Another match could reach across the cut.
    return tokenizer.encode(marker, add_special_tokens=False).ids == [number]


def turn_marker(template: ChatTemplate, tokenizer: CompiledTokenizer) -> str | None:
    """The added token nearest before a user's words at which it is safe to cut."""
    turns = [("user", "a"), ("assistant", "(answer)"), ("user", "(question)")]
    messages = [{"role": role, "content": text} for role, text in turns]
    try:
        text = template.render({"messages": messages, "add_generation_prompt": True})
    except Exception:  # noqa: BLE001 - a template can raise anything
        return None
    between = text.partition("(answer)")[2].partition("(question)")[0]
    found = [token.content for token in tokenizer.added_tokens.values() if token.content in between]
    nearest_first = sorted(found, key=between.rfind, reverse=True)
    return next((marker for marker in nearest_first if can_cut_before(marker, tokenizer)), None)


class TurnCache:
    """Least recently used turns go first. The event loop and the tokenizing threads share it."""

    def __init__(self, tokenizer: CompiledTokenizer, marker: str, max_bytes: int = MAX_BYTES) -> None:
        self.held_bytes = 0
        self._tokenizer = tokenizer
        self._marker = marker
        self._max_bytes = max_bytes
        self._turns: OrderedDict[str, bytes] = OrderedDict()
        self._seen = array("q", bytes(8 * _SEEN_SLOTS))
        """The hashes of turns that have come once. Those that never return would only push out the rest."""
        self._lock = threading.Lock()

    def encode(self, text: str) -> bytes:
        """The packed ids of `text`, without the special tokens that a tokenizer may put around it."""
        opening, *turns = text.split(self._marker, _MAX_CUTS)
        pieces = [self._marker + turn for turn in turns]
        return b"".join(map(self._piece, [opening, *pieces] if opening else pieces))

    def _piece(self, text: str) -> bytes:
        with self._lock:
            tokens = self._turns.get(text)
            if tokens is not None:
                self._turns.move_to_end(text)
                return tokens
        tokens = pack_tokens(self._tokenizer.encode(text, add_special_tokens=False).ids)
        slot = hash(text) % _SEEN_SLOTS
        if self._seen[slot] != hash(text):
            self._seen[slot] = hash(text)
            return tokens
        size = _size(text, tokens)
        with self._lock:
            # One giant must not push out all the rest.
            if size <= self._max_bytes // 4 and text not in self._turns:
                self._turns[text] = tokens
                self.held_bytes += size
                while self.held_bytes > self._max_bytes:
                    self.held_bytes -= _size(*self._turns.popitem(last=False))
        return tokens


def _size(text: str, tokens: bytes) -> int:
    return sys.getsizeof(text) + len(tokens) + _ENTRY_BYTES
