"""Counts where each prompt's tokens came from, and the reason for each fallback."""

from collections import Counter
from enum import StrEnum, auto


class TokenSource(StrEnum):
    CLIENT = auto()
    """The request held token ids."""
    LOCAL = auto()
    WORKER = auto()
    NONE = auto()


class TokenizeFallback(StrEnum):
    WORKER = auto()
    """A worker tokenized the prompt."""
    APPROXIMATE = auto()
    """The router's tokens were used, though the engine is known to give others."""
    LOAD_ONLY = auto()
    """The request was routed without tokens."""


class TokenizeReason(StrEnum):
    # Why the router did not tokenize a prompt itself
    NO_LOCAL_TOKENIZER = auto()
    NO_CHAT_TEMPLATE = auto()
    DISAGREEMENT = auto()
    CONVERSION = auto()
    REQUEST_TEMPLATE = auto()
    LOCAL_ERROR = auto()
    LOCAL_BUSY = auto()
    MEDIA = auto()
    # Why a worker did not
    WORKER_UNREACHABLE = auto()
    WORKER_REFUSED = auto()
    WORKER_BUSY = auto()
    NOT_OFFERED = auto()
    # What was wrong with the request
    UNREADABLE_REQUEST = auto()
    TRUNCATED_PROMPT = auto()
    TOO_LARGE = auto()


class TokenizeCounters:
    def __init__(self) -> None:
        self.sources: Counter[TokenSource] = Counter()
        self.fallbacks: Counter[tuple[TokenizeFallback, TokenizeReason]] = Counter()

    def asked_worker(self, reason: TokenizeReason) -> None:
        self.sources[TokenSource.WORKER] += 1
        self.fallbacks[TokenizeFallback.WORKER, reason] += 1

    def got_no_tokens(self, reason: TokenizeReason) -> None:
        self.sources[TokenSource.NONE] += 1
        self.fallbacks[TokenizeFallback.LOAD_ONLY, reason] += 1
