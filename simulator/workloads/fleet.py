"""The simulated fleet that a stages file or the flags ask for."""

from dataclasses import dataclass, field

from kvrouter.simulator.core.timing import KV_BYTES_PER_TOKEN
from kvrouter.simulator.profiles import DEFAULT_PROFILE, PROFILES, TimingProfile
from kvrouter.simulator.workloads.parameters import Checked, WorkloadError, parameter
from kvrouter.simulator.workloads.profile_file import read_profile

_GB = 10**9
_DEFAULT_WORKERS_PER_ROLE = 8
PROFILE_HELP = f"How long work takes: a JSON file, or one of {', '.join(PROFILES)}."


@dataclass(frozen=True, kw_only=True)
class FleetShape(Checked):
    prefill: int | None = parameter(None, int, "Prefill engines.", most=1024)
    decode: int | None = parameter(None, int, "Decode engines.", most=1024)
    workers: int | None = parameter(None, int, "Unsplit engines.", most=1024)
    block_size: int = parameter(512, int, "Tokens in a KV block.", least=2, most=65536)
    num_blocks: int = parameter(1536, int, "KV blocks on each engine's device.", least=2, most=1e7)
    profile: str = parameter(DEFAULT_PROFILE.name, str, PROFILE_HELP)
    timing: TimingProfile = field(default=DEFAULT_PROFILE, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        prefill, decode, workers = self.counts
        if bool(prefill) != bool(decode):
            raise WorkloadError("prefill and decode engines need each other: give a count above 0 for both")
        if not (prefill or workers):
            raise WorkloadError("the fleet is empty: give prefill and decode, or workers")
        object.__setattr__(self, "timing", read_profile(self.profile))

    @property
    def counts(self) -> tuple[int, int, int]:
        """Prefill, decode and unsplit engines."""
        if (self.prefill, self.decode, self.workers) == (None, None, None):
            return _DEFAULT_WORKERS_PER_ROLE, _DEFAULT_WORKERS_PER_ROLE, 0
        return self.prefill or 0, self.decode or 0, self.workers or 0


@dataclass(frozen=True, kw_only=True)
class CacheTier(Checked):
    """A cache below the device's. `host` belongs to one engine, and `storage` is shared by all."""

    name: str
    capacity_gb: float = parameter(1.0, float, "What it holds.", least=0.001)
    load_gb_per_sec: float = parameter(1.0, float, "How fast it loads to the device.", least=0.001)

    @property
    def capacity_tokens(self) -> int:
        return int(self.capacity_gb * _GB / KV_BYTES_PER_TOKEN)


# From the fastest down, under the names that `kvc_tiers` gives them.
DEFAULT_TIERS = {
    "CPUMemory": CacheTier(name="host", capacity_gb=256, load_gb_per_sec=25),
    "DistributedFS": CacheTier(name="storage", capacity_gb=2048, load_gb_per_sec=5),
}
