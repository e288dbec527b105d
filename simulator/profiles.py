"""How long work takes on a simulated engine: one model on one kind of hardware."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TimingProfile:
    name: str
    prefill_step_s: float
    """The fixed part of a step that computes any prompt token."""
    prefill_token_s: float
    attention_pair_s: float
    """For each prompt token that is computed, and each token before it."""
    decode_step_s: float
    """The fixed part of a step that only decodes."""
    decode_request_s: float
    context_token_s: float
    """In each step, for each token in the context of a request that decodes."""
    transfer_s: float
    transfer_token_s: float
    prefill_variation: float = 0.1
    """A step that prefills varies by up to this share of its length."""

    def compute_seconds(self, tokens: int, after: int) -> float:
        """What computing prompt tokens adds to a step, when `after` tokens come before them."""
        return tokens * (self.prefill_token_s + self.attention_pair_s * (after + tokens / 2))

    def prefill_seconds(self, prompt_tokens: int, cached_tokens: int = 0) -> float:
        """A prompt's own prefill, as if it ran alone and in one step."""
        return self.prefill_step_s + self.compute_seconds(prompt_tokens - cached_tokens, cached_tokens)

    def batch_seconds(self, requests: int, context_tokens: float) -> float:
        """What decoding requests add to a step."""
        return self.decode_request_s * requests + self.context_token_s * context_tokens

    def transfer_seconds(self, tokens: int) -> float:
        return self.transfer_s + self.transfer_token_s * tokens


PROFILES = {
    each.name: each
    for each in (
        # A 32B dense model in FP8 on two H100s, estimated and never fitted to a GPU.
        TimingProfile(
            "dense-32b",
            prefill_step_s=10e-3,
            prefill_token_s=60e-6,
            attention_pair_s=2.1e-9,
            decode_step_s=10e-3,
            decode_request_s=60e-6,
            context_token_s=26e-9,
            transfer_s=5e-3,
            transfer_token_s=5e-6,
        ),
        # Llama-3.1-8B in FP8 on an H200, fitted to the profile that NVIDIA publishes in ai-dynamo 1.6.1
        # (Apache-2.0). That has no transfers, so those are an estimate for a 400 Gb/s link.
        TimingProfile(
            "h200-8b",
            prefill_step_s=18.6e-3,
            prefill_token_s=14.1e-6,
            attention_pair_s=0.98e-9,
            decode_step_s=4.45e-3,
            decode_request_s=22e-6,
            context_token_s=31.6e-9,
            transfer_s=3e-3,
            transfer_token_s=3e-6,
        ),
        # Invented to be unlike the others: long fixed steps, and a small KV that is cheap to read and send.
        TimingProfile(
            "large-moe",
            prefill_step_s=80e-3,
            prefill_token_s=45e-6,
            attention_pair_s=0.35e-9,
            decode_step_s=24e-3,
            decode_request_s=250e-6,
            context_token_s=6e-9,
            transfer_s=15e-3,
            transfer_token_s=1.5e-6,
        ),
        # Invented likewise: an older GPU with costly attention, on a 25 Gb/s link.
        TimingProfile(
            "slow-gpu",
            prefill_step_s=25e-3,
            prefill_token_s=90e-6,
            attention_pair_s=6e-9,
            decode_step_s=14e-3,
            decode_request_s=100e-6,
            context_token_s=80e-9,
            transfer_s=20e-3,
            transfer_token_s=45e-6,
        ),
    )
}
DEFAULT_PROFILE = PROFILES["dense-32b"]
