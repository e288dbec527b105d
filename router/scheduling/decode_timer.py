"""Follows what a rank decodes over time, so that a stream's token gaps can be set against it."""

from typing import NamedTuple

from kvrouter.state.load.rank_load import RankLoad


class DecodeTotals(NamedTuple):
    """Running totals. The difference of two readings describes the time between them."""

    decoding_s: float
    prefilling_s: float
    request_s: float
    """The requests that were decoding, summed over `decoding_s`."""
    context_token_s: float


class DecodeTimer:
    """Times one rank. It takes the load to be constant between readings, so read it at every change."""

    def __init__(self, load: RankLoad, now: float) -> None:
        self._load = load
        self._totals = DecodeTotals(0.0, 0.0, 0.0, 0.0)
        self._read_at = now
        self._requests = self._context_tokens = 0
        self._is_prefilling = False

    def read(self, now: float) -> DecodeTotals:
        decoding_s, prefilling_s, request_s, context_token_s = self._totals
        elapsed_s, self._read_at = now - self._read_at, now
        if self._is_prefilling:
            prefilling_s += elapsed_s
        else:
            decoding_s += elapsed_s
            request_s += elapsed_s * self._requests
            context_token_s += elapsed_s * self._context_tokens
        self._totals = DecodeTotals(decoding_s, prefilling_s, request_s, context_token_s)

        load = self._load
        self._requests, self._context_tokens = load.ledger.decoding_requests, load.ledger.decoding_tokens
        self._is_prefilling = bool(load.backlog.prefills)
        return self._totals
