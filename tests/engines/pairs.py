"""A real prefill and decode engine for each hand-off, and the router flags that go with them."""

from functools import partial
from typing import NamedTuple

from tests.engines.launch import RealEngine, sglang, vllm
from tests.support.rig import free_port


class Pair(NamedTuple):
    prefill: RealEngine
    decode: RealEngine
    unsplit: RealEngine
    """Serves whole requests, for comparison. A vLLM decode engine can do that itself."""
    flags: list[str]


def _vllm_pair(stack, connector, transfer, environs=({}, {}), keys=("", ""), flags=()):
    prefill = vllm(stack, f"{connector}-prefill", transfer | {"kv_role": "kv_producer"}, **environs[0])
    decode = vllm(stack, f"{connector}-decode", transfer | {"kv_role": "kv_consumer"}, **environs[1])
    workers = [
        f"--prefill={prefill.url},connector={connector}{keys[0]}",
        f"--decode={decode.url},connector={connector}{keys[1]}",
    ]
    return Pair(prefill, decode, decode, [*workers, *flags])


def _nixl(connector, name, stack):
    return _vllm_pair(stack, connector, {"kv_connector": name, "kv_buffer_device": "cpu"})


def bidirectional_nixl(stack):
    transfer = {
        "kv_connector": "NixlConnector",
        "kv_buffer_device": "cpu",
        "kv_connector_extra_config": {"bidirectional_kv_xfer": True},
    }
    return _vllm_pair(stack, "nixl", transfer)


def _mooncake(stack):
    port = free_port()
    transfer = {
        "kv_connector": "MooncakeConnector",
        "kv_connector_module_path": "mooncake_on_cpu",
        "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
    }
    environs = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": port}, {}
    return _vllm_pair(stack, "mooncake", transfer, environs, keys=(f",bootstrap_port={port}", ""))


def lmcache(stack, decode_environ=()):
    notify, init, alloc = free_port(), free_port(), free_port()
    transfer = {
        "kv_connector": "LMCacheConnectorV1Dynamic",
        "kv_connector_module_path": "lmcache_on_cpu",
        "kv_connector_extra_config": {"discard_partial_chunks": False},
    }
    both = {
        "PYTHONHASHSEED": 0,
        "LMCACHE_ENABLE_PD": True,
        "LMCACHE_LOCAL_CPU": False,
        "LMCACHE_MAX_LOCAL_CPU_SIZE": 0,
        "LMCACHE_CHUNK_SIZE": 64,
        "LMCACHE_TRANSFER_CHANNEL": "nixl",
        "LMCACHE_PD_BUFFER_DEVICE": "cpu",
        # Room for one long prompt but not two, so that chunks left behind stop the next transfer.
        "LMCACHE_PD_BUFFER_SIZE": 32 * 2**20,
    }
    sender = {
        "LMCACHE_PD_ROLE": "sender",
        "LMCACHE_PD_PROXY_HOST": "127.0.0.1",
        "LMCACHE_PD_PROXY_PORT": notify,
    }
    receiver = {
        "LMCACHE_PD_ROLE": "receiver",
        "LMCACHE_PD_PEER_HOST": "127.0.0.1",
        "LMCACHE_PD_PEER_INIT_PORT": init,
        "LMCACHE_PD_PEER_ALLOC_PORT": alloc,
    }
    return _vllm_pair(
        stack,
        "lmcache",
        transfer,
        environs=(both | sender, both | receiver | dict(decode_environ)),
        keys=("", f",init_port={init},alloc_port={alloc}"),
        flags=[f"--lmcache-notify=tcp://127.0.0.1:{notify}"],
    )


def _sglang(stack):
    role = "--disaggregation-transfer-backend mooncake_tcp --disaggregation-mode"
    prefill = sglang(stack, "sglang-prefill", f"{role} prefill --disaggregation-bootstrap-port {free_port()}")
    # The default backup pins its memory through CUDA.
    backup = "--disaggregation-decode-retraction-backup cpu_tensor"
    decode = sglang(stack, "sglang-decode", f"{role} decode {backup}")
    flags = [f"--prefill={prefill.url}", f"--decode={decode.url}"]
    return Pair(prefill, decode, sglang(stack, "sglang-unsplit"), flags)


PAIRS = {
    "nixl_pull": partial(_nixl, "nixl", "NixlConnector"),
    "nixl_push": partial(_nixl, "nixl_push", "NixlPushConnector"),
    "mooncake": _mooncake,
    "lmcache": lmcache,
    "sglang": _sglang,
}
