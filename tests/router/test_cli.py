"""The commands, as processes."""

import json
import re

import pytest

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


async def test_the_demo_shows_hits_and_its_example_works(rig):
    demo = await Command.start(rig.stack, "demo", "--port", "0")
    url = re.search(r"http://\S+", await demo.line_with("is serving"))[0]
    example = json.loads((await demo.line_with("-d '")).split("'")[1])
    gateway = await rig.gateway(url)
    # A repeat may go to the other prefill worker, if the demo's own traffic keeps the first one busy.
    replies = [await gateway.chat(**example) for _ in range(4)]
    assert any(int(reply.headers["x-kvrouter-cached-tokens"]) for reply in replies)
    await eventually(lambda: re.search(r"decode-\d +\d+ +([1-9]\d*) +\1 ", demo.output))
    demo.process.terminate()
    assert await demo.ended() == 0
    assert "Traceback" not in demo.output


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
