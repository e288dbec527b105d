"""What discovery and health checks learn about a worker."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from kvrouter.events.sockets import EventSource
from kvrouter.router.engines.connector_traits import ConnectorTable


@dataclass(frozen=True)
class RankFacts:
    source: EventSource | None = None
    block_size: int | None = None
    capacity_tokens: int | None = None
    node: int = 0
    """The rank's node in a multi-node server. Node 0 is the one at the worker's URL."""
    host: str | None = None
    """The host of that node, if it is not node 0 and the host is known."""

    @property
    def is_on_unknown_node(self) -> bool:
        return self.node > 0 and self.host is None


@dataclass(frozen=True)
class KvTransfer:
    """What a vLLM engine shows of its --kv-transfer-config. The defaults say that it shows nothing."""

    connectors: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    """Connectors that the engine is known not to run, because it would have shown them."""
    role: str | None = None
    """'prefill' or 'decode', if the engine is known to have that role alone."""
    loads: bool | None = None
    """Whether the engine is a kv_consumer or kv_both. None if that is unknown."""
    may_only_load: bool = False
    """The engine loads KV, and shows no cache tier that would explain it. It may be a kv_consumer."""


@dataclass(frozen=True)
class EngineFacts:
    kind: str
    """The `kind` of its EngineProfile."""
    models: tuple[str, ...]
    """The served names of its one base model. If it lists none, it gets requests for any model."""
    adapters: tuple[str, ...] = ()
    ranks: dict[int, RankFacts] = field(default_factory=lambda: {0: RankFacts()})
    version: str | None = None
    tokenizer: str | None = None
    max_model_len: int | None = None
    reported_role: str | None = None
    transfer: KvTransfer | None = None
    """None if this kind of engine does not show it, or the routes that show it have failed."""
    supported_connectors: ConnectorTable = field(default_factory=dict, compare=False, repr=False)
    """All that exist for its kind of engine, whichever it runs."""
    bootstrap_port: int | None = None
    keeps_cache: bool = True
    """False if its prefix cache is turned off."""
    generates_text: bool = True
    """False if the engine says that it runs its model only to embed or classify."""
    has_one_front_end: bool = True
    """With several HTTP processes, each reports its own start time, so a change proves no restart."""
    cards: list[dict[str, Any]] = field(default_factory=list, compare=False)
    """The entries of its /v1/models, which the router's own /v1/models repeats."""

    @property
    def base_model(self) -> str:
        return self.models[0] if self.models else ""

    @property
    def is_role_unread(self) -> bool:
        """The route that would show its role has failed, or is not offered."""
        return self.transfer is None and self.reported_role is None


@dataclass(frozen=True)
class HealthReading:
    """The result of a health check that passed."""

    start_time: float | None = None
    """When the engine process started. A change means that it has restarted."""
    usage: dict[int, float] = field(default_factory=dict)
    """Per rank, the share of its KV memory that running requests hold."""
    work_done: dict[int, object] = field(default_factory=dict)
    """Per rank, counters that change only when the engine does work."""
    waiting: dict[int, int] = field(default_factory=dict)
    """Per rank, the requests in the engine's own queue."""
    error: str | None = None
    """Why the fields above could not be read."""


@lru_cache(maxsize=64)
def release_of(version: str | None) -> tuple[int, ...] | None:
    """The version as numbers. None for an unknown version, and for the 0.0.0 of a source build."""
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version or "")
    release = tuple(map(int, found.groups())) if found else ()
    return release if any(release) else None
