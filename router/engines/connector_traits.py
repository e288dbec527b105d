"""What the layers below `handoff` need to know about a KV connector. Each connector states its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvrouter.router.config.worker_spec import WorkerSpec


@dataclass(frozen=True, kw_only=True)
class ConnectorTraits:
    display_name: str
    engine: str
    """The kind of engine that has this connector."""

    # What each role may be sent. A plain request is one without hand-off data.

    decode_serves_alone: bool
    """A decode worker answers a plain request in full."""
    prefill_serves_alone: bool
    """A prefill worker does too. Otherwise it is never sent one, since that could crash the engine."""
    prefill_leg_kills_consumer: bool = False
    """An engine that was started as kv_consumer crashes on a prefill leg."""
    spec_problem: Callable[[WorkerSpec], str | None] = lambda spec: None
    """What a worker's SPEC lacks for this connector, if anything."""
    salt_params: Callable[[str], dict[str, str]] | None = None
    """If its store ignores a request's salt: the kv_transfer_params that keep that salt's KV apart."""

    # How an engine shows that it runs this connector.

    class_names: tuple[str, ...] = ()
    """Values of `kv_connector` in --kv-transfer-config."""
    metric_prefix: bytes | None = None
    metrics_since: tuple[int, ...] | None = None
    """The first engine release that always serves those series, so that their absence is evidence."""
    shown_as: str | None = None
    """Another connector, if probing cannot tell this one from it."""
    may_be_cache_tier: bool = False
    """An engine may run it only to offload KV, while another connector does the hand-off."""


ConnectorTable = Mapping[str, ConnectorTraits]
"""By name. An engine's default connector comes before its others, and a possible cache tier comes last."""


def connectors_for(engine: str, connectors: ConnectorTable) -> ConnectorTable:
    return {name: each for name, each in connectors.items() if each.engine == engine}
