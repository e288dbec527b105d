"""The two ways in which `kvrouter bench` runs a plan: against servers, and in virtual time."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import product

import click

from kvrouter.router.cli.running import raise_file_limit, run_until_signalled
from kvrouter.router.http.address import Address
from kvrouter.router.http.errors import UpstreamError
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.virtual import runner
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.simulator.loadgen import terminal
from kvrouter.simulator.loadgen.client import Client, ClientOptions, Http
from kvrouter.simulator.loadgen.load import LoadGenerator
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.loadgen.results import Method, Run, finished_run
from kvrouter.simulator.loadgen.stream import ReplyError
from kvrouter.simulator.workloads.plan import Plan
from kvrouter.simulator.workloads.warm_up import planned_requests

_LENGTH_HINT = "The prompts seem too long for this model: choose smaller sizes, or another workload."
_FORMAT_HINT = (
    "If the server takes no token ids, try --prompt-format text or chat. "
    "If it refuses a field, drop that with --extra-body."
)


def client_for(pool: ConnectionPool, address: Address, options: ClientOptions) -> Client:
    return Client(Http(partial(pool.request, address), UpstreamError), options)


def against_urls(
    servers: list[tuple[str, Address]], options: ClientOptions, plans: list[Plan], method: Method
) -> tuple[list[Run], bool]:
    """Runs each plan against each server in turn. Returns the runs, and whether a signal cut them short."""
    runs: list[Run] = []
    interrupted = False

    async def drive(pool: ConnectionPool, stop: asyncio.Event) -> None:
        clients = [client_for(pool, address, options) for _, address in servers]
        for client, (_, address) in zip(clients, servers, strict=True):
            try:
                await client.discover_model()
            except ReplyError as error:
                raise click.ClickException(f"{address.url}: {error}") from None
        for (client, (label, address)), plan in product(zip(clients, servers, strict=True), plans):
            if not stop.is_set():
                load = LoadGenerator(client, plan.stages, method.seed, method.duration_s)
                with _progress(label, plan, method) as on_progress:
                    await load.run(on_progress, stop)
                subject = {"url": address.url, "model": client.model, "prompt_format": options.prompt_format}
                warnings = [*load.warnings(), *_url_warnings(load.outcomes, plan)]
                runs.append(
                    finished_run(label, subject, method, plan.stages, load.outcomes, warnings=warnings)
                )

    async def main(stop: asyncio.Event) -> None:
        nonlocal interrupted
        with closing(ConnectionPool()) as pool:
            await drive(pool, stop)
        interrupted = stop.is_set()

    raise_file_limit()
    run_until_signalled(main)
    return runs, interrupted


def in_virtual_time(
    policies: list[tuple[str, str]], shed: bool, plans: list[Plan], method: Method
) -> tuple[list[Run], bool]:
    """Runs each plan under each policy in turn. Returns the runs, and whether a signal cut them short."""
    plan = plans[0]
    prefill, decode, workers = counts = plan.fleet.counts
    sizes = {"block_size": plan.fleet.block_size, "num_blocks": plan.fleet.num_blocks}
    shape = {"prefill": prefill, "decode": decode, "workers": workers, **sizes, "profile": plan.fleet.timing}
    fleet = VirtualFleet(
        prefill=prefill,
        decode=decode,
        unsplit=workers,
        block_size=plan.fleet.block_size,
        blocks=plan.fleet.num_blocks,
        tiers=plan.kvc_tiers,
        profile=plan.fleet.timing,
    )
    runs: list[Run] = []
    for (label, policy), plan in product(policies, plans):
        outcomes: list[Outcome] = []
        warnings: list[str] = []
        interrupted = False
        try:
            with _progress(label, plan, method, outcomes) as on_progress:
                runner.run(
                    policy,
                    fleet,
                    plan.stages,
                    method.ttft_target_s,
                    method.seed,
                    shed=shed,
                    on_progress=on_progress,
                    duration_s=method.duration_s,
                )
        except KeyboardInterrupt:
            interrupted = True
            warnings.append(
                "The run ended early, because it was interrupted. Unfinished requests are left out."
            )
        subject = {"policy": policy, "shed": shed, "fleet": shape, "kvc_tiers": plan.kvc_tiers}
        runs.append(
            finished_run(
                label, subject, method, plan.stages, outcomes, warnings=warnings, fleet_counts=counts
            )
        )
        if interrupted:
            return runs, True
    return runs, False


@contextmanager
def _progress(
    label: str, plan: Plan, method: Method, ended: list[Outcome] | None = None
) -> Iterator[Callable[[Outcome], None]]:
    outcomes, failed = [] if ended is None else ended, 0

    def on_progress(outcome: Outcome) -> None:
        nonlocal failed
        outcomes.append(outcome)
        failed += outcome.error is not None
        update(len(outcomes), failed)

    with terminal.progress(label, sum(planned_requests(plan.stages, method.duration_s))) as update:
        yield on_progress


def _url_warnings(outcomes: list[Outcome], plan: Plan) -> Iterator[str]:
    if outcomes and all(each.status in (400, 404, 422) for each in outcomes):
        yield _LENGTH_HINT if "length" in (outcomes[0].error or "") else _FORMAT_HINT
    if plan.kvc_tiers:
        yield "kvc_tiers had no effect: it describes simulated engines, and a server has its own caches."
