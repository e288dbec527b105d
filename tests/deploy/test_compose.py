"""docker-compose.yml as Compose reads it, and its services as processes."""

import re
from pathlib import Path

import pytest

from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import seconds
from tests.deploy.containers import Container
from tests.deploy.tools import compose
from tests.deploy.traffic import check_that_a_prompt_is_found_again
from tests.support.rig import http_client

SIMULATED = {"router", "engines", "redis", "prometheus"}
ON_GPUS = {"router-gpu", "prefill", "decode", "redis", "prometheus"}


@pytest.mark.parametrize(
    ("flags", "environ", "expected"),
    [
        ([], {}, SIMULATED),
        (["--profile=simulated"], {}, SIMULATED),
        (["--profile=gpu"], {}, ON_GPUS),
        ([], {"COMPOSE_PROFILES": "gpu"}, ON_GPUS),
    ],
)
def test_each_profile_is_a_whole_stack_that_only_this_machine_reaches(flags, environ, expected):
    services = compose(*flags, **environ)["services"]
    assert services.keys() == expected
    assert all(service["healthcheck"]["test"] for service in services.values())
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert sorted((port["host_ip"], port["published"]) for port in published) == [
        ("127.0.0.1", port) for port in ("8080", "8081", "9090")
    ]
    # Ours are built, and have no name under which one could be pulled.
    assert all(("build" in service) != ("image" in service) for service in services.values())


@pytest.mark.parametrize(("typed", "grace"), [("", 600), ("45s", 45), ("1h30m", 5400), ("900", 900)])
def test_the_router_has_time_to_stop(typed, grace):
    router = compose(KVROUTER_SHUTDOWN_GRACE=typed)["services"]["router"]
    settings = load_settings({}, {name: value or "" for name, value in router["environment"].items()})
    assert settings.shutdown_grace == grace
    assert seconds(router["stop_grace_period"]) > settings.shutdown_delay + grace + 10


async def up(rig, folder, image, project, stand_ins):
    """Starts each service after those that it depends on, and waits for their own health checks."""
    services, hosts, containers = project["services"], {}, {}
    for name, service in services.items():
        ours = image if "build" in service or name in stand_ins else None
        containers[name] = Container(rig.stack, folder, ours, hosts)
        aliases = (service["networks"]["default"] or {}).get("aliases", [])
        hosts |= dict.fromkeys([name, *aliases], containers[name].address)

    async def until_healthy(name):
        async def is_healthy():
            return (await containers[name].execute(*services[name]["healthcheck"]["test"][1:]))[0] == 0

        await containers[name].until(is_healthy)

    for name, service in sorted(services.items(), key=lambda each: "depends_on" in each[1]):
        for needed in service.get("depends_on", []):
            await until_healthy(needed)
        for mount in service.get("configs", []):
            containers[name].write(mount["target"], text_of(project["configs"][mount["source"]]))
        program = image.entrypoint if "build" in service else ["prometheus"] * (name == "prometheus")
        environ = {key: value for key, value in service.get("environment", {}).items() if value is not None}
        await containers[name].start(stand_ins.get(name) or [*program, *service["command"]], environ)
    for name in services:
        await until_healthy(name)
    return containers


def text_of(config):
    return config.get("content") or Path(config["file"]).read_text()


async def until_queries_answer(prometheus, *queries):
    async with http_client(prometheus.url(9090)) as client:

        async def all_answer():
            replies = [await client.get("/api/v1/query", params={"query": each}) for each in queries]
            return all(reply.json()["data"]["result"] for reply in replies)

        await prometheus.until(all_answer)
        return (await client.get("/api/v1/rules")).json()["data"]["groups"]


async def test_the_default_stack_routes_stores_and_is_scraped(rig, tmp_path, image):
    containers = await up(rig, tmp_path, image, compose(), {})
    router = containers["router"]
    gateway = await rig.gateway(router.url(8080), router.url(8081), "trial")
    await gateway.until("state", ["ready"] * 4)
    await check_that_a_prompt_is_found_again(gateway, gateway)
    await gateway.until_store("state", "ok")
    await gateway.until("warnings", [[]] * 4)
    assert (await gateway.admin.get("/dashboard", follow_redirects=True)).status_code == 200
    code, status = await router.execute("kvrouter", "status")
    assert (code, len(re.findall(" ready ", status))) == (0, 4)

    groups = await until_queries_answer(
        containers["prometheus"],
        'sum(up{job="kvrouter"}) == 2',
        "sum(kvrouter_cached_tokens_total) > 250",
        'count(kv_cache_usage_perc{job="kvrouter", engine_kind="vllm"}) == 4',
    )
    rules = [rule for group in groups for rule in group["rules"]]
    assert "KvrouterNoReadyWorker" in [rule["name"] for rule in rules]
    assert [rule["name"] for rule in rules if rule["health"] == "err"] == []
    assert [await each.stop() for each in containers.values()] == [0] * 4


async def test_the_gpu_stack_works_with_simulated_engines_in_place_of_vllm(rig, tmp_path, image):
    project = compose("--profile=gpu", KVROUTER_API_KEY="client", KVROUTER_ADMIN_KEY="operator")
    stand_ins = {
        role: ["kvrouter", "simulate", f"--{role}=1", "--host=0.0.0.0", "--port=8000"]
        for role in ("prefill", "decode")
    }
    containers = await up(rig, tmp_path, image, project, stand_ins)
    router = containers["router-gpu"]
    gateway = await rig.gateway(router.url(8080), router.url(8081), "operator")
    await gateway.until("state", ["ready"] * 2)
    assert (await gateway.post(prompt="no key")).status_code == 401
    await check_that_a_prompt_is_found_again(gateway, gateway, "client")
    await until_queries_answer(containers["prometheus"], 'sum(kvrouter_requests_total{outcome="ok"}) == 2')
