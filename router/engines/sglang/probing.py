"""Discovery and health checks of SGLang."""

from dataclasses import replace
from typing import TypeVar

import msgspec
from msgspec import Struct

from kvrouter.events.sockets import EventSource
from kvrouter.router.config.worker_spec import WorkerSpec
from kvrouter.router.engines.client import ProbeError, StatusError, WorkerClient
from kvrouter.router.engines.endpoints import WILDCARDS, event_host, for_rank, on_node, reported_source
from kvrouter.router.engines.facts import EngineFacts, HealthReading, RankFacts, release_of
from kvrouter.router.engines.scrapes import Scrapes
from kvrouter.router.http.address import bracketed, is_loopback
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.stats.warnings import WorkerWarning

Info = TypeVar("Info")

_MAX_RANKS = 4096
# Earlier releases publish pages without their parents.
FIRST_USABLE_EVENTS = (0, 5, 10)
# Where /ready is missing, /health generates a token and may take 20 s to give up.
_HEALTH_TIMEOUT_S = 25.0
# /health_generate polls its scheduler once a second, and a running one answers by the second poll.
_RECOVERY_TIMEOUT_S = 2.5


class _Events(Struct):
    endpoint_port_base: int
    endpoint_host: str = "*"
    replay_endpoint_port_base: int | None = None
    block_size: int | None = None
    dp_size: int | None = None


class _EventsConfig(Struct):
    publisher: str = "null"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    bind: bool | None = None


class _SchedulerState(Struct):
    """The launch arguments of one rank's own node."""

    node_rank: int = 0
    host: str = "*"


class _ServerInfo(Struct):
    """The few fields that we need. The rest repeats the launch arguments, which may hold secrets."""

    version: str | None = None
    page_size: int | None = None
    dp_size: int | None = None
    attn_dp_size: int | None = None
    pp_size: int | None = None
    nnodes: int | None = None
    tokenizer_worker_num: int | None = None
    internal_states: list[_SchedulerState] = []
    max_total_num_tokens: int | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None
    disable_radix_cache: bool | None = None
    kv_events: _Events | None = None
    kv_events_config: str | None = None


class _ModelInfo(Struct):
    tokenizer_path: str | None = None
    is_generation: bool = True


class _Load(Struct):
    total_prefill_uncached_tokens: int | None = None
    decode_moments: object = None
    dp_rank: int | None = None
    num_waiting_reqs: int | None = None
    num_used_tokens: int | None = None
    max_total_num_tokens: int | None = None


class _Loads(Struct):
    loads: list[_Load]
    process_start_time: float | None = None


async def describe(
    client: WorkerClient, spec: WorkerSpec, listed: EngineFacts, problems: list[ProbeError]
) -> EngineFacts:
    server = await _info(client, "server_info", _ServerInfo, problems)
    is_described = not problems
    model = await _info(client, "model_info", _ModelInfo, problems)
    events = server.kv_events
    block_size = (events.block_size if events else None) or server.page_size
    count = (events.dp_size if events else None) or (server.dp_size or 1) * (server.attn_dp_size or 1)
    count = min(max(count, 1), _MAX_RANKS)
    # Ranks publish from the first pipeline stage, whose nodes share them evenly.
    nodes = max((server.nnodes or 1) // (server.pp_size or 1), 1)
    hosts = _other_hosts(server, spec)
    ranks = {}
    for rank in range(count):
        node, source = rank * nodes // count, _source(server, rank, event_host(spec))
        if node and source:
            source = on_node(source, hosts.get(node))
        ranks[rank] = RankFacts(source, block_size, server.max_total_num_tokens, node, hosts.get(node))
    role = "worker" if server.disaggregation_mode == "null" else server.disaggregation_mode
    return replace(
        listed,
        ranks=ranks,
        generates_text=model.is_generation,
        version=server.version,
        tokenizer=model.tokenizer_path,  # The `root` in /v1/models is only the served name.
        reported_role=role,
        bootstrap_port=server.disaggregation_bootstrap_port,
        keeps_cache=not server.disable_radix_cache,
        has_one_front_end=is_described and (server.tokenizer_worker_num or 1) == 1,
    )


async def check(client: WorkerClient, scrapes: Scrapes) -> HealthReading:
    try:
        has_ready = await client.call("/ready") is not None
    except StatusError as error:
        if error.status != 503:
            raise
        await _recover(client)
    else:
        if not has_ready:
            await client.call("/health", timeout_s=_HEALTH_TIMEOUT_S)
    try:
        # Load is read here, because SGLang's Prometheus gauges can be 30 s old.
        reply = await client.read("/v1/loads?include=core", _Loads)
    except ProbeError as error:
        return HealthReading(error=str(error))
    if reply is None:
        return HealthReading()
    usage = {
        load.dp_rank or 0: load.num_used_tokens / load.max_total_num_tokens
        for load in reply.loads
        if load.num_used_tokens is not None and load.max_total_num_tokens
    }
    work_done: dict[int, object] = {
        load.dp_rank or 0: (load.num_used_tokens, load.total_prefill_uncached_tokens, load.decode_moments)
        for load in reply.loads
    }
    waiting = {
        load.dp_rank or 0: load.num_waiting_reqs for load in reply.loads if load.num_waiting_reqs is not None
    }
    return HealthReading(reply.process_start_time, usage, work_done, waiting)


async def _recover(client: WorkerClient) -> None:
    """Raises ProbeError unless a server whose /ready answered 503 is in fact well.

    SGLang marks itself unready when one health check times out, and only another check clears the mark.
    """
    try:
        await client.call("/health_generate", timeout_s=_RECOVERY_TIMEOUT_S)
        await client.call("/ready")
    except StatusError as error:
        # A prompt 503 comes from a server that is starting, shutting down or paused.
        error.certain = error.status == 503
        raise
    except ProbeError as error:
        if error.certain or error.reason != WorkerWarning.UNREACHABLE:
            raise
        message = "/ready answered 503 and it generates nothing, so it is paused or its scheduler is stalled"
        raise ProbeError(WorkerWarning.UNHEALTHY, message) from None


def _other_hosts(server: _ServerInfo, spec: WorkerSpec) -> dict[int, str]:
    """The hosts of nodes 1 and up. SGLang reports one only if that node was given its own --host."""
    own = {
        each.node_rank: each.host
        for each in server.internal_states
        if each.node_rank and each.host not in WILDCARDS and not is_loopback(each.host)
    }
    return own | dict(enumerate(spec.nodes or spec.group_hosts, 1))


async def _info(client: WorkerClient, name: str, shape: type[Info], problems: list[ProbeError]) -> Info:
    try:
        return await client.read(f"/{name}", shape) or await client.read(f"/get_{name}", shape) or shape()
    except ProbeError as error:
        problems.append(error)
        return shape()


def _source(server: _ServerInfo, rank: int, host: str) -> EventSource | None:
    if server.disable_radix_cache:  # SGLang still lists an event socket, but publishes nothing.
        return None
    try:
        config = msgspec.json.decode(server.kv_events_config or "{}", type=_EventsConfig)
    except UNREADABLE:
        config = _EventsConfig()
    if events := server.kv_events:
        base = f"tcp://{bracketed(events.endpoint_host.strip('[]'))}"
        config.endpoint = f"{base}:{events.endpoint_port_base}"
        if events.replay_endpoint_port_base:
            replay_base = config.replay_endpoint.rpartition(":")[0] if config.replay_endpoint else base
            config.replay_endpoint = f"{replay_base}:{events.replay_endpoint_port_base}"
    elif config.publisher != "zmq":
        return None
    if (release_of(server.version) or FIRST_USABLE_EVENTS) < FIRST_USABLE_EVENTS:
        return None
    replay = config.replay_endpoint and for_rank(config.replay_endpoint, rank)
    binds = "0.0.0.0" in config.endpoint if config.bind is None else config.bind
    return reported_source(for_rank(config.endpoint, rank), replay, host, binds)
