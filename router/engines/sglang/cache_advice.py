"""The flags to suggest in the cache report."""

from kvrouter.events.types import Tier

TOO_SMALL = {
    Tier.DEVICE: (
        "lower --max-running-requests",
        "raise --mem-fraction-static",
        "offload to the host with --enable-hierarchical-cache",
    ),
    Tier.HOST: ("raise --hicache-size", "set --hicache-write-policy write_through_selective"),
    Tier.STORAGE: ("enlarge the store behind --hicache-storage-backend",),
}
HAS_SPARE_ROOM = {
    Tier.DEVICE: ("raise --max-running-requests",),
    Tier.HOST: ("lower --hicache-size", "set --hicache-write-policy write_through_selective"),
    Tier.STORAGE: ("shrink the store behind --hicache-storage-backend",),
}
