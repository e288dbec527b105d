"""The series of vLLM that /metrics/engines renames, and those that doctor reads."""

from kvrouter.router.engines.cache_series import CacheSeries, Series
from kvrouter.router.engines.metric_source import MetricSource

_NIXL, _MOONCAKE = ("connector", "nixl"), ("connector", "mooncake")

# Where two give one name, the preferred is first.
SOURCES = (
    MetricSource("num_requests_running", "vllm:num_requests_running"),
    MetricSource("num_requests_waiting", "vllm:num_requests_waiting"),
    MetricSource("kv_cache_usage_perc", "vllm:kv_cache_usage_perc"),
    MetricSource("kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    MetricSource("prompt_tokens_total", "vllm:prompt_tokens_total"),
    MetricSource("generation_tokens_total", "vllm:generation_tokens_total"),
    MetricSource("cached_tokens_total", "vllm:prompt_tokens_cached_total"),
    MetricSource("cached_tokens_total", "vllm:prefix_cache_hits_total", stays=True),
    MetricSource("num_retracted_requests_total", "vllm:num_preemptions_total"),
    MetricSource("request_queue_time_seconds", "vllm:request_queue_time_seconds"),
    MetricSource("request_prefill_time_seconds", "vllm:request_prefill_time_seconds"),
    MetricSource("time_to_first_token_seconds", "vllm:time_to_first_token_seconds"),
    MetricSource("inter_token_latency_seconds", "vllm:inter_token_latency_seconds"),
    MetricSource("inter_token_latency_seconds", "vllm:time_per_output_token_seconds"),
    MetricSource("request_time_per_output_token_seconds", "vllm:request_time_per_output_token_seconds"),
    MetricSource("e2e_request_latency_seconds", "vllm:e2e_request_latency_seconds"),
    MetricSource("request_prompt_tokens", "vllm:request_prompt_tokens"),
    MetricSource("request_prefill_kv_computed_tokens", "vllm:request_prefill_kv_computed_tokens"),
    MetricSource("request_generation_tokens", "vllm:request_generation_tokens"),
    MetricSource(
        "num_decode_prealloc_queue_reqs",
        "vllm:num_requests_kv_fetch_by_stage",
        where=("stage", "waiting_to_start"),
        stays=True,
    ),
    MetricSource(
        "num_decode_transfer_queue_reqs",
        "vllm:num_requests_kv_fetch_by_stage",
        where=("stage", "in_progress"),
        stays=True,
    ),
    MetricSource("kv_transfer_time_seconds", "vllm:nixl_xfer_time_seconds", adds=_NIXL),
    MetricSource("kv_transfer_time_seconds", "vllm:mooncake_xfer_time_seconds", adds=_MOONCAKE),
    MetricSource("kv_transfer_bytes", "vllm:nixl_bytes_transferred", adds=_NIXL),
    MetricSource("kv_transfer_bytes", "vllm:mooncake_bytes_transferred", adds=_MOONCAKE),
    MetricSource("kv_transfer_failures_total", "vllm:nixl_num_failed_transfers_total", adds=_NIXL),
    MetricSource("kv_transfer_failures_total", "vllm:mooncake_num_failed_transfers_total", adds=_MOONCAKE),
    MetricSource("kv_transfer_expired_requests_total", "vllm:nixl_num_kv_expired_reqs_total", adds=_NIXL),
    MetricSource(
        "kv_transfer_expired_requests_total", "vllm:mooncake_num_kv_expired_reqs_total", adds=_MOONCAKE
    ),
    MetricSource("iteration_tokens", "vllm:iteration_tokens_total"),
)

CACHE_SERIES = CacheSeries(
    prompt_tokens=Series("vllm:prompt_tokens_total"),
    cached_tokens=Series("vllm:prefix_cache_hits_total"),
    transferred_tokens=Series("vllm:prompt_tokens_by_source_total", ("source", "external_kv_transfer")),
    computed_tokens=Series("vllm:prompt_tokens_by_source_total", ("source", "local_compute")),
    prefix_caching_off=Series("vllm:cache_config_info", ("enable_prefix_caching", "False")),
)
