"""The hand-off of each connector."""

from kvrouter.router.handoff import lmcache, mooncake, nixl, nixl_push, sglang
from kvrouter.router.handoff.exchange import Handoff

HANDOFFS: dict[str, Handoff] = {
    "nixl": nixl.run,
    "nixl_push": nixl_push.run,
    "mooncake": mooncake.run,
    "lmcache": lmcache.run,
    "sglang": sglang.run,
}
