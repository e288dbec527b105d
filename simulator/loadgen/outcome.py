"""What happened to one request."""

from dataclasses import dataclass

TIERS = ("device", "host", "storage")


@dataclass(slots=True, kw_only=True)
class Outcome:
    """Times are seconds after the run began. None means that it did not happen, or is not known."""

    arrival_s: float
    sent_s: float
    """Later than the arrival if it waited at the concurrency cap."""
    prompt_tokens: int
    first_token_s: float | None = None
    end_s: float | None = None
    output_tokens: int = 0
    cached_tokens: int | None = None
    cached_by_tier: dict[str, int] | None = None
    cached_is_predicted: bool = False
    """The count is the router's prediction, since the engine gave none."""
    prefill_worker: str | None = None
    decode_worker: str | None = None
    prefill_s: float | None = None
    """How long its own prefill took, without any wait."""
    status: int | None = 200
    error: str | None = None
    """The cause of a failure, worded the same for similar failures."""
    shed: bool = False
    stage: int = 0
    agent: int | None = None

    @property
    def completed(self) -> bool:
        return self.error is None and not self.shed and None not in (self.first_token_s, self.end_s)

    @property
    def ttft_s(self) -> float | None:
        return None if self.first_token_s is None else self.first_token_s - self.sent_s

    @property
    def token_gap_s(self) -> float | None:
        """The mean time between its tokens."""
        if self.first_token_s is None or self.end_s is None or self.output_tokens < 2:
            return None
        return (self.end_s - self.first_token_s) / (self.output_tokens - 1)

    @property
    def wait_s(self) -> float | None:
        """TTFT minus its own prefill time."""
        ttft_s = self.ttft_s
        return None if ttft_s is None or self.prefill_s is None else max(0.0, ttft_s - self.prefill_s)

    def meets(self, ttft_target_s: float, gap_target_s: float) -> bool:
        return (
            self.completed and (self.ttft_s or 0) <= ttft_target_s and (self.token_gap_s or 0) <= gap_target_s
        )
