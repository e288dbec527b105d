"""The unified series of /metrics/engines. Each engine's profile says which of its own series feed them."""

from typing import NamedTuple

from kvrouter.router.engines.metric_source import MetricSource
from kvrouter.router.engines.registry import profiles


class UnifiedSeries(NamedTuple):
    name: str
    type: str
    help: str
    sources: list[MetricSource]


_SERIES = [
    ("num_requests_running", "gauge", "Requests in the running batch."),
    ("num_requests_waiting", "gauge", "Requests that wait to be scheduled."),
    ("kv_cache_usage_perc", "gauge", "The share of KV memory that requests hold, from 0 to 1."),
    ("prompt_tokens_total", "counter", "Prompt tokens, cached or not."),
    ("generation_tokens_total", "counter", "Output tokens."),
    ("cached_tokens_total", "counter", "Prompt tokens that were not computed."),
    ("num_retracted_requests_total", "counter", "Running requests that were put back for lack of KV memory."),
    ("request_queue_time_seconds", "histogram", "The wait before a request is first scheduled."),
    ("request_prefill_time_seconds", "histogram", "From being scheduled to the end of prefill."),
    ("time_to_first_token_seconds", "histogram", "From a request's arrival to its first token."),
    ("inter_token_latency_seconds", "histogram", "Gaps between output tokens."),
    (
        "request_time_per_output_token_seconds",
        "histogram",
        "A request's decode time over its output tokens less one.",
    ),
    ("e2e_request_latency_seconds", "histogram", "From a request's arrival to its end."),
    ("request_prompt_tokens", "histogram", "Prompt tokens of a request."),
    ("request_prefill_kv_computed_tokens", "histogram", "Prompt tokens of a request that were computed."),
    ("request_generation_tokens", "histogram", "Output tokens of a request."),
    ("num_prefill_bootstrap_queue_reqs", "gauge", "Requests that wait on prefill for their decode worker."),
    ("num_prefill_inflight_queue_reqs", "gauge", "Prefilled requests whose KV is being sent."),
    ("num_decode_prealloc_queue_reqs", "gauge", "Requests that wait on decode for their transfer to start."),
    ("num_decode_transfer_queue_reqs", "gauge", "Requests that wait on decode for their KV to arrive."),
    ("kv_transfer_time_seconds", "histogram", "The duration of a KV transfer."),
    ("kv_transfer_bytes", "histogram", "The size of a KV transfer."),
    ("kv_transfer_failures_total", "counter", "KV transfers that failed, or failed to start."),
    ("kv_transfer_expired_requests_total", "counter", "Prefilled requests whose KV nobody fetched."),
    ("kv_transfer_bootstrap_seconds", "histogram", "The handshake before a KV transfer."),
    ("kv_transfer_alloc_seconds", "histogram", "The wait for room before a KV transfer."),
    ("kv_transfer_speed_bytes_per_second", "histogram", "The speed of a KV transfer."),
    # These are renamed only to follow Prometheus's rules for units and suffixes.
    ("iteration_tokens", "histogram", "Tokens in an engine step."),
    ("lora_pool_slots", "gauge", "Slots for LoRA adapters."),
    (
        "routing_keys_by_running_requests",
        "gauge",
        "Routing keys by the number of running requests that have them.",
    ),
    ("routing_keys_by_all_requests", "gauge", "Routing keys by the number of all requests that have them."),
    ("weight_memory_usage_bytes", "gauge", "Memory that the weights take."),
    ("kv_cache_memory_usage_bytes", "gauge", "Memory that the KV pools take."),
    ("graph_memory_usage_bytes", "gauge", "Memory that captured graphs take."),
    ("startup_available_gpu_memory_bytes", "gauge", "Device memory that was free after start-up."),
]


def vocabulary() -> list[UnifiedSeries]:
    """Has the sources of all engines, since a worker behind a proxy may be taken for another kind."""
    series = {name: UnifiedSeries(name, kind, text, []) for name, kind, text in _SERIES}
    for profile in profiles().values():
        for source in profile.metric_sources:
            series[source.unified].sources.append(source)
    return list(series.values())
