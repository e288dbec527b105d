"""A real Redis Cluster on loopback. Only a test moves its slots, or promotes a replica."""

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support.rig import free_port
from tests.support.waiting import eventually

_SETTINGS = "cluster-enabled yes", "cluster-node-timeout 600000", "repl-diskless-sync-delay 0"


class RedisCluster:
    @classmethod
    async def start(cls, rig, *settings):
        """It has three primaries, and a spare node without slots."""
        self = cls()
        bus_ports = [free_port() for _ in range(4)]
        self.nodes = [await rig.redis(*_SETTINGS, f"cluster-port {port}", *settings) for port in bus_ports]
        self.primaries = self.nodes[:3]
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)
        self._owners = [
            self.nodes[slot * 3 // REDIS_CLUSTER_HASH_SLOTS] for slot in range(REDIS_CLUSTER_HASH_SLOTS)
        ]
        self._ids = {node: await node.call("CLUSTER", "MYID") for node in self.nodes}
        for number, node in enumerate(self.nodes):
            await node.call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            if count := self._owners.count(node):
                first = self._owners.index(node)
                await node.call("CLUSTER", "ADDSLOTSRANGE", first, first + count - 1)
        for node in self.nodes:
            for other, bus_port in zip(self.nodes, bus_ports, strict=True):
                if other is not node:
                    await node.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus_port)

        async def has_formed():
            views = [await node.call("CLUSTER", "NODES") for node in self.nodes]
            states = [await node.call("CLUSTER", "INFO") for node in self.nodes]
            are_known = all(each in view for each in self._ids.values() for view in views)
            return are_known and all(b"cluster_state:ok" in each for each in states)

        await eventually(has_formed)
        return self

    def owner(self, key):
        return self._owners[key_slot(key.encode())]

    async def call(self, command, key, *arguments):
        return await self.owner(key).call(command, key, *arguments)

    async def begin_move(self, key, target):
        """Move one key of a slot. The slot's other keys stay behind until `end_move`."""
        source, slot = self.owner(key), key_slot(key.encode())
        await target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", self._ids[source])
        await source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", self._ids[target])
        await source.call("MIGRATE", "127.0.0.1", target.port, key, 0, 20_000)

    async def end_move(self, key, target):
        source, slot = self.owner(key), key_slot(key.encode())
        while keys := await source.call("CLUSTER", "GETKEYSINSLOT", slot, 100):
            await source.call("MIGRATE", "127.0.0.1", target.port, "", 0, 20_000, "KEYS", *keys)
        for node in dict.fromkeys([target, source, *self.nodes]):
            await node.call("CLUSTER", "SETSLOT", slot, "NODE", self._ids[target])
        self._owners[slot] = target

    async def fail_over(self, primary):
        """Make the spare node a replica of this primary, kill the primary, and promote the replica."""
        spare = self.nodes[-1]

        async def is_in_step():
            return b"master_link_status:up" in await spare.call("INFO", "replication")

        await spare.call("CLUSTER", "REPLICATE", self._ids[primary])
        await eventually(is_in_step)
        await primary.kill()
        await spare.call("CLUSTER", "FAILOVER", "TAKEOVER")
        self._owners = [spare if each is primary else each for each in self._owners]
