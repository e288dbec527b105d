"""The cost model's terms, averaged over some minutes. Those that routing uses waver too much to size by."""

from collections.abc import Collection, Mapping
from statistics import fmean
from typing import NamedTuple


class Costs(NamedTuple):
    """In seconds, under the names that `SpeedModel.terms` gives them."""

    prefill_fixed: float
    prefill_token: float
    prefill_pair: float
    prefill_trip: float
    decode_fixed: float
    decode_request: float
    decode_context_token: float
    transfer_fixed: float
    transfer_token: float

    @classmethod
    def mean_of(cls, readings: Collection[Mapping[str, float]]) -> "Costs":
        return cls(*(fmean([each[name] for each in readings]) for name in cls._fields))

    def prefill_s(self, cached: float, missing: float) -> float:
        return self.prefill_fixed + missing * (
            self.prefill_token + self.prefill_pair * (cached + missing / 2)
        )

    def decoding_s(self, context: float) -> float:
        """What one request adds to a decode step."""
        return self.decode_request + self.decode_context_token * context

    def as_profile(self) -> dict[str, float]:
        """In the form of a simulated engine's profile file."""
        terms = {
            "prefill_step_ms": self.prefill_fixed * 1e3,
            "prefill_token_us": self.prefill_token * 1e6,
            "attention_pair_ns": self.prefill_pair * 1e9,
            "decode_step_ms": self.decode_fixed * 1e3,
            "decode_request_us": self.decode_request * 1e6,
            "context_token_ns": self.decode_context_token * 1e9,
            "transfer_ms": self.transfer_fixed * 1e3,
            "transfer_token_us": self.transfer_token * 1e6,
        }
        return {name: float(f"{value:.4g}") for name, value in terms.items()}
