"""A router of several processes is one router to its clients, to Prometheus and to the admin API."""

import asyncio
import errno
import json
import os
import signal
import socket
from collections import Counter
from contextlib import suppress

import pytest

from kvrouter.router.cli import supervisor
from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import ConfigError
from tests.support.collector import Collector
from tests.support.process import KVROUTER, Command
from tests.support.rig import free_port, tokens
from tests.support.scrapes import values_of
from tests.support.stub import reply
from tests.support.waiting import eventually

SEVERAL = {"processes": "2", "port": "0"}


def logged(command, words):
    return [json.loads(line) for line in command.lines if line.startswith("{") and words in line]


def is_running(pid):
    """Its parent may be dead, and nothing may be there to reap it."""
    with suppress(ProcessLookupError, FileNotFoundError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(") ")[2][0] != "Z"
    return False


async def connect_to_each(rig, command, url, headers=None):
    """A client for each process, which sends one request. The access log shows who served it."""
    by_process = {}

    async def has_one_for_each():
        client = await rig.gateway(url)
        request_id = (await client.complete(tokens(64, 0), headers=headers)).headers["x-request-id"]
        by_process[json.loads(await command.line_with(request_id))["process"]] = client
        return len(by_process) == 2

    await eventually(has_one_for_each)
    return by_process


async def test_two_processes_are_one_router_through_a_death_an_outage_and_the_stop(rig, tmp_path):
    engine, redis, collector = await rig.engine(), await rig.redis(), Collector()
    config, first_key, second_key = tmp_path / "config.yaml", "a" * 20, "b" * 20
    config.write_text(f"worker: {engine.spec}\ntenants: [{{name: one, keys: [{first_key}]}}]\n")
    command = await Command.start(
        rig.stack,
        *(
            "serve",
            "--processes=2",
            "--port=0",
            "--admin-port=0",
            f"--redis={redis.url}",
            f"--config={config}",
        ),
        *("--shutdown-delay=0", "--hang-timeout=600", "--probe-interval=0.1"),
        OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"{await collector.over_http(rig)}/v1/metrics",
        TMPDIR=str(tmp_path),
    )
    listening = json.loads(await command.line_with('"listening"'))
    gateway = await rig.gateway(listening["url"], listening["admin_url"])
    await gateway.ready()
    headers, seen = {"authorization": f"Bearer {first_key}"}, [0]

    def served():
        return len(logged(command, '"request_id"'))

    async def counts_every_request():
        """Over a new connection each time, so that either process answers."""
        text = (await gateway.admin.get("/metrics", headers={"connection": "close"})).text
        seen.append(*values_of(text, "kvrouter_requests_total", outcome="ok"))
        assert seen[-2] <= seen[-1]
        return seen[-1] == served() and text

    clients = await connect_to_each(rig, command, gateway.url, headers)
    turn = {"path": "/v1/responses", "headers": headers, "max_output_tokens": 2}
    first_turn = await clients[0].post(input="Remember the walrus.", **turn)
    opening = first_turn.json()
    second_turn = await clients[1].post(input="And?", previous_response_id=opening["id"], **turn)
    assert second_turn.json()["usage"]["input_tokens"] > opening["usage"]["input_tokens"]
    for each in (first_turn, second_turn):
        await command.line_with(each.headers["x-request-id"])
    text = await eventually(counts_every_request)
    assert values_of(text, "kvrouter_e2e_request_latency_seconds_count") == [served()]
    assert values_of(text, "kvrouter_replicas") + values_of(text, "kvrouter_processes") == [1, 2]
    replica = (await gateway.store())["replica"]
    await gateway.until_store("processes", [f"{replica}/0", f"{replica}/1"])
    assert (await gateway.store())["replicas"] == [replica]
    await eventually(gateway.holds_lease)

    async def admin_api_agrees():
        traffic, requests, decisions = [
            (await gateway.admin.get(f"/admin/{each}?period=900")).json()
            for each in ("traffic", "requests", "decisions")
        ]
        tenants = (await gateway.admin.get("/admin/tenants")).json()["tenants"]
        counts = [each["requests"].get("ok") for each in (traffic, traffic["period"])]
        counts.append(sum(each["requests"] for each in tenants))
        lengths = len(requests["requests"]), len(decisions["decisions"])
        return {*counts, *lengths, (await gateway.rank())["routed_requests"]} == {served()}

    await eventually(admin_api_agrees)
    assert sum(values_of(text, "kvrouter_tenant_requests_total", tenant="one")) == served()
    assert await redis.keys("*responses*") == []

    # The first key is revoked, and the file is then spoilt. A replacement must know only the second.
    await eventually(lambda: len(logged(command, "reloaded the config file")) == 2)  # Each does at its start.
    config.write_text(config.read_text().replace(first_key, second_key))
    command.process.send_signal(signal.SIGHUP)
    await eventually(
        lambda: (
            {each.get("process") for each in logged(command, "reloaded the config file")[2:]} == {None, 0, 1}
        )
    )
    config.write_text("tenants: [")
    os.kill(listening["pids"][0], signal.SIGKILL)
    await command.line_with("process 0 was killed by signal 9, and is being replaced")
    gateway = await rig.gateway(listening["url"], listening["admin_url"])
    assert (await gateway.http.get("/ready")).status_code == 200
    await eventually(counts_every_request)
    await eventually(lambda: len(logged(command, "loaded a tokenizer")) == 3, within=60)
    await gateway.ready()
    headers = {"authorization": f"Bearer {second_key}"}
    await connect_to_each(rig, command, gateway.url, headers)
    assert values_of(await eventually(counts_every_request), "kvrouter_process_restarts_total") == [1]

    await redis.kill()
    clients = await connect_to_each(rig, command, gateway.url, headers)
    for client in clients.values():  # It has outlasted both the process that made it and Redis.
        assert (await client.http.get(f"/v1/responses/{opening['id']}", headers=headers)).json() == opening
    await eventually(counts_every_request)
    await gateway.ready()

    # Each process gets the signal, as under systemd, and each has a request to finish.
    engine.pause()
    before = len(engine.requests)
    running = [client.begin(tokens(64, 0), headers=headers) for client in clients.values()]
    await eventually(lambda: len(engine.requests) == before + 2)
    for pid in (listening["pids"][1], command.process.pid):
        os.kill(pid, signal.SIGTERM)
    await eventually(lambda: len(logged(command, '"stopping"')) == 2)
    engine.resume()
    assert [(await each).status_code for each in running] == [200, 200]
    assert await command.ended() == 0
    points = collector.metrics["kvrouter_requests_total"].sum.data_points
    assert sum(point.as_double for point in points) == served()
    assert (len(logged(command, '"listening"')), list(tmp_path.glob("kvrouter-*"))) == (1, [])


async def test_killing_the_supervisor_leaves_no_process_and_frees_the_port(rig, tmp_path):
    stub, port = await rig.stub(routes={"/v1/completions": reply({})}), free_port()
    flags = f"--processes=2 --port={port} --redis=127.0.0.1:{free_port()}"
    script = f"exec {KVROUTER} serve {flags} --config <(echo 'worker: {stub.url}')"
    command = await Command.start_program(
        rig.stack, ["bash", "-c", script], os.environ | {"TMPDIR": str(tmp_path)}
    )
    listening = json.loads(await command.line_with('"listening"'))
    gateway = await rig.gateway(listening["url"])
    await gateway.ready()  # From a config that could be read only once, and without Redis.

    frozen = listening["pids"][1]
    os.kill(frozen, signal.SIGSTOP)
    try:
        assert (await (await rig.gateway(gateway.url)).post(prompt=[1])).status_code == 200
    finally:
        os.kill(frozen, signal.SIGCONT)
    await command.kill()
    await eventually(lambda: not any(map(is_running, listening["pids"])))

    def is_port_free():
        """A process that shows as ended keeps its sockets until its last thread has gone."""
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED

    await eventually(is_port_free)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("program", "ending"),
    [("exit 3", "exited with status 3"), ("exec sleep 600", "was killed after .* s without a sign of life")],
)
async def test_a_crash_loop_ends_the_router(monkeypatch, caplog, program, ending):
    monkeypatch.setattr(supervisor, "_COMMAND", ("sh", "-c", program))
    monkeypatch.setattr(supervisor, "_RESTART_DELAYS_S", (0, 0))
    monkeypatch.setattr(supervisor, "_LOOK_S", 0.001 if "sleep" in program else 1)
    settings = load_settings({**SEVERAL, "redis": "127.0.0.1:1"}, {})
    with pytest.raises(supervisor.CrashLoopError, match=f"has died 3 times in a row, and last {ending}"):
        await supervisor.supervise(settings, asyncio.Event())
    replaced = Counter(each.message[:9] for each in caplog.records if "being replaced" in each.message)
    assert max(replaced.values()) == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"processes": "2"}, "share their load through Redis, so give --redis"),
        ({"processes": "65"}, "at most 64 processes"),
        ({"processes": "0"}, "above 0"),
    ],
)
def test_what_several_processes_need_is_said_at_start(flags, words):
    with pytest.raises(ConfigError, match=f"--processes: .*{words}"):
        load_settings(flags, {})
