"""The replies in which an engine describes its models, settings, event sockets and load."""

import json
import time
from datetime import UTC, datetime

from kvrouter.simulator.config import split_endpoint
from kvrouter.simulator.http.body import Json
from kvrouter.simulator.process import Process
from kvrouter.simulator.publisher import HIGH_WATER_MARK
from kvrouter.simulator.rank import Rank


def models(process: Process) -> Json:
    config = process.config
    root = config.tokenizer_path if config.kind == "vllm" else config.model
    cards = [_model_card(process, config.model, root, None)]
    cards += [_model_card(process, adapter, adapter, config.model) for adapter in config.adapters]
    return {"object": "list", "data": cards}


def _model_card(process: Process, name: str, root: str, parent: str | None) -> Json:
    config = process.config
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": config.kind,
        "root": root,
        "parent": parent,
        "max_model_len": None if parent else config.max_model_len,
    }
    return card | {"permission": []} if config.kind == "vllm" else card


def vllm_version(process: Process) -> Json:
    return {"version": process.config.reported_version}


def vllm_event_sources(process: Process) -> Json:
    return {
        str(rank.index): {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": rank.events_endpoint,
            "replay_endpoint": rank.replay_endpoint,
            "buffer_steps": process.config.replay_buffer,
            "hwm": HIGH_WATER_MARK,
            "max_queue_size": HIGH_WATER_MARK,
            "topic": process.config.topic,
        }
        for rank in process.ranks
        if rank.events_endpoint
    }


def _mode(process: Process) -> str:
    return "null" if process.config.role == "worker" else process.config.role


def sglang_model_info(process: Process) -> Json:
    config = process.config
    return {
        "model_path": config.tokenizer_path,
        "served_model_name": config.model,
        "tokenizer_path": config.tokenizer_path,
        "is_generation": not config.is_embedding,
        "weight_version": "default",
        "disaggregation_mode": _mode(process),
        "has_image_understanding": False,
    }


def sglang_server_info(process: Process) -> Json:
    config = process.config
    info = {
        "model_path": config.tokenizer_path,
        "tokenizer_path": config.tokenizer_path,
        "served_model_name": config.model,
        "context_length": config.max_model_len,
        "page_size": config.announced_block_size,
        "dp_size": 1 if config.attn_dp else config.ranks,
        "attn_dp_size": config.ranks if config.attn_dp else 1,
        "nnodes": len(config.nodes) + 1,
        "pp_size": 1,
        "tokenizer_worker_num": config.tokenizer_workers,
        "internal_states": [
            {"node_rank": config.node_of(rank), "host": "0.0.0.0"} for rank in range(config.ranks)
        ],
        "disaggregation_mode": _mode(process),
        "disaggregation_bootstrap_port": process.connector.channel.ports.get("bootstrap"),
        "disable_radix_cache": not config.caches_prefixes,
        "tp_size": config.tp_size,
        "max_total_num_tokens": config.num_blocks * config.block_size,
        "version": config.reported_version,
    }
    return info | _sglang_events(process) if config.discovery else info


def _sglang_events(process: Process) -> Json:
    config, first = process.config, process.ranks[0]
    if first.events_endpoint is None:
        return {"kv_events_config": None, "kv_events": None}
    host, port = split_endpoint(first.events_endpoint)
    argument = {"publisher": "zmq", "endpoint": first.events_endpoint, "bind": config.events == "bind"}
    described = {
        "publisher": "zmq",
        "endpoint_host": host,
        "endpoint_port_base": port,
        "topic": config.topic,
        "block_size": config.announced_block_size,
        "dp_size": config.ranks,
    }
    if first.replay_endpoint:
        argument["replay_endpoint"] = first.replay_endpoint
        described["replay_endpoint_port_base"] = split_endpoint(first.replay_endpoint)[1]
    return {"kv_events_config": json.dumps(argument | {"topic": config.topic}), "kv_events": described}


def sglang_loads(process: Process) -> Json:
    # Each tokenizer worker answers with the start of its own process.
    worker = next(process.load_reports) % process.config.tokenizer_workers
    started = {"process_start_time": process.started_at + worker / 100} if process.config.start_time else {}
    return {
        "timestamp": datetime.now(UTC).isoformat(),
        "version": process.config.reported_version,
        "accelerator": None,
        "num_accelerators": 1,
        **started,
        "loads": [_sglang_load(process, rank) for rank in process.ranks],
    }


def _sglang_load(process: Process, rank: Rank) -> Json:
    config, totals, steps = process.config, rank.scheduler.totals, rank.steps
    queued = sum(len(sequence.tokens) for sequence in (*rank.scheduler.queue, *rank.bootstrapping))
    used = rank.active_blocks * config.block_size
    load = {
        # The scheduler stamps its own report, so a frozen scheduler's timestamp grows old.
        "timestamp": rank.paused_at or time.time(),
        "dp_rank": rank.index,
        "num_running_reqs": rank.running,
        "num_waiting_reqs": rank.waiting,
        "num_waiting_uncached_tokens": queued,
        "max_total_num_tokens": config.num_blocks * config.block_size,
        "max_running_requests": config.max_running,
        "cache_hit_rate": totals.hit_rate,
        "total_prefill_steps": steps.prefill_steps,
        "total_prefill_uncached_tokens": steps.prefill_tokens,
        "total_prefill_busy_us": steps.prefill_microseconds,
        "decode_moments": steps.decode_moments if steps.decode_moments[0] else None,
    }
    usage = {"num_used_tokens": used, "num_total_tokens": used + queued, "token_usage": round(rank.usage, 4)}
    return load | usage if config.usage_gauge else load
