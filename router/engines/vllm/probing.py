"""Discovery and health checks of vLLM."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from msgspec import Struct

from kvrouter.events.sockets import EventSource
from kvrouter.router.config.worker_spec import WorkerSpec
from kvrouter.router.engines.client import ProbeError, StatusError, WorkerClient
from kvrouter.router.engines.endpoints import event_host, reported_source
from kvrouter.router.engines.facts import EngineFacts, HealthReading, RankFacts, release_of
from kvrouter.router.engines.scrapes import Scrapes
from kvrouter.router.engines.vllm import kv_transfer
from kvrouter.router.stats.warnings import WorkerWarning

_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')
# One pass picks out the few lines that a check reads. A pass for each series would be most of its cost.
_CHECKED_LINES = re.compile(
    rb"\n(?:vllm:(?:engine_sleep_state|(?:gpu|kv)_cache_usage_perc|generation_tokens_total"
    rb"|num_requests_waiting)|process_start_time_seconds)[{ ].*"
)


class _Publisher(Struct):
    endpoint: str
    replay_endpoint: str | None = None
    publisher: str | None = "zmq"
    enable_kv_cache_events: bool = True


class _Version(Struct):
    version: str | None = None


async def describe(
    client: WorkerClient, spec: WorkerSpec, listed: EngineFacts, problems: list[ProbeError]
) -> EngineFacts:
    publishers: dict[int, _Publisher] = {}
    metrics, version, transfer = b"", None, None
    try:
        publishers = await client.read("/kv_event_sources", dict[int, _Publisher]) or {}
    except ProbeError as error:
        problems.append(error)
    try:
        metrics = await client.call("/metrics") or b""
        version = (await client.read("/version", _Version) or _Version()).version
        lookups = sum(count for _, count in _samples(metrics, b"vllm:external_prefix_cache_queries_total"))
        connectors = listed.supported_connectors
        transfer = kv_transfer.from_metrics(metrics, release_of(version) or (), lookups > 0, connectors)
        transfer = await kv_transfer.from_server_info(client, connectors) or transfer
    except ProbeError as error:
        problems.append(error)

    configs = {_rank_of(labels): labels for labels, _ in _samples(metrics, b"vllm:cache_config_info")}
    running = {_rank_of(labels) for labels, _ in _samples(metrics, b"vllm:num_requests_running")}
    numbers, hosts = sorted({*publishers} or {*configs, *running} or {0}), (event_host(spec), *spec.nodes)
    ranks = {}
    for position, rank in enumerate(numbers):
        config = configs.get(rank) or next(iter(configs.values()), {})
        # vLLM does not report a rank's node, so assume that the ranks are spread evenly.
        node = position * len(hosts) // len(numbers)
        found = _rank_facts(config, _source(publishers.get(rank), hosts[node]))
        ranks[rank] = replace(found, node=node, host=hosts[node]) if node else found
    return replace(listed, ranks=ranks, version=version, transfer=transfer)


async def check(client: WorkerClient, scrapes: Scrapes) -> HealthReading:
    try:
        await client.call("/health")
    except StatusError as error:
        error.certain = error.status == 503  # Its engine core has died.
        raise
    try:
        metrics = b"".join(_CHECKED_LINES.findall(b"\n" + await scrapes.fetch(client)))
    except ProbeError as error:
        return HealthReading(error=str(error))
    for labels, value in _samples(metrics, b"vllm:engine_sleep_state"):
        if labels.get(b"sleep_state") == b"awake" and not value:
            raise ProbeError(
                WorkerWarning.ASLEEP, "the engine is asleep; POST /wake_up brings it back", certain=True
            )
    usage = {
        _rank_of(labels): share
        for name in (b"vllm:gpu_cache_usage_perc", b"vllm:kv_cache_usage_perc")
        for labels, share in _samples(metrics, name)
    }
    started = next((value for _, value in _samples(metrics, b"process_start_time_seconds")), None)
    # KV usage shows the progress of a long prefill, during which no token counter moves.
    work_done: dict[int, object] = {
        _rank_of(labels): (tokens, usage.get(_rank_of(labels)))
        for labels, tokens in _samples(metrics, b"vllm:generation_tokens_total")
    }
    queues = _samples(metrics, b"vllm:num_requests_waiting")
    return HealthReading(started, usage, work_done, {_rank_of(labels): int(each) for labels, each in queues})


def _source(publisher: _Publisher | None, host: str) -> EventSource | None:
    if publisher is None or not publisher.enable_kv_cache_events or publisher.publisher != "zmq":
        return None
    return reported_source(publisher.endpoint, publisher.replay_endpoint, host)


def _rank_facts(config: dict[bytes, bytes], source: EventSource | None) -> RankFacts:
    def number(label: bytes) -> int:
        value = config.get(label, b"")
        return int(value) if value.isdigit() else 0

    block_size = number(b"effective_attention_block_size") or number(b"block_size")
    capacity = number(b"kv_cache_size_tokens") or number(b"num_gpu_blocks") * block_size
    return RankFacts(source, block_size or None, capacity or None)


def _rank_of(labels: dict[bytes, bytes]) -> int:
    engine = labels.get(b"engine", b"")
    return int(engine) if engine.isdigit() else 0


def _samples(metrics: bytes, name: bytes) -> Iterator[tuple[dict[bytes, bytes], float]]:
    """The labels and values of one series. A full parse would spend milliseconds on histograms."""
    for labels, text in re.findall(rb"\n" + name + rb"(\{.*\})? +(\S+)", b"\n" + metrics):
        try:
            value = float(text)
        except ValueError:
            continue
        if math.isfinite(value):
            yield dict(_LABEL.findall(labels)), value
