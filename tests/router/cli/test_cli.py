"""The commands, as processes."""

import asyncio
import json
import os
import re
import shutil

import pytest
from click.testing import CliRunner

from kvrouter.router.cli.status import status as status_command
from tests.support.process import Command
from tests.support.rig import free_port
from tests.support.waiting import eventually


async def test_simulate_serve_and_status_work_together_and_log_no_secret(rig):
    engines = await Command.start(rig.stack, "simulate", "--port", "0", "--time-scale", "0")
    suggested = (await engines.line_with("kvrouter serve")).split()[1:]
    keys = {"KVROUTER_API_KEY": "secret-client", "KVROUTER_ADMIN_KEY": "secret-admin"}
    router = await Command.start(rig.stack, *suggested, "--port", "0", "--log-level", "DEBUG", **keys)
    gateway = await rig.gateway(await router.url())
    await gateway.ready()
    await gateway.complete("a secret prompt", headers={"authorization": "Bearer secret-client"})

    status = await Command.start(rig.stack, "status", "--url", gateway.url, **keys)
    assert await status.ended() == 0
    assert (
        re.findall(r"(prefill|decode) +ready +vllm +sim +1/1", status.output)
        == ["prefill"] * 2 + ["decode"] * 2
    )
    refused = await Command.start(rig.stack, "status", "--url", gateway.url)
    assert (await refused.ended(), "--admin-key" in refused.output) == (1, True)

    for command in (router, engines):
        command.process.terminate()
        assert await command.ended() == 0
    records = [json.loads(line) for line in router.lines]
    assert [record["outcome"] for record in records if record["message"] == "request"] == ["ok"]
    assert "secret" not in router.output


async def test_the_demo_shows_hits_its_commands_work_as_printed_and_it_stops_at_once(rig, tmp_path):
    (tmp_path / "curl").symlink_to(shutil.which("curl"))
    environ = {"PATH": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}

    async def typed(text):
        command = await Command.start_program(rig.stack, ["/bin/sh", "-c", text], environ, tmp_path)
        assert await command.ended() == 0, command.output
        return command.output

    demo = await Command.start(rig.stack, "demo", "--port", "0", **environ)
    await demo.line_with("Ctrl-C")
    request, status = re.findall(r"^  (\S(?:\\\n|.)*)\n\n", demo.output.partition("Ctrl-C")[0], re.M)
    # A repeat may go to the other prefill worker, if the demo's own traffic keeps the first one busy.
    assert re.search("x-kvrouter-cached-tokens: [1-9]", await typed("; ".join([request] * 4)))
    assert re.search("prefill-1 +prefill +ready", await typed(status))
    await eventually(lambda: re.search(r"decode-\d +\d+ +([1-9]\d*) +\1 ", demo.output))

    gateway = await rig.gateway(status.split()[-1])
    endless = {"model": "sim", "prompt": "Hi", "stream": True, "max_tokens": 4000, "ignore_eos": True}
    async with gateway.http.stream("POST", "/v1/completions", json=endless) as reply:
        demo.process.terminate()
        assert b"shutting_down" in await reply.aread()
    assert await demo.ended() == 0
    assert "Traceback" not in demo.output


@pytest.mark.parametrize("flags", [[], ["--json"]])
async def test_status_prints_no_control_character_that_an_engine_sent(rig, flags):
    name = "modèle\x1b]0;title\x07\x9b2J\r\n\u202e\x7f"
    gateway = await rig.router(await rig.engine(model=name))
    shown = await asyncio.to_thread(
        CliRunner().invoke, status_command, ["--url", gateway.url, *flags], color=True
    )
    assert shown.stdout.replace("\n", "").isprintable()
    if flags:
        assert json.loads(shown.stdout)["workers"][0]["models"] == [name]
    else:
        assert r"modèle\x1b]0;title\x07\x9b2J\r\n\u202e\x7f" in shown.stdout


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("serve --prefil a:1", 2, "--prefill"),
        ("serve --config missing.yaml", 2, "cannot read missing.yaml"),
        ("serve --port {taken}", 2, "Address already in use"),
        ("serve --check --worker gpu:8000/v1 --api-key secret", 0, '"api_key": "(set)"'),
        ("simulate --engine sglang --connector mooncake", 2, "needs kind 'vllm'"),
        ("status --url 127.0.0.1:{free}", 1, "no router answers"),
    ],
)
async def test_commands_that_end_at_once_say_why(rig, arguments, code, words):
    taken = (await rig.stub()).port
    command = await Command.start(rig.stack, *arguments.format(taken=taken, free=free_port()).split())
    assert (await command.ended(), words in command.output, "Traceback" in command.output) == (
        code,
        True,
        False,
    )
