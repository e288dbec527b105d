"""The store on a Redis Cluster, whose slots move and whose nodes fail."""

from itertools import count

import pytest

from kvrouter.router.config.load import load_settings
from kvrouter.router.doctor import setup_checks
from kvrouter.state.redis.address import RedisAddress
from tests.state.redis import test_format
from tests.support.redis_cluster import RedisCluster
from tests.support.rig import free_port, prefill_of, tokens, until_acquainted, warm
from tests.support.waiting import eventually

PREFIX = "kvrouter:v1:blue:"
BUS = f"{PREFIX}bookings"
# As in the manual.
RIGHTS = f"~{PREFIX}* +ping +select +eval +@read +@write -@dangerous +info +cluster|slots +command +asking"


@pytest.fixture(autouse=True)
def _read_slots_often(monkeypatch):
    monkeypatch.setattr("kvrouter.state.redis.link._READ_SLOTS_AGAIN_S", 0.2)
    monkeypatch.setattr("kvrouter.state.redis.context._REFUSAL_SHOWN_S", 0.2)


def head_key(name):
    return f"{PREFIX}{{{name}/0}}:head"


class Fleet:
    """Two replicas, and at first one worker for each primary of the cluster."""

    @classmethod
    async def start(cls, rig, cluster, *urls):
        self = cls()
        self.rig, self.cluster = rig, cluster
        self.engines = await rig.engines(3, replay=False, usage_gauge=False)
        self.names = [
            next(f"w{number}" for number in count() if cluster.owner(head_key(f"w{number}")) is node)
            for node in cluster.primaries
        ]
        self._seeds = count(100)
        self.replicas = [await self.join(url) for url in urls]
        await until_acquainted(*self.replicas)
        return self

    async def join(self, url):
        specs = [f"{engine.url},name={name}" for engine, name in zip(self.engines, self.names, strict=True)]
        return await self.rig.router(*specs, redis=url, fleet="blue", response_store="redis")

    async def until_blamed(self, words):
        async def says_so(replica):
            return words in ((await replica.store())["error"] or "")

        for replica in self.replicas:
            await eventually(lambda replica=replica: says_so(replica))

    async def check_routing(self):
        """What one replica sent, the other finds in its index and sends to the same worker."""
        first, second = self.replicas
        prompt = tokens(500, next(self._seeds))
        home = prefill_of(await first.complete(prompt))
        for engine in self.engines:
            await warm(engine, prompt=tokens(100, next(self._seeds)))
        for replica in self.replicas:
            await replica.until_mirrors(self.engines)
        assert prefill_of(await second.complete(prompt)) == home

    async def until_shared(self):
        """A request through one replica shows on the other, and the other gets an answer about it."""
        first, second = self.replicas

        async def has_open_requests():
            return sum(await second.each("inflight_requests"))

        async def finds_it():
            return (await second.admin.get(f"/admin/requests/{request_id}")).status_code == 200

        await second.until("inflight_requests", [0] * 3)
        for engine in self.engines:
            engine.pause()
        request = first.begin(tokens(100, next(self._seeds)))
        await eventually(has_open_requests)
        for engine in self.engines:
            engine.resume()
        request_id = (await request).headers["x-request-id"]
        await eventually(finds_it)

    async def until_whole(self):
        for replica in self.replicas:
            await replica.until_mirrors(self.engines)
            for worker in range(3):
                await replica.until_stored(worker)
            await replica.until_store("state", "ok")


async def reshard(fleet, target):
    (first, second), cluster = fleet.replicas, fleet.cluster
    rank_key = next(key for key in map(head_key, fleet.names) if cluster.owner(key) is not target)
    keys = [key for key in (BUS, f"{PREFIX}workers", rank_key) if cluster.owner(key) is not target]
    assert BUS in keys
    for key in keys:
        await cluster.begin_move(key, target)
    await fleet.until_shared()
    await first.admin.post(f"/admin/workers/{fleet.names[1]}/drain")
    await second.until("state", ["ready", "draining", "ready"])
    await fleet.until_blamed("in the middle of moving its keys")  # The rank's keys are on two nodes.
    assert [each.router.store.is_down for each in fleet.replicas] == [False, False]
    await fleet.check_routing()
    for key in keys:
        await cluster.end_move(key, target)


async def freeze_a_node(fleet):
    cluster = fleet.cluster
    owners = [cluster.owner(head_key(name)) for name in fleet.names]
    frozen = next(node for node in owners if node is not cluster.owner(BUS))
    frozen.freeze()
    await fleet.check_routing()
    await fleet.until_blamed(f"node 127.0.0.1:{frozen.port}: Redis does not answer")
    await fleet.until_shared()
    await fleet.replicas[0].until_stored(owners.index(cluster.owner(BUS)))
    frozen.thaw()


async def take_the_cluster_down(fleet):
    """A node that knows of a slot without an owner refuses every key."""
    node = fleet.cluster.owner(BUS)
    slot = await node.call("CLUSTER", "KEYSLOT", BUS)
    await node.call("CLUSTER", "DELSLOTS", slot)
    await fleet.until_blamed("The cluster is down")
    await fleet.check_routing()
    await node.call("CLUSTER", "ADDSLOTS", slot)


# One test, since a cluster takes 2 s to form.
async def test_the_store_works_on_a_cluster_through_a_resharding_outages_and_a_failover(rig):
    cluster = await RedisCluster.start(rig, f"user router on >secret {RIGHTS}")
    sample = await test_format.store_sample(cluster)
    await test_format.test_the_samples_blocks_open_whole(rig, cluster, sample)

    # This node redirects least: it has the key with which a link checks its server.
    seed = cluster.owner(f"{PREFIX}absent")
    plain = seed.url.replace("://", "://router:secret@")
    listed = cluster.url.replace("://", f"://router:secret@127.0.0.1:{free_port()},")
    check = await setup_checks.redis(RedisAddress.parse(plain), "blue")
    assert (check.status, "3 primaries" in check.detail) == ("pass", True)
    fleet = await Fleet.start(rig, cluster, listed, plain)
    await fleet.check_routing()
    await fleet.until_shared()
    await fleet.until_whole()
    assert not any(["refused_command" in (await each.store())["problems"] for each in fleet.replicas])
    assert [await node.keys(f"{PREFIX}*:head") for node in cluster.primaries] == [
        [head_key(name)] for name in fleet.names
    ]

    stored = (await fleet.replicas[0].post("/v1/responses", input="Hello", max_output_tokens=2)).json()
    assert (await fleet.replicas[1].http.get(f"/v1/responses/{stored['id']}")).json() == stored

    await reshard(fleet, seed)
    await freeze_a_node(fleet)
    await take_the_cluster_down(fleet)
    await cluster.fail_over(seed)  # It has the bus, and the plain URL names no other node.
    await fleet.check_routing()
    await fleet.until_shared()
    await fleet.until_whole()

    for replica in fleet.replicas:
        await replica.stop()
    newcomer = await fleet.join(listed)
    cached = [each.ranks[0].cached_hashes for each in fleet.engines]
    assert [await newcomer.hashes(worker) for worker in range(3)] == cached
    assert await newcomer.each("state") == ["ready", "draining", "ready"]

    for node in cluster.nodes:
        await node.kill()
    fleet.replicas = [newcomer, await fleet.join(listed)]
    await fleet.until_blamed("cannot read the Redis Cluster's slots")
    for replica in fleet.replicas:
        await replica.complete(tokens(100, 0))


async def test_a_url_that_does_not_suit_its_server_says_what_is_wrong(rig):
    lone, unformed = await rig.redis(), await rig.redis("cluster-enabled yes", f"cluster-port {free_port()}")
    for url, words in (
        (f"redis+cluster://127.0.0.1:{lone.port}", "Cluster mode is not enabled"),
        (f"redis+cluster://127.0.0.1:{unformed.port}", "no node has any yet"),
        (unformed.url, "Hash slot not served"),
        (f"{unformed.url}/3", "SELECT is not allowed in cluster mode"),
    ):
        gateway = await rig.router(redis=url, ready=False)
        await gateway.until_store("state", "down")
        assert words in (await gateway.store())["error"]
        assert (await setup_checks.redis(load_settings({"redis": url}, {}).redis, "default")).status == "fail"
