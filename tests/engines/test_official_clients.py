"""The official clients do multi-turn work with tools on a real vLLM pair, while the dashboard watches."""

import asyncio
import re
import subprocess
from pathlib import Path

import pytest

from tests.engines.launch import HOME, MODEL, WEIGHTS, vllm
from tests.engines.session import Session
from tests.support.browser import open_tab
from tests.support.tool_use import QUESTIONS, WAYS, Work

pytestmark = pytest.mark.timeout(1500)
PARSERS = "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes"
TEMPLATE = r"""
{%- for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}{{ '\n' }}{% endfor %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if messages[-1].role == 'tool' %}<no_call>{% endif %}
{{- '<|im_start|>assistant\n' }}"""


async def test_each_client_calls_its_tool_and_answers_twice(rig, tmp_path):
    writer = [HOME / "vllm/bin/python", Path(__file__).with_name("reciting_model.py"), WEIGHTS, tmp_path]
    await asyncio.to_thread(subprocess.run, writer, check=True)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    transfer = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
    flags = f"--dtype float32 --model {tmp_path} {PARSERS}"
    prefill, decode = [
        vllm(rig.stack, f"clients-{name}", transfer | {"kv_role": role}, flags=flags)
        for name, role in [("prefill", "kv_producer"), ("decode", "kv_consumer")]
    ]
    workers = [f"--prefill={prefill.url},name=p", f"--decode={decode.url},name=d"]
    session = await Session.start(rig, [prefill, decode], workers)
    gateway, clients = session.gateway, session.clients

    async with open_tab() as tab:
        await tab.open(gateway.url)
        await tab.shows("#health-answer", "Prefill ready1 of 1Decode ready1 of 1")
        for stream in (False, True):
            for name, way in WAYS.items():
                await way(clients, work := Work(MODEL, stream))
                print(f"\n  {name:31} {work}", end=" ")
                assert [each.strip() for each in work.answers] == [
                    "Skies look bright🌞 so halt never ever."
                ] * 2
                work.check()
        requests = 2 * len(WAYS) * 2 * len(QUESTIONS)
        assert await gateway.metric("requests_total", outcome="ok") == requests
        # Decode has computed at most each prompt's last token, so it read <no_call> from prefill's KV.
        assert await decode.computed_tokens() <= requests
        print(f"\n  cached: {await gateway.metric('cached_tokens_total')}", end=" ")
        print(f"predicted: {await gateway.metric('predicted_cached_tokens_total')}", end=" ")

        answer = await clients.ask("responses", QUESTIONS[0])
        field = tab.page.get_by_label("What happened to a request?")
        await field.fill(answer.headers["x-request-id"])
        await field.press("Enter")
        await tab.shows("#found", re.compile("/v1/responses.*Attempt 1: ok", re.S))
        await tab.shows("#routing-answer", re.compile(r"Predicted hits[1-9]\d?%Delivered hits[1-9]\d?%"))
        await tab.shows("#health-answer", re.compile("^Yes"))
        assert tab.faults() == []
    await session.assert_all_is_well()
