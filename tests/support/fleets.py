"""A split fleet on any connector, behind a router."""

from dataclasses import dataclass

from tests.support.rig import Gateway, free_port
from tests.support.waiting import eventually

CONNECTORS = ("nixl", "nixl_push", "mooncake", "lmcache", "sglang")


@dataclass
class SplitFleet:
    gateway: Gateway
    prefill: list
    decode: list

    @property
    def engines(self):
        return [*self.prefill, *self.decode]

    async def until_idle(self):
        """No engine serves or holds anything, and neither does the router think so."""
        await eventually(lambda: not any(each.open_requests or each.stranded for each in self.engines))
        await self.gateway.until("inflight_requests", [0] * len(self.engines))
        assert not any(each.crash_reason for each in self.engines)


async def split_engines(rig, connector, prefill=1, decode=1, **config):
    """The engines of each role, and the flags that a router needs for them."""
    config |= {"connector": connector, "kind": "sglang" if connector == "sglang" else "vllm"}
    flags = {"lmcache_notify": f"tcp://127.0.0.1:{free_port()}"} if connector == "lmcache" else {}
    senders = await rig.engines(prefill, role="prefill", **flags, **config)
    return senders, await rig.engines(decode, role="decode", **config), flags


async def split_fleet(rig, connector, prefill=1, decode=1, flags=(), **config):
    senders, receivers, needed = await split_engines(rig, connector, prefill, decode, **config)
    gateway = await rig.router(*senders, *receivers, **needed | dict(flags))
    await gateway.until("state", ["ready"] * (prefill + decode))
    return SplitFleet(gateway, senders, receivers)


async def unsplit_text(rig, connector, prompt, **body):
    engine = await rig.engine(kind="sglang" if connector == "sglang" else "vllm")
    return text_of(await (await rig.gateway(engine.url)).complete(prompt, **body))


def text_of(reply):
    return reply.json()["choices"][0]["text"]
