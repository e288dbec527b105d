"""Tokenizes a rendered chat turn by turn, and caches the tokens of turns that are repeated.

A tokenizer first cuts its input at added tokens, and then treats each piece by itself. So cutting just
before such a token changes nothing, provided that the token is matched wherever its text appears.
"""

import sys
import threading
from array import array
from collections import OrderedDict

from tokenizers import CompiledTokenizer

from kvrouter.events.types import pack_tokens
from kvrouter.router.engines.prompts.template import ChatTemplate

MAX_BYTES = 32 * 1024 * 1024
_ENTRY_BYTES = 160  # The overhead of a dict entry and a bytes object.
_MAX_CUTS = 1024
_SEEN_SLOTS = 2**16


def can_cut_before(marker: str, tokenizer: CompiledTokenizer) -> bool:
    """Whether tokenizing the text before and from this added token separately gives the same ids."""
    added = {token.content: (number, token) for number, token in tokenizer.added_tokens.items()}
    number, token = added[marker]
    # For a `single_word` token just before the cut, a bracket and the end of the text are both word ends.
    if token.normalized or token.lstrip or token.single_word or marker[0] not in "<[":
        return False
    starts = tuple(marker[:length] for length in range(1, len(marker)))
    if any(other.endswith(starts) or (marker in other and other != marker) for other in added):
        return False  # Another added token could span the cut.
    return tokenizer.encode(marker, add_special_tokens=False).ids == [number]


def turn_marker(template: ChatTemplate, tokenizer: CompiledTokenizer) -> str | None:
    """The last added token before a user's message at which it is safe to cut, such as `<|im_start|>`."""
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
    """An LRU cache, which the event loop and the tokenizing threads share."""

    def __init__(self, tokenizer: CompiledTokenizer, marker: str, max_bytes: int = MAX_BYTES) -> None:
        self.held_bytes = 0
        self._tokenizer = tokenizer
        self._marker = marker
        self._max_bytes = max_bytes
        self._turns: OrderedDict[str, bytes] = OrderedDict()
        self._seen = array("q", bytes(8 * _SEEN_SLOTS))
        """The hashes of turns seen once. A turn is cached at its second use, so one-offs evict nothing."""
        self._lock = threading.Lock()

    def encode(self, text: str) -> bytes:
        """The packed ids of `text`, without the special tokens that a tokenizer may put around it."""
        opening, *turns = text.split(self._marker, _MAX_CUTS)
        pieces = [self._marker + turn for turn in turns]
        return b"".join(map(self._encode_turn, [opening, *pieces] if opening else pieces))

    def _encode_turn(self, text: str) -> bytes:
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
            # One huge turn must not evict all the others.
            if size <= self._max_bytes // 4 and text not in self._turns:
                self._turns[text] = tokens
                self.held_bytes += size
                while self.held_bytes > self._max_bytes:
                    self.held_bytes -= _size(*self._turns.popitem(last=False))
        return tokens


def _size(text: str, tokens: bytes) -> int:
    return sys.getsizeof(text) + len(tokens) + _ENTRY_BYTES
