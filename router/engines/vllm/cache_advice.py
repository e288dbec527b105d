"""The flags to suggest in the cache report."""

from kvrouter.events.types import Tier

TOO_SMALL = {
    Tier.DEVICE: (
        "raise --gpu-memory-utilization",
        "lower --max-num-seqs",
        "set --kv-cache-dtype fp8",
        "offload to the host with --kv-offloading-size",
    ),
    Tier.HOST: ("raise --kv-offloading-size, or LMCache's max_local_cpu_size",),
    Tier.STORAGE: ("enlarge the storage tier in --kv-transfer-config, or LMCache's max_local_disk_size",),
}
HAS_SPARE_ROOM = {
    Tier.DEVICE: ("raise --max-num-seqs",),
    Tier.HOST: ("lower --kv-offloading-size, or LMCache's max_local_cpu_size",),
    Tier.STORAGE: ("shrink the storage tier in --kv-transfer-config",),
}
