"""What vLLM shows of its --kv-transfer-config: hints in its metrics, or all of it in development mode."""

from collections.abc import Iterator

from msgspec import Struct

from kvrouter.router.engines.client import WorkerClient
from kvrouter.router.engines.facts import KvTransfer

# Each connector's own series, and the first release that is known to have them from start-up.
# LMCache's reach /metrics only if the engine was started with PROMETHEUS_MULTIPROC_DIR.
_SERIES = {
    "nixl": (b"vllm:nixl_", (0, 19, 0)),
    "mooncake": (b"vllm:mooncake_num_failed_transfers", (0, 33, 0)),
    "lmcache": (b"lmcache:", None),
}
_CACHE_TIER_SERIES = (
    *(b"vllm:kv_offload", b"vllm:simple_kv", b"vllm:mooncake_store", b"vllm:hf3fs_"),
    *(b"vllm:hisparse_", b"vllm:umbp_", b"lmcache:"),
)
# Only a kv_consumer or a kv_both engine has this gauge.
_CONSUMER_SERIES = b"vllm:num_requests_kv_fetch_by_stage"
_FIRST_CONSUMER_SERIES = (0, 32, 0)
_NEWEST_KNOWN = (0, 36)
_CLASSES = {
    "NixlConnector": "nixl",
    "NixlPullConnector": "nixl",
    "NixlPushConnector": "nixl",
    "MooncakeConnector": "mooncake",
    "MooncakePullConnector": "mooncake",
    "LMCacheConnectorV1": "lmcache",
    "LMCacheConnectorV1Dynamic": "lmcache",
}
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "sender": "prefill", "receiver": "decode"}
# To answer, it lists the engine's packages.
_SERVER_INFO_TIMEOUT_S = 20.0


class _Extra(Struct, rename={"pd_role": "lmcache.pd_role"}):
    connectors: list["_Connector"] = []
    pd_role: str | None = None


class _Connector(Struct):
    kv_connector: str | None = None
    kv_role: str | None = None
    kv_connector_extra_config: _Extra | None = None


class _Config(Struct):
    kv_transfer_config: _Connector | None


class _ServerInfo(Struct):
    vllm_config: _Config


def from_metrics(metrics: bytes, release: tuple[int, ...], has_asked_connector: bool) -> KvTransfer:
    """`has_asked_connector` says that its scheduler has looked up a prompt in a connector of any kind."""

    def has(series: bytes) -> bool:
        return metrics.startswith(series) or b"\n" + series in metrics or b"# TYPE " + series in metrics

    # A missing series proves nothing under --disable-log-stats, behind a filter, or after a renaming.
    if not has(b"vllm:external_prefix_cache_queries") or release[:2] > _NEWEST_KNOWN:
        release = ()
    shown = tuple(name for name, (series, _) in _SERIES.items() if has(series))
    absent = tuple(
        name for name, (_, first) in _SERIES.items() if name not in shown and first and release >= first
    )
    loads = has(_CONSUMER_SERIES) or (False if release >= _FIRST_CONSUMER_SERIES else None)
    role = "prefill" if loads is False and (shown or has_asked_connector) else None
    may_only_load = bool(loads) and not any(map(has, _CACHE_TIER_SERIES))
    return KvTransfer(shown, absent, role, loads, may_only_load)


async def from_server_info(client: WorkerClient) -> KvTransfer | None:
    """None unless the engine runs with VLLM_SERVER_DEV_MODE, and has a connector that we know."""
    info = await client.read_once("/server_info?config_format=json", _ServerInfo, _SERVER_INFO_TIMEOUT_S)
    if info is None or info.vllm_config.kv_transfer_config is None:
        return None
    roles = dict(_roles(info.vllm_config.kv_transfer_config))
    shown = tuple(name for name in _SERIES if name in roles)
    if not shown:
        return None
    # Beside NIXL or Mooncake, LMCache is a cache tier.
    role = roles[shown[0]]
    return KvTransfer(shown, tuple(name for name in _SERIES if name not in roles), role, role != "prefill")


def _roles(config: _Connector) -> Iterator[tuple[str, str | None]]:
    extra = config.kv_connector_extra_config or _Extra()
    if name := _CLASSES.get(config.kv_connector or ""):
        yield name, _ROLES.get(extra.pd_role or config.kv_role or "")
    for child in extra.connectors:
        yield from _roles(child)
