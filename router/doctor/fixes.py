"""Advice that depends on the engine or the connector, or that several checks give."""

from kvrouter.router.workers.worker import Worker

SEE_LOG = "Its log has the cause; give it as --log, and doctor names the causes that it knows."
KVCACHED = "Under kvcached, set KVCACHED_CONTIGUOUS_LAYOUT=false on the engines."
HUNG = (
    "Restart the engine. If it is only slow or overloaded, raise --timeout, and --hang-timeout if it is set."
)
LMCACHE_KEYS = (
    "Give both engines the same PYTHONHASHSEED, LMCache chunk_size and model path, and set enable_pd and "
    "pd_role: receiver on decode. If chunk_size is above the prompt's length, raise --prompt-tokens."
)
OTHER_NODES = (
    "Give the hosts of its other nodes as nodes= in its SPEC, or let the selector match all the pods of its "
    "LeaderWorkerSet."
)
IPV6_EVENTS = (
    'An engine binds tcp://*:PORT on IPv4 alone. Give vLLM "endpoint":"tcp://*:0" and its IPv6 address as '
    "VLLM_HOST_IP. SGLang needs an IPv4 address, given as events=tcp://HOST:PORT."
)
MORE_TIME = "Run doctor again, with a longer --timeout if need be."

CONNECTOR_CLASSES = {
    "nixl": "NixlConnector",
    "nixl_push": "NixlPushConnector",
    "mooncake": "MooncakeConnector",
    "lmcache": "LMCacheConnectorV1Dynamic",
}
_LMCACHE_MODULE = "lmcache.integration.vllm.lmcache_connector_v1"
_NIXL_PATH = (
    "Set VLLM_NIXL_SIDE_CHANNEL_HOST on prefill to an address that decode can reach, open its "
    "VLLM_NIXL_SIDE_CHANNEL_PORT, and give both engines the same vLLM release, dtype and attention back end."
)
TRANSFER_PATHS = {
    "nixl": _NIXL_PATH,
    "nixl_push": _NIXL_PATH,
    "mooncake": (
        "Decode must reach prefill's VLLM_MOONCAKE_BOOTSTRAP_PORT at the host in its URL, and both need a "
        "mooncake_protocol that works between them."
    ),
    "lmcache": (
        "Prefill must reach decode's pd_peer_init_port and pd_peer_alloc_port at the host in its URL, and "
        "decode's pd_buffer_size must have room."
    ),
    "sglang": (
        "Decode must reach prefill's --disaggregation-bootstrap-port at the host in its URL, and both "
        "need the same --page-size and --disaggregation-transfer-backend."
    ),
}


def _by_kind(worker: Worker, vllm: str, sglang: str) -> str:
    return vllm if worker.facts.kind == "vllm" else sglang


def publish_events(worker: Worker) -> str:
    switch = _by_kind(worker, '"enable_kv_cache_events":true,', "")
    config = f'{{{switch}"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}}'
    return f"Start it with --kv-events-config '{config}'. " + _by_kind(
        worker,
        "If it has that but is too old to report it, add events=5557,replay=5657 to its SPEC.",
        "Releases before 0.5.10 have no usable events.",
    )


def cache_prefixes(worker: Worker) -> str:
    return _by_kind(
        worker, "Start it with --enable-prefix-caching.", "Start it without --disable-radix-cache."
    )


def report_hits(worker: Worker) -> str:
    return f"Start it with {_by_kind(worker, '--enable-prompt-tokens-details', '--enable-cache-report')}."


def block_size_flag(worker: Worker) -> str:
    return _by_kind(worker, "--block-size", "--page-size")


def connector_keys(worker: Worker) -> str:
    """vLLM's own class for LMCache does not start with LMCache 0.5.7."""
    keys = f'"kv_connector":"{CONNECTOR_CLASSES[worker.connector]}"'
    return f'{keys},"kv_connector_module_path":"{_LMCACHE_MODULE}"' if worker.connector == "lmcache" else keys


def load_kv(decode: Worker) -> str:
    if decode.connector == "lmcache":
        return LMCACHE_KEYS
    return (
        f'Start decode with "kv_connector":"{CONNECTOR_CLASSES[decode.connector]}" and '
        '"kv_role":"kv_consumer" in --kv-transfer-config. If it has those, "kv_load_failure_policy":'
        f'"recompute" is hiding a failed transfer. {TRANSFER_PATHS[decode.connector]}'
    )
