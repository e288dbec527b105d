"""The reasons of `handoff_fallbacks_total`. The values are public, and the manual explains each."""

from enum import StrEnum, auto


class HandoffFallback(StrEnum):
    # One worker of a split fleet served the whole request.
    CACHED_ON_DECODE = auto()
    DECODE_CACHES_FULL = auto()
    DECODE_BUSY = auto()
    NO_PREFILL_WORKER = auto()
    NO_DECODE_WORKER = auto()
    CANNOT_SPLIT = auto()
    NO_HANDOFF_DATA = auto()
    # KV stayed on a worker, or an extra request was needed to free it.
    STRANDED_BLOCKS = auto()
    PINNED_BLOCKS = auto()
    SEPARATE_FETCH = auto()
    # The client's reply lacks a field that one engine alone would have filled.
    USAGE_UNMEASURED = auto()
    ROUTED_EXPERTS_LOST = auto()
    # Decode began before prefill had announced the end of the transfer.
    NOTICE_TIMEOUT = auto()
    NOTICE_STORE_DOWN = auto()
    NOTICE_UNHEARD = auto()
