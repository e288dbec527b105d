"""Redis fails, in each way that it can, and routing does not."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import trustme

from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import ConfigError
from tests.support.rig import free_port, prefill_of, tokens, warm
from tests.support.waiting import eventually


class Conversations:
    """Three users take turns without a pause, through each replica in turn, and must stay where they are."""

    def __init__(self, replicas, engines):
        self._turns = 0
        self.task = asyncio.create_task(self._converse(replicas, engines))

    async def _converse(self, replicas, engines):
        homes = {}
        while True:
            for user in range(3):
                reply = await replicas[self._turns % 2].complete(tokens(1000 + 16 * self._turns, user))
                assert homes.setdefault(user, prefill_of(reply)) == prefill_of(reply)
            for replica in replicas:
                await replica.until_mirrors(engines)
            self._turns += 1

    async def go_on(self):
        goal = self._turns + 3
        await eventually(lambda: self._turns >= goal or self.task.done())
        assert not self.task.done(), self.task.exception()


@asynccontextmanager
async def failing(redis, fault):
    if fault == "killed":
        await redis.kill()
        yield
        await redis.start()
    elif fault == "frozen":
        redis.freeze()
        yield
        redis.thaw()
    else:
        await redis.call(*(["FLUSHALL"] if fault == "emptied" else ["CONFIG", "SET", "maxmemory", "1"]))
        yield
        await redis.call("CONFIG", "SET", "maxmemory", "0")


@pytest.mark.parametrize("fault", ["killed", "frozen", "emptied", "out of memory"])
async def test_fault_33_requests_and_affinity_go_on_and_the_replicas_refill_redis(rig, redis, fault):
    *fixed, added = engines = await rig.engines(3, replay=False)
    replicas = [await rig.router(*fixed) for _ in range(2)]
    await replicas[0].admin.post("/admin/workers", json={"url": added.url})
    await eventually(lambda: added.ranks[0].subscribers == 2)
    await replicas[1].until("state", ["ready"] * 3)
    conversations = Conversations(replicas, engines)
    await conversations.go_on()
    async with failing(redis, fault):
        await conversations.go_on()
        for replica in replicas:
            if fault == "emptied":
                await eventually(
                    lambda replica=replica: replica.metric("store_problems_total", reason="emptied")
                )
            else:
                state = "full" if fault == "out of memory" else "down"
                await replica.until_store("state", state)
                assert (await replica.store())["error"]
                assert await replica.metric("store_state", state=state) == 1
        await conversations.go_on()
    await conversations.go_on()
    conversations.task.cancel()

    for replica in replicas:
        await replica.until("inflight_requests", [0] * 3)
        await replica.until_mirrors(engines)
        await replica.until_store("state", "ok")
        for worker in range(3):
            await replica.until_stored(worker)
    for replica in replicas:
        await replica.stop()
    newcomer = await rig.router(*fixed)
    assert [await newcomer.hashes(worker) for worker in range(3)] == [
        each.ranks[0].cached_hashes for each in engines
    ]


async def test_fault_33_no_request_waits_for_a_redis_that_never_answers(rig, redis, monkeypatch):
    monkeypatch.setattr(
        "kvrouter.state.redis.link.TIMEOUT_S", 600
    )  # So a call that is awaited would hang the test.
    engines = await rig.engines(3, replay=False)
    conversations = Conversations([await rig.router(*engines) for _ in range(2)], engines)
    await conversations.go_on()
    async with failing(redis, "frozen"):
        await conversations.go_on()
    conversations.task.cancel()


async def test_a_replica_that_cannot_hear_the_others_says_so(rig, redis):
    engine = await rig.engine()
    await rig.router(engine)
    await redis.call("CONFIG", "SET", "maxclients", "3")  # Each replica has two connections.
    await (await rig.router(engine)).until_store("state", "down")


async def test_a_dead_engine_does_not_keep_the_store_refilling(rig, redis):
    dead, alive = await rig.engines(2)
    gateway = await rig.router(dead, alive)
    await redis.kill()
    await warm(dead, prompt=tokens(100, 0))
    await gateway.until_mirrors([dead, alive])
    await dead.stop()
    await gateway.until("state", ["down", "ready"])
    await redis.start()
    await eventually(lambda: gateway.holds_lease(1))
    await gateway.until_store("state", "ok")
    assert (await gateway.store())["lag_seconds"] == 0


async def test_the_lag_grows_while_redis_is_down_and_changes_made_meanwhile_are_kept(rig, redis):
    engine, gone = await rig.engines(2)
    gateway = await rig.router(f"{engine.url},name=w")
    await gateway.admin.post("/admin/workers", json={"url": gone.url, "name": "gone"})
    await redis.call("SAVE")
    await redis.kill()
    await warm(engine, prompt=tokens(100, 0))
    await eventually(lambda: gateway.metric("store_lag_seconds"))
    assert (await gateway.admin.delete("/admin/workers/gone")).status_code == 200
    await gateway.admin.post("/admin/workers/w/drain")
    await redis.start()  # From the snapshot, which still lists the removed worker.
    await gateway.until_store("lag_seconds", 0)
    later = await rig.router(f"{engine.url},name=w", ready=False)
    await later.until("state", ["draining"])
    assert await gateway.each("id") == ["w"]


async def test_a_router_starts_and_stops_while_redis_is_frozen(rig, redis):
    redis.freeze()
    gateway = await rig.router(await rig.engine())
    await gateway.complete([1, 2])
    await gateway.until_store("state", "down")
    await gateway.stop()


async def test_an_acl_user_needs_only_its_own_fleets_keys(rig, caplog):
    commands = "+ping +select +eval +@read +@write -@dangerous"
    server = await rig.redis("requirepass other", f"user router on >p@ss/word ~kvrouter:v1:blue:* {commands}")
    engine = await rig.engine()
    for login in ("router:wrong-secret@", ""):
        refused = await rig.router(engine, redis=f"redis://{login}127.0.0.1:{server.port}")
        assert "password" in (await refused.store())["error"]

    url = f"redis://router:p%40ss%2Fword@127.0.0.1:{server.port}/3"
    first, second = [await rig.router(engine, redis=url, fleet="blue") for _ in range(2)]
    await first.complete(tokens(100, 0))
    await second.until_mirrors([engine])
    await second.until_stored()
    store = await second.store()
    assert (store["state"], store["problems"], len(store["replicas"])) == ("ok", {}, 2)
    shown = str([store, await refused.store(), *map(vars, caplog.records)])
    assert not any(secret in shown for secret in ("wrong-secret", "p@ss", "p%40ss"))


async def test_tls_is_verified(rig, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    files = [f"tls-{kind}-file {tmp_path}/server.pem" for kind in ("cert", "key")]
    await rig.redis(f"tls-port {port}", "tls-auth-clients no", *files)
    engine = await rig.engine()
    untrusting = await rig.router(engine, redis=f"rediss://127.0.0.1:{port}")
    assert "CERTIFICATE_VERIFY_FAILED" in (await untrusting.store())["error"]
    trusting = await rig.router(engine, redis=f"rediss://127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem")
    await eventually(trusting.holds_lease)


async def test_sentinel_leads_the_routers_to_the_new_primary(rig):
    primary = await rig.redis("repl-diskless-sync-delay 0")
    standby = await rig.redis(f"replicaof 127.0.0.1 {primary.port}")

    async def is_in_step():
        return b"master_link_status:up" in await standby.call("INFO", "replication")

    await eventually(is_in_step)
    sentinel = await rig.redis(
        "requirepass watch",
        f"sentinel monitor group 127.0.0.1 {primary.port} 1",
        "sentinel down-after-milliseconds group 1000",
        "sentinel failover-timeout group 2000",
        is_sentinel=True,
    )
    url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/group?sentinel_password=watch"
    engine = await rig.engine(replay=False)
    gateway = await rig.router(engine, redis=url)
    await gateway.complete(tokens(100, 0))
    await gateway.until_mirrors([engine])
    await gateway.until_stored()
    await primary.kill()
    await gateway.complete(tokens(100, 1))
    await gateway.until_mirrors([engine])
    await gateway.until_stored()
    await gateway.stop()
    assert await (await rig.router(engine, redis=standby.url)).each("cached_blocks") == [12]


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("cache", "redis://cache:6379/0"),
        ("REDIS://:hunter2@cache:7000/2/", "redis://cache:7000/2"),
        ("redis://me:hunter2/#?@[::1]?db=1", "redis://[::1]:6379/1"),
        ("rediss+sentinel://hunter2@a,b:1/group/4", "rediss+sentinel://a:26379,b:1/group/4"),
        ("rediss+cluster://hunter2@a,[::1]:7000", "rediss+cluster://a:6379,[::1]:7000/0"),
        ("unix:///run/redis.sock", "unix:///run/redis.sock?db=0"),
    ],
)
def test_redis_urls(typed, shown):
    settings = load_settings({"redis": typed}, {})
    assert (str(settings.redis), "hunter2" in repr(settings)) == (shown, False)


@pytest.mark.parametrize("typed", ["a+b/c#d?e", "a%2Bb%2Fc%23d%3Fe"])
def test_passwords_in_a_redis_url_are_read_whole_whether_or_not_they_are_escaped(typed):
    url = f"redis+sentinel://me:{typed}@cache/group?sentinel_password={typed}"
    options = load_settings({"redis": url}, {}).redis.options
    assert options["password"] == options["sentinel_password"] == "a+b/c#d?e"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("http://:hunter2@cache", "must start with one of redis://"),
        ("redis://:hunter2@cache:port", "invalid host or port"),
        ("redis://:hunter2@cache/zero", "must be a number"),
        ("redis://cache?password=hunter2", "unknown option"),
        ("redis://cache?ssl_cert_reqs=none", "starts with rediss"),
        ("rediss://cache?ssl_ca_certs=/nowhere", "/nowhere does not exist"),
        ("redis+sentinel://cache/group?sentinel_password=a@hunter2/b", "as %40"),
        ("redis+sentinel://:hunter2@cache", "names its group"),
        ("redis+cluster://:hunter2@cache/2", "has only database 0"),
        ("redis://:hunter2@a:7000,b:7000", "needs redis.cluster://"),
    ],
)
def test_a_bad_redis_url_is_named_without_its_password(typed, words):
    with pytest.raises(ConfigError, match=f"--redis: redis: .*{words}") as raised:
        load_settings({"redis": typed}, {})
    assert "hunter2" not in str(raised.value)
