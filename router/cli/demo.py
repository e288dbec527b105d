"""kvrouter demo"""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import click
import httpx

from kvrouter.router.app.run import run_router
from kvrouter.router.cli.logs import configure_logs
from kvrouter.router.cli.program import program_name
from kvrouter.router.cli.running import run_until_signalled
from kvrouter.router.cli.simulate import simulated_fleet
from kvrouter.router.config.settings import Settings
from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.http.address import Address
from kvrouter.router.protocol import sse
from kvrouter.simulator.traffic import Conversation, conversations
from kvrouter.simulator.words import COMMON_WORDS

_WORKERS = {"prefill-1": "prefill", "prefill-2": "prefill", "decode-1": "decode", "decode-2": "decode"}
# Too few to hold all the conversations, so that the dashboard soon shows evictions.
_NUM_BLOCKS = 320
_USERS = 12
_ATTACHED_WORDS = 700
_THINK_TIME_S = (0.5, 7.0)
_ARRIVAL_GAP_S = 0.15
_ROWS_PER_HEADING = 20
_START_TIMEOUT_S = 60

_INTRODUCTION = """\
kvrouter is serving {url} in front of 2 prefill and 2 decode engines, all simulated.

Watch it live at {url}/dashboard. The caches are a little too small, as it will soon tell you.

Try a request. Repeat it, and x-kvrouter-cached-tokens shows the hit:

  curl -i {url}/v1/chat/completions -H 'content-type: application/json' \\
    -d '{example}'

Look inside:

  {program} status --url {url}

The API is described at {url}/docs. Ctrl-C stops the demo."""
_HEADING = "\nUSER TURN  PREFILL    DECODE     PROMPT  PREDICTED  CACHED  HIT RATE SO FAR    {url}"
# Requests are streamed, so that the dashboard has inter-token latencies to show.
_STREAMED = {"model": "sim", "stream": True, "stream_options": {"include_usage": True}}
_EXAMPLE = {
    "model": "sim",
    "messages": [
        {"role": "user", "content": "Please tell me which workers hold this prompt in their cache, and why."}
    ],
}


@dataclass
class _Table:
    """Prints a row for each reply. The heading is repeated, to keep the dashboard's URL on screen."""

    dashboard_url: str
    rows: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def add(self, user: int, turn: int, text: str) -> None:
        if self.rows % _ROWS_PER_HEADING == 0:
            click.echo(_HEADING.format(url=self.dashboard_url))
        self.rows += 1
        click.echo(f"{user:4} {turn:4}  {text}")

    def add_served(self, user: int, turn: int, headers: httpx.Headers, usage: dict[str, Any]) -> None:
        prompt, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        self.prompt_tokens += prompt
        self.cached_tokens += cached
        prefill, decode, predicted = (
            headers[f"x-kvrouter-{name}"] for name in ("prefill", "decode", "cached-tokens")
        )
        hit = click.style(f"{cached:7}", fg="green" if cached else "yellow")
        rate = self.cached_tokens / self.prompt_tokens
        self.add(user, turn, f"{prefill:10} {decode:10} {prompt:6} {predicted:>10} {hit} {rate:16.0%}")


@click.command()
@click.option(
    "--port", envvar="KVROUTER_PORT", type=click.IntRange(0, 65535), default=8080, show_default=True
)
@click.option("--duration", type=click.FloatRange(0), metavar="SECONDS", help="Stop by itself after so long.")
def demo(port: int, duration: float | None) -> None:
    """Run the router with a simulated 2+2 fleet and light traffic. It needs no network, model or Redis."""
    configure_logs("warning")
    run_until_signalled(lambda stop: _run(port, duration, stop))


async def _run(port: int, duration: float | None, stop: asyncio.Event) -> None:
    async with simulated_fleet(
        list(_WORKERS.values()), block_inactive=True, num_blocks=_NUM_BLOCKS
    ) as engines:
        specs = tuple(
            WorkerSpec(Address.parse(engine.url), Role(engine.config.role), name, defined_in="the demo")
            for name, engine in zip(_WORKERS, engines, strict=True)
        )
        async with (
            run_router(Settings(workers=specs, port=port, shutdown_grace=0)) as running,
            httpx.AsyncClient(base_url=running.url, timeout=60, trust_env=False) as client,
            asyncio.TaskGroup() as tasks,
        ):
            async with asyncio.timeout(_START_TIMEOUT_S):
                while (await client.get("/ready")).status_code != 200:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            click.echo(
                _INTRODUCTION.format(url=running.url, example=json.dumps(_EXAMPLE), program=program_name())
            )
            if duration is not None:
                asyncio.get_running_loop().call_later(duration, stop.set)
            script, table = enumerate(conversations(seed=0), 1), _Table(f"{running.url}/dashboard")
            users = [tasks.create_task(_chat(client, script, table, slot)) for slot in range(_USERS)]
            await stop.wait()
            for user in users:
                user.cancel()


async def _chat(
    client: httpx.AsyncClient, script: Iterator[tuple[int, Conversation]], table: _Table, slot: int
) -> None:
    random = Random(slot)
    await asyncio.sleep(slot * _ARRIVAL_GAP_S)
    for user, conversation in script:
        attachment = " ".join(random.choices(sorted(COMMON_WORDS), k=_ATTACHED_WORDS))
        messages = [
            {"role": "system", "content": f"{conversation.system}\nThe customer's file: {attachment}"}
        ]
        for turn, question in enumerate(conversation.questions, 1):
            messages.append({"role": "user", "content": question})
            reply = await client.post("/v1/chat/completions", json={**_STREAMED, "messages": messages})
            *deltas, last = _events(reply)
            if "error" in last:  # For example, the workers have been drained.
                table.add(user, turn, f"{reply.status_code} {last['error']['message']}")
            else:
                table.add_served(user, turn, reply.headers, last["usage"])
                text = "".join(each["choices"][0]["delta"].get("content") or "" for each in deltas)
                messages.append({"role": "assistant", "content": text})
            await asyncio.sleep(random.uniform(*_THINK_TIME_S))


def _events(reply: httpx.Response) -> list[dict[str, Any]]:
    if reply.status_code != 200:
        return [reply.json()]
    return [json.loads(each) for each in sse.payloads(reply.content) if each.strip() != b"[DONE]"]
