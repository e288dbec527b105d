"""kvrouter simulate"""

import asyncio
import gc
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from kvrouter.router.cli.program import program_name
from kvrouter.router.cli.running import run_until_signalled
from kvrouter.router.config.values import ConfigError
from kvrouter.simulator.config import CONNECTORS, EngineConfig
from kvrouter.simulator.engine import Engine
from kvrouter.simulator.tokenizer import write_tokenizer
from kvrouter.simulator.workloads.fleet import PROFILE_HELP
from kvrouter.simulator.workloads.profile_file import read_profile

_DEFAULT = EngineConfig()
_COUNT = click.IntRange(0, 1024)


def _address_of(_context: click.Context, _option: click.Parameter, host: str) -> str:
    """Resolves --host, because ZMQ binds only to an IP address."""
    if host == "localhost":
        return _DEFAULT.host
    try:
        return str(socket.getaddrinfo(host.strip("[]"), None)[0][4][0])
    except (OSError, UnicodeError):
        raise click.BadParameter(f"'{host}' has no address") from None


@click.command(context_settings={"show_default": True})
@click.option("--prefill", type=_COUNT, default=0, help="Number of prefill engines.")
@click.option("--decode", type=_COUNT, default=0, help="Number of decode engines.")
@click.option("--workers", "--worker", type=_COUNT, default=0, help="Number of unsplit engines.")
@click.option("--engine", "kind", type=click.Choice(["vllm", "sglang"], case_sensitive=False), default="vllm")
@click.option("--connector", type=click.Choice(CONNECTORS), help="The hand-off; by default nixl or sglang.")
@click.option("--tp-size", default=_DEFAULT.tp_size, help="LMCache: ports and notices per transfer.")
@click.option(
    "--lmcache-notify", default="tcp://127.0.0.1:7500", help="LMCache: where the router will listen."
)
@click.option(
    "--host",
    default=_DEFAULT.host,
    callback=_address_of,
    help="For a container: its own name or private address, by which the others reach it.",
)
@click.option("--port", type=int, default=8100, help="The first engine's port; 0 picks free ones.")
@click.option("--model", default=_DEFAULT.model)
@click.option("--adapter", "adapters", multiple=True, help="A LoRA adapter's name.")
@click.option("--ranks", default=_DEFAULT.ranks, help="Data-parallel ranks per engine.")
@click.option("--block-size", default=_DEFAULT.block_size)
@click.option("--num-blocks", default=_DEFAULT.num_blocks, help="KV blocks per rank.")
@click.option("--max-model-len", default=_DEFAULT.max_model_len, help="The longest prompt and reply.")
@click.option("--host-blocks", default=_DEFAULT.host_blocks, help="KV blocks in host memory, per rank.")
@click.option("--host-gb-per-sec", default=_DEFAULT.host_gb_per_sec, help="How fast they load.")
@click.option(
    "--storage-blocks", default=_DEFAULT.storage_blocks, help="KV blocks in storage, shared by all."
)
@click.option("--storage-gb-per-sec", default=_DEFAULT.storage_gb_per_sec, help="How fast they load.")
@click.option(
    "--profile", default=_DEFAULT.profile.name, type=read_profile, metavar="NAME|FILE", help=PROFILE_HELP
)
@click.option("--time-scale", default=_DEFAULT.time_scale, help="Multiplies every modelled duration.")
@click.option("--block-inactive", is_flag=True, help="Also publish BlockInactive.")
@click.option("--events", type=click.Choice(["bind", "off"]), default="bind")
@click.option("--topic", default=_DEFAULT.topic, help="The events' topic.")
@click.option("--replay/--no-replay", default=True)
@click.option("--seed", default=_DEFAULT.seed)
def simulate(prefill: int, decode: int, workers: int, port: int, **options: Any) -> None:
    """Run simulated engines. Without counts: 2 prefill and 2 decode, or 2 unsplit of SGLang."""
    if options["connector"] == "sglang":
        options["kind"] = "sglang"
    roles = ["prefill"] * prefill + ["decode"] * decode + ["worker"] * workers
    split = options["kind"] == "vllm" or options["connector"]
    roles = roles or (["prefill", "prefill", "decode", "decode"] if split else ["worker"] * 2)

    async def main(stop: asyncio.Event) -> None:
        async with simulated_fleet(roles, port, keep_requests=1, **options) as engines:
            click.echo(
                f"{len(engines)} simulated engines serve the model '{options['model']}'. Route to them with:"
            )
            flags = [f"--{each.config.role} {each.spec}" for each in engines]
            if any(each.config.handoff == "lmcache" for each in engines):
                flags.append(f"--lmcache-notify {options['lmcache_notify']}")
            click.echo(" ".join([program_name(), "serve", *flags]))
            await stop.wait()

    # Collect garbage rarely: a full pass over the block pools would stall every engine.
    gc.set_threshold(50_000, 50, 100)
    run_until_signalled(main)


@asynccontextmanager
async def simulated_fleet(
    roles: list[Any], first_port: int = 0, **options: Any
) -> AsyncIterator[list[Engine]]:
    async with AsyncExitStack() as stack:
        tokenizer = write_tokenizer(Path(stack.enter_context(TemporaryDirectory(prefix="kvrouter-"))))
        engines: list[Engine] = []
        for offset, role in enumerate(roles):
            port = first_port and first_port + offset
            try:
                config = EngineConfig(role=role, port=port, tokenizer_dir=tokenizer, **options)
                engine = Engine(config, storage=engines[0].storage if engines else None)
                engines.append(await stack.enter_async_context(engine))
            except ValueError as error:
                raise ConfigError(str(error)) from None
            except OSError as error:
                where = f"{config.bracketed_host}:{port}"
                raise ConfigError(f"cannot listen on {where}: {error.strerror or error}") from None
        yield engines
