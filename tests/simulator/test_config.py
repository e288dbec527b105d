import pytest

from kvrouter.simulator.config import EngineConfig


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"kind": "tgi"}, "kind must be one of vllm, sglang"),
        ({"kind": "sglang", "connector": "mooncake"}, "needs kind 'vllm'"),
        ({"connector": "sglang"}, "needs kind 'sglang'"),
        ({"connector": "p2p"}, "connector must be one of"),
        ({"transfer_timeout": 0}, "transfer_timeout must be a positive"),
        ({"lmcache_notify": "tcp://0.0.0.0:7500"}, "loopback"),
        ({"block_size": 1}, "needs kind 'sglang'"),
        ({"ranks": 0}, "ranks must be an integer of at least 1"),
        ({"host_blocks": -1}, "host_blocks must be an integer of at least 0"),
        ({"storage_blocks": 8}, "storage_blocks needs host_blocks"),
        ({"storage_gb_per_sec": 0}, "storage_gb_per_sec must be a positive"),
        ({"port": 70000}, "port must be at most"),
        ({"time_scale": float("nan")}, "time_scale"),
        ({"kv_lease": 0}, "kv_lease must be a positive"),
        ({"adapters": ("sim",)}, "distinct"),
        ({"host": "0.0.0.0"}, "loopback"),
        ({"host": "10.0.0.1", "connector": "mooncake"}, "loopback only"),
        ({"events": "connect"}, "given together"),
        ({"events": "connect", "events_endpoint": "5557"}, "looks like tcp://"),
        ({"events": "connect", "events_endpoint": "tcp://127.0.0.1:65535", "ranks": 2}, "port for each rank"),
    ],
)
def test_bad_settings_are_named(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        EngineConfig(**settings)
