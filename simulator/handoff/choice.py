"""Which hand-off an engine speaks."""

from simulator.config import EngineConfig
from simulator.handoff.connector import Connector
from simulator.handoff.lmcache import LMCache
from simulator.handoff.mooncake import Mooncake
from simulator.handoff.nixl_pull import NixlPull
from simulator.handoff.nixl_push import NixlPush
from simulator.handoff.sglang import SglangBootstrap

_CONNECTORS: dict[str | None, type[Connector]] = {
    None: Connector,
    "nixl": NixlPull,
    "nixl_push": NixlPush,
    "mooncake": Mooncake,
    "lmcache": LMCache,
    "sglang": SglangBootstrap,
}


def connector_class(config: EngineConfig) -> type[Connector]:
    return _CONNECTORS[config.handoff]
