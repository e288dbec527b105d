"""`/metrics`, under each kind's own names and labels."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from kvrouter.simulator.core.timing import KV_BYTES_PER_TOKEN
from kvrouter.simulator.process import Process
from kvrouter.simulator.rank import Rank

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_USAGE_GAUGES = ("kv_cache_usage_perc", "token_usage", "num_used_tokens")
_HISTOGRAM_SUFFIXES = ("_bucket", "_count", "_sum")


class _Sample(NamedTuple):
    name: str
    labels: dict[str, object]
    value: float


def exposition(process: Process) -> str:
    config = process.config
    samples_of = _vllm_samples if config.kind == "vllm" else _sglang_samples
    samples = [
        sample._replace(name=f"{config.kind}:{sample.name}")
        for rank in process.ranks
        for sample in samples_of(process, rank)
        if config.usage_gauge or sample.name not in _USAGE_GAUGES
    ]
    if config.lmcache_metrics and config.handoff == "lmcache":
        labels: dict[str, object] = {"model_name": config.model, "role": "worker", "worker_id": 0}
        samples.append(_Sample("lmcache:local_cpu_hot_cache_count", labels, 0))
    elif config.kind == "vllm" and config.start_time:
        samples.insert(0, _Sample("process_start_time_seconds", {}, process.started_at))
    families: dict[str, list[str]] = {}
    for sample in samples:
        families.setdefault(_type_line(sample.name), []).append(_sample_line(sample))
    return "".join(heading + "".join(lines) for heading, lines in families.items())


def _type_line(name: str) -> str:
    if name.endswith(_HISTOGRAM_SUFFIXES):
        return f"# TYPE {name.rpartition('_')[0]} histogram\n"
    return f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"


def _sample_line(sample: _Sample) -> str:
    labels = ",".join(
        f"{name}={json.dumps(str(value), ensure_ascii=False)}"
        for name, value in sorted(sample.labels.items())
    )
    series = f"{sample.name}{{{labels}}}" if labels else sample.name
    return f"{series} {float(sample.value)}\n"


def _vllm_samples(process: Process, rank: Rank) -> Iterator[_Sample]:
    config, totals = process.config, rank.scheduler.totals
    labels: dict[str, object] = {"engine": rank.index, "model_name": config.model}
    values = {
        "num_requests_running": rank.running,
        "num_requests_waiting": rank.waiting,
        "kv_cache_usage_perc": rank.usage,
        "prefix_cache_queries_total": totals.queried_tokens,
        "prefix_cache_hits_total": totals.device_tokens,
        "external_prefix_cache_hits_total": totals.received_tokens
        + totals.host_tokens
        + totals.storage_tokens,
        "num_preemptions_total": totals.preemptions,
        "prompt_tokens_total": totals.prompt_tokens,
        "prompt_tokens_cached_total": totals.hit_tokens + totals.received_tokens,
        "generation_tokens_total": totals.generated_tokens,
    }
    yield from (_Sample(name, labels, value) for name, value in values.items())
    sources = {"device": totals.device_tokens, "host": totals.host_tokens, "disk": totals.storage_tokens}
    for source, tokens in sources.items():
        yield _Sample("prompt_tokens_cached_by_source_total", labels | {"source": source}, tokens)
    for source in ("local_compute", "local_cache_hit", "external_kv_transfer"):
        yield _Sample("prompt_tokens_by_source_total", labels | {"source": source}, totals.by_source[source])
    for state in ("awake", "weights_offloaded", "discard_all"):
        yield _Sample(
            "engine_sleep_state", labels | {"sleep_state": state}, state == "awake" and not rank.is_asleep
        )
    cache: dict[str, object] = {
        "engine": rank.index,
        "block_size": config.announced_block_size,
        "effective_attention_block_size": config.announced_block_size,
        "hash_block_size": None,
        "enable_prefix_caching": config.prefix_caching,
        "kv_cache_size_tokens": config.num_blocks * config.block_size,
        "num_cpu_blocks": None,
        "num_gpu_blocks": config.num_blocks,
        "prefix_caching_hash_algo": "sha256",
        "sliding_window": None,
    }
    yield _Sample("cache_config_info", cache, 1)
    yield from _connector_samples(process, rank, labels)


def _connector_samples(process: Process, rank: Rank, labels: dict[str, object]) -> Iterator[_Sample]:
    config = process.config
    lookups = rank.scheduler.totals.queried_tokens - rank.scheduler.totals.device_tokens
    has_connector = config.handoff or config.host_blocks
    yield _Sample("external_prefix_cache_queries_total", labels, lookups if has_connector else 0)
    # Offloading is a connector too, and is always kv_both.
    if (config.role == "decode" or config.host_blocks) and config.release >= (0, 32):
        for stage in ("waiting_to_start", "in_progress", "completed_waiting"):
            yield _Sample("num_requests_kv_fetch_by_stage", labels | {"stage": stage}, 0)
    if config.host_blocks:
        yield _Sample("kv_offload_cpu_cache_usage_perc", labels, len(rank.host_hashes) / config.host_blocks)
    if config.handoff in ("nixl", "nixl_push"):
        yield from _nixl_samples(process, rank, labels)
    if config.handoff == "mooncake" and config.release >= (0, 33):
        yield _Sample("mooncake_num_failed_transfers_total", labels, process.connector.failed[rank.index])


def _nixl_samples(process: Process, rank: Rank, labels: dict[str, object]) -> Iterator[_Sample]:
    connector, totals = process.connector, rank.scheduler.totals
    block_bytes = process.config.block_size * KV_BYTES_PER_TOKEN
    yield _Sample("nixl_bytes_transferred_bucket", labels | {"le": "+Inf"}, totals.transfers)
    values = {
        "nixl_bytes_transferred_count": totals.transfers,
        "nixl_bytes_transferred_sum": totals.received_blocks * block_bytes,
        "nixl_num_failed_transfers_total": connector.failed[rank.index],
        "nixl_num_kv_expired_reqs_total": connector.expired[rank.index],
        "nixl_num_notifications_after_expiry_total": connector.late_notifications[rank.index],
    }
    yield from (_Sample(name, labels, value) for name, value in values.items())


def _sglang_samples(process: Process, rank: Rank) -> Iterator[_Sample]:
    config, totals = process.config, rank.scheduler.totals
    engine_type = "unified" if config.role == "worker" else config.role
    server: dict[str, object] = {"engine_type": engine_type, "model_name": config.model}
    labels = server | {"moe_ep_rank": 0, "pp_rank": 0, "tp_rank": 0}
    if config.ranks > 1:
        labels["dp_rank"] = rank.index
    gauges = {
        "max_total_num_tokens": config.num_blocks * config.block_size,
        "num_running_reqs": rank.running,
        "num_queue_reqs": rank.waiting,
        "cache_hit_rate": totals.hit_rate,
        "token_usage": round(rank.usage, 2),
        "num_used_tokens": rank.active_blocks * config.block_size,
    }
    yield from (_Sample(name, labels, value) for name, value in gauges.items())
    if rank.index == 0:
        # SGLang counts tokens in its front end, for all ranks together, and only when a request finishes.
        every = [each.scheduler.totals for each in process.ranks]
        yield _Sample("prompt_tokens_total", server, sum(each.finished_prompt_tokens for each in every))
        yield _Sample(
            "generation_tokens_total", server, sum(each.finished_generated_tokens for each in every)
        )
        sources = {
            "device": sum(each.device_tokens for each in every),
            "host": sum(each.host_tokens for each in every),
            "storage": sum(each.storage_tokens for each in every),
        }
        for source, tokens in sources.items():
            if tokens or source == "device":
                yield _Sample("cached_tokens_total", server | {"cache_source": source}, tokens)
