"""The connector class for each `connector` setting."""

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.handoff.connector import Connector
from kvrouter.simulator.handoff.lmcache import LMCache
from kvrouter.simulator.handoff.mooncake import Mooncake
from kvrouter.simulator.handoff.nixl_pull import NixlPull
from kvrouter.simulator.handoff.nixl_push import NixlPush
from kvrouter.simulator.handoff.sglang import SglangBootstrap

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
