"""What vLLM shows of its --kv-transfer-config: hints in its metrics, or all of it in development mode."""

from collections.abc import Iterator

from msgspec import Struct

from kvrouter.router.engines.client import WorkerClient
from kvrouter.router.engines.connector_traits import ConnectorTable
from kvrouter.router.engines.facts import KvTransfer

_CACHE_TIER_SERIES = (
    *(b"vllm:kv_offload", b"vllm:simple_kv", b"vllm:mooncake_store", b"vllm:hf3fs_"),
    *(b"vllm:hisparse_", b"vllm:umbp_", b"lmcache:"),
)
# Only a kv_consumer or a kv_both engine has this gauge.
_CONSUMER_SERIES = b"vllm:num_requests_kv_fetch_by_stage"
_FIRST_CONSUMER_SERIES = (0, 32, 0)
_NEWEST_KNOWN = (0, 36)
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "sender": "prefill", "receiver": "decode"}
# /server_info is slow, because it lists every package that is installed.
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


class _DevServerInfo(Struct):
    vllm_config: _Config


def from_metrics(
    metrics: bytes, release: tuple[int, ...], has_asked_connector: bool, connectors: ConnectorTable
) -> KvTransfer:
    """`has_asked_connector` means that vLLM's scheduler has looked up a prompt in some connector."""

    def has(series: bytes) -> bool:
        return metrics.startswith(series) or b"\n" + series in metrics or b"# TYPE " + series in metrics

    # A missing series proves nothing under --disable-log-stats, behind a filter, or after a renaming.
    if not has(b"vllm:external_prefix_cache_queries") or release[:2] > _NEWEST_KNOWN:
        release = ()
    shown = tuple(name for name, each in connectors.items() if each.metric_prefix and has(each.metric_prefix))
    absent = tuple(
        name
        for name, each in connectors.items()
        if name not in shown and each.metrics_since and release >= each.metrics_since
    )
    loads = has(_CONSUMER_SERIES) or (False if release >= _FIRST_CONSUMER_SERIES else None)
    role = "prefill" if loads is False and (shown or has_asked_connector) else None
    may_only_load = bool(loads) and not any(map(has, _CACHE_TIER_SERIES))
    return KvTransfer(shown, absent, role, loads, may_only_load)


async def from_server_info(client: WorkerClient, connectors: ConnectorTable) -> KvTransfer | None:
    """None unless the engine runs with VLLM_SERVER_DEV_MODE, and has a connector that we know."""
    info = await client.read_once("/server_info?config_format=json", _DevServerInfo, _SERVER_INFO_TIMEOUT_S)
    if info is None or info.vllm_config.kv_transfer_config is None:
        return None
    names = {class_name: name for name, each in connectors.items() for class_name in each.class_names}
    roles = {names[each]: role for each, role in _roles(info.vllm_config.kv_transfer_config) if each in names}
    shown = tuple(name for name in connectors if name in roles)
    if not shown:
        return None
    role = roles[shown[0]]  # Any further connector is a cache tier.
    absent = tuple(name for name, each in connectors.items() if each.class_names and name not in roles)
    return KvTransfer(shown, absent, role, role != "prefill")


def _roles(config: _Connector) -> Iterator[tuple[str, str | None]]:
    extra = config.kv_connector_extra_config or _Extra()
    if config.kv_connector:
        yield config.kv_connector, _ROLES.get(extra.pd_role or config.kv_role or "")
    for child in extra.connectors:
        yield from _roles(child)
