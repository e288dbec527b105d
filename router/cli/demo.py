"""kvrouter demo"""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import dataclass

import click
import httpx

from router.api.server import run_router
from router.cli.running import run_until_signalled
from router.cli.simulate import simulated_fleet
from router.config.settings import Settings
from router.config.worker_spec import Role, WorkerSpec
from router.proxy.address import Address
from router.telemetry.logs import configure_logs
from simulator.traffic import Conversation, conversations

_WORKERS = {"prefill-1": "prefill", "prefill-2": "prefill", "decode-1": "decode", "decode-2": "decode"}
_USERS = 3
_THINKING_S = 2.0
_START_PATIENCE_S = 60

_INTRODUCTION = """\
kvrouter is serving {url} in front of 2 prefill and 2 decode engines, all simulated.

Try a request. Send it twice, and x-kvrouter-cached-tokens shows the hit:

  curl -i {url}/v1/chat/completions -H 'content-type: application/json' \\
    -d '{example}'

Look inside with `kvrouter status --url {url}`, or open {url}/docs. Ctrl-C stops the demo.

USER TURN  PREFILL    DECODE     PROMPT  PREDICTED  CACHED  HIT RATE SO FAR"""
_EXAMPLE = {
    "model": "sim",
    "messages": [
        {"role": "user", "content": "Please tell me which workers hold this prompt in their cache, and why."}
    ],
}


@dataclass
class _Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0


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
    async with simulated_fleet(list(_WORKERS.values()), block_inactive=True) as engines:
        specs = tuple(
            WorkerSpec(Address.parse(engine.url), Role(engine.config.role), name, defined_in="the demo")
            for name, engine in zip(_WORKERS, engines, strict=True)
        )
        async with (
            run_router(Settings(workers=specs, port=port)) as running,
            httpx.AsyncClient(base_url=running.url, timeout=60, trust_env=False) as client,
            asyncio.TaskGroup() as tasks,
        ):
            async with asyncio.timeout(_START_PATIENCE_S):
                while (await client.get("/ready")).status_code != 200:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            click.echo(_INTRODUCTION.format(url=running.url, example=json.dumps(_EXAMPLE)))
            if duration is not None:
                asyncio.get_running_loop().call_later(duration, stop.set)
            script, totals = enumerate(conversations(seed=0), 1), _Totals()
            users = [tasks.create_task(_chat(client, script, totals, seat)) for seat in range(_USERS)]
            await stop.wait()
            for user in users:
                user.cancel()


async def _chat(
    client: httpx.AsyncClient, script: Iterator[tuple[int, Conversation]], totals: _Totals, seat: int
) -> None:
    await asyncio.sleep(seat * _THINKING_S / _USERS)
    for user, conversation in script:
        messages = [{"role": "system", "content": conversation.system}]
        for turn, question in enumerate(conversation.questions, 1):
            messages.append({"role": "user", "content": question})
            reply = await client.post("/v1/chat/completions", json={"model": "sim", "messages": messages})
            click.echo(f"{user:4} {turn:4}  {_report(reply, totals)}")
            if reply.status_code == 200:
                messages.append(
                    {"role": "assistant", "content": reply.json()["choices"][0]["message"]["content"]}
                )
            await asyncio.sleep(_THINKING_S)


def _report(reply: httpx.Response, totals: _Totals) -> str:
    if reply.status_code != 200:  # Someone has drained the workers, say.
        return f"{reply.status_code} {reply.json()['error']['message']}"
    usage = reply.json()["usage"]
    prompt, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    totals.prompt_tokens += prompt
    totals.cached_tokens += cached
    prefill, decode, predicted = (
        reply.headers[f"x-kvrouter-{name}"] for name in ("prefill", "decode", "cached-tokens")
    )
    hit = click.style(f"{cached:7}", fg="green" if cached else "yellow")
    rate = totals.cached_tokens / totals.prompt_tokens
    return f"{prefill:10} {decode:10} {prompt:6} {predicted:>10} {hit} {rate:16.0%}"
