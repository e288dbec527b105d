"""The workers, routers and delays of a fleet in virtual time."""

import math
from dataclasses import dataclass
from typing import Any

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.profiles import DEFAULT_PROFILE, TimingProfile
from kvrouter.simulator.workloads.fleet import CacheTier

_HOP_S = 0.002  # One way between a router and an engine.


@dataclass(frozen=True)
class VirtualFleet:
    prefill: int = 0
    decode: int = 0
    unsplit: int = 0
    block_size: int = 512
    blocks: int = 1536
    time_scale: float = 1.0
    """Multiplies every duration but the workload's own."""
    slowness: tuple[float, ...] = (1.0,)
    """For mixed hardware: further multipliers, which the workers of each role take in turn."""
    tokenize_s: float = 0.0
    """The time that a request spends in an engine's front end, before its scheduler sees it."""
    replicas: int = 1
    replica_lag_s: float = 0.005
    tiers: tuple[CacheTier, ...] = ()
    """The caches below the device. Decode engines have none."""
    profile: TimingProfile = DEFAULT_PROFILE
    session_hints: bool = False
    """Whether agents send the id of their conversation."""

    def __post_init__(self) -> None:
        if min(self.prefill, self.decode, self.unsplit) < 0 or not (self.decode or self.unsplit):
            raise ValueError("a fleet needs unsplit workers, or prefill and decode workers")
        if self.prefill and not self.decode:
            raise ValueError("prefill workers need at least one decode worker")
        if self.replicas < 1:
            raise ValueError(f"replicas must be at least 1, not {self.replicas}")
        if not (self.slowness and all(0 < each < math.inf for each in (self.time_scale, *self.slowness))):
            raise ValueError("time_scale and slowness must be positive numbers")
        if not all(0 <= each < math.inf for each in (self.tokenize_s, self.replica_lag_s)):
            raise ValueError("tokenize_s and replica_lag_s must be finite and at least 0")
        self.engines()

    @property
    def hop_s(self) -> float:
        return _HOP_S * self.time_scale

    def engines(self) -> dict[str, EngineConfig]:
        """By worker name."""
        tiers: dict[str, Any] = {}
        for tier in self.tiers:
            tiers[f"{tier.name}_blocks"] = max(1, tier.capacity_tokens // self.block_size)
            tiers[f"{tier.name}_gb_per_sec"] = tier.load_gb_per_sec
        return {
            f"{role}-{number}": EngineConfig(
                role=role,  # type: ignore[arg-type]
                block_size=self.block_size,
                num_blocks=self.blocks,
                max_model_len=max(8, self.blocks * self.block_size),
                profile=self.profile,
                time_scale=self.time_scale * self.slowness[number % len(self.slowness)],
                **({} if role == "decode" else tiers),
            )
            for role, workers in (
                ("prefill", self.prefill),
                ("decode", self.decode),
                ("worker", self.unsplit),
            )
            for number in range(workers)
        }
