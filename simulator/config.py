"""The settings of one simulated engine."""

import ipaddress
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvrouter.simulator.profiles import DEFAULT_PROFILE, TimingProfile

CONNECTORS = ("nixl", "nixl_push", "mooncake", "lmcache", "sglang")

DEFAULT_RELEASES = {"vllm": "0.32.0", "sglang": "1.0.1"}
_CHOICES = {
    "kind": ("vllm", "sglang"),
    "role": ("worker", "prefill", "decode"),
    "connector": (*CONNECTORS, None),
    "events": ("bind", "connect", "off"),
    "event_form": ("map", "array"),
    "hash_form": ("unsigned", "signed", "bytes", None),
}
_MINIMUMS = {
    "port": 0,
    "ranks": 1,
    "tp_size": 1,
    "block_size": 1,
    "num_blocks": 2,
    "host_blocks": 0,
    "storage_blocks": 0,
    "max_model_len": 8,
    "sliding_window": 0,
    "max_running": 1,
    "tokenizer_workers": 1,
    "replay_buffer": 1,
    "keep_requests": 0,
}
HIGHEST_PORT = 65535
_PRIVATE_NETWORKS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def network_of(host: str) -> str | None:
    """The loopback or private range that holds an address. An engine connects only within its own."""
    if is_loopback(host):
        return "loopback"
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return next((each for each in _PRIVATE_NETWORKS if address in ipaddress.ip_network(each)), None)


def split_endpoint(endpoint: str) -> tuple[str, int]:
    """Return the host and port of `tcp://HOST:PORT`."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not (endpoint.startswith("tcp://") and host and port.isdecimal()):
        raise ValueError(f"an endpoint looks like tcp://127.0.0.1:5557, not {endpoint!r}")
    return host, int(port)


@dataclass(frozen=True)
class EngineConfig:
    kind: Literal["vllm", "sglang"] = "vllm"
    role: Literal["worker", "prefill", "decode"] = "worker"
    model: str = "sim"
    adapters: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 0
    ranks: int = 1
    block_size: int = 16
    num_blocks: int = 4096
    max_model_len: int = 32768
    max_running: int = 256
    profile: TimingProfile = DEFAULT_PROFILE
    time_scale: float = 1.0
    sliding_window: int = 0
    """vLLM: every layer attends only to this many tokens. 0 means full attention."""
    block_inactive: bool = False
    events: Literal["bind", "connect", "off"] = "bind"
    events_endpoint: str | None = None
    replay: bool = True
    replay_buffer: int = 10000
    topic: str = "kv"
    event_form: Literal["map", "array"] = "map"
    hash_form: Literal["unsigned", "signed", "bytes"] | None = None
    seed: int = 0
    usage_gauge: bool = True
    start_time: bool = True
    discovery: bool = True
    api_key: str | None = None
    tokenizer_dir: Path | None = None
    keep_alive: float = 5.0
    kv_lease: float = 30.0
    bidirectional_kv_xfer: bool = False
    cache_report: bool = True
    routed_experts: bool = False
    keep_requests: int = 1000
    connector: Literal["nixl", "nixl_push", "mooncake", "lmcache", "sglang"] | None = None
    tp_size: int = 1
    lmcache_notify: str | None = None
    transfer_timeout: float | None = None
    host_blocks: int = 0
    host_gb_per_sec: float = 25.0
    storage_blocks: int = 0
    storage_gb_per_sec: float = 5.0
    prefix_caching: bool = True
    reported_block_size: int | None = None
    log_file: Path | None = None
    attn_dp: bool = False
    """SGLang: its ranks come from --attn-dp-size, and not from --dp-size."""
    tokenizer_workers: int = 1
    nodes: tuple[str, ...] = ()
    """SGLang: loopback addresses of further nodes, which share its ranks evenly."""
    is_follower: bool = False
    """SGLang: the HTTP port of a node other than the first."""
    is_embedding: bool = False
    """SGLang: its `--is-embedding`, which /model_info shows."""
    lmcache_metrics: bool = True
    """LMCache: PROMETHEUS_MULTIPROC_DIR is set, which adds its metrics and hides the process start time."""
    render_routes: bool = False
    """vLLM's `--enable-scale-out`."""
    builtin_encoder: bool = False
    """Chats are rendered in code that reads more fields than a template gets, as for gpt-oss and Kimi K3."""
    version: str | None = None
    """The release that the engine reports and behaves like. None is the default for its kind."""

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_numbers()
        self._check_tiers()
        self._check_model()
        self._check_addresses()

    @property
    def handoff(self) -> str | None:
        """The connector in use. An unsplit engine has none."""
        if self.role == "worker":
            return None
        return self.connector or ("nixl" if self.kind == "vllm" else "sglang")

    @property
    def reported_version(self) -> str:
        return self.version or DEFAULT_RELEASES[self.kind]

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.reported_version)[:3]))

    @property
    def peer_timeout(self) -> float:
        return self.transfer_timeout or (480.0 if self.kind == "vllm" else 300.0)

    @property
    def caches_prefixes(self) -> bool:
        return self.prefix_caching and (self.kind, self.role) != ("sglang", "decode")

    @property
    def announced_block_size(self) -> int:
        """The block size in HTTP replies and metrics. KV events always have the true size."""
        return self.reported_block_size or self.block_size

    @property
    def usable_blocks(self) -> int:
        # vLLM reports its null block as capacity but never hands it out.
        return self.num_blocks - 1 if self.kind == "vllm" else self.num_blocks

    @property
    def longest_sequence(self) -> int:
        return min(self.max_model_len, self.usable_blocks * self.block_size)

    def node_of(self, rank: int) -> int:
        return rank * (len(self.nodes) + 1) // self.ranks

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def tokenizer_path(self) -> str:
        return str(self.tokenizer_dir or self.model)

    def _check_choices(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                listed = ", ".join(map(str, choices))
                raise ValueError(f"{name} must be one of {listed}, not {getattr(self, name)!r}")
        needed = "sglang" if self.connector == "sglang" else "vllm"
        if self.connector and self.kind != needed:
            raise ValueError(f"connector {self.connector!r} needs kind {needed!r}")
        for name in ("attn_dp", "tokenizer_workers", "nodes", "is_follower", "is_embedding"):
            if self.kind != "sglang" and getattr(self, name) != getattr(EngineConfig, name):
                raise ValueError(f"{name} needs kind 'sglang'")

    def _check_numbers(self) -> None:
        for name, minimum in _MINIMUMS.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < minimum:
                raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        if self.sliding_window and (self.kind != "vllm" or self.host_blocks):
            raise ValueError("sliding_window needs kind 'vllm', and no host_blocks")
        if self.kind == "vllm" and self.block_size == 1:
            raise ValueError("block_size 1 needs kind 'sglang'")
        if not 0 <= self.time_scale < math.inf:
            raise ValueError(f"time_scale must be finite and at least 0, not {self.time_scale!r}")
        for name in ("keep_alive", "kv_lease", "transfer_timeout"):
            seconds = getattr(self, name)
            if seconds is not None and not 0 < seconds < math.inf:
                raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}")

    def _check_tiers(self) -> None:
        if self.storage_blocks and not self.host_blocks:
            raise ValueError("storage_blocks needs host_blocks: engines reach storage through host memory")
        for name in ("host_gb_per_sec", "storage_gb_per_sec"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number, not {getattr(self, name)!r}")

    def _check_model(self) -> None:
        names = (self.model, *self.adapters)
        if isinstance(self.adapters, str) or not all(names) or len(set(names)) < len(names):
            raise ValueError("model and adapters must be distinct, non-empty names")

    def _check_addresses(self) -> None:
        if network_of(self.host) is None:
            raise ValueError(f"host must be a loopback or private address, not {self.host!r}")
        if self.connector in ("mooncake", "lmcache") and not is_loopback(self.host):
            raise ValueError(f"connector {self.connector!r} is simulated on loopback only")
        if not all(map(is_loopback, self.nodes)) or self.ranks % (len(self.nodes) + 1):
            raise ValueError("nodes must be loopback addresses, and each node must have as many ranks")
        if self.port > HIGHEST_PORT:
            raise ValueError(f"port must be at most {HIGHEST_PORT}, not {self.port}")
        if self.lmcache_notify is not None:
            host, port = split_endpoint(self.lmcache_notify)
            if not is_loopback(host) or not 0 < port <= HIGHEST_PORT:
                raise ValueError("lmcache_notify must name a loopback host and a port")
        if (self.events == "connect") != (self.events_endpoint is not None):
            raise ValueError("events='connect' and events_endpoint must be given together")
        if self.events_endpoint is not None:
            host, port = split_endpoint(self.events_endpoint)
            if not is_loopback(host) or not 0 < port <= HIGHEST_PORT + 1 - self.ranks:
                raise ValueError("events_endpoint must name a loopback host and leave a port for each rank")
