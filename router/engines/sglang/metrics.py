"""The series of SGLang that /metrics/engines renames, and those that doctor reads."""

from fractions import Fraction

from kvrouter.router.engines.cache_series import CacheSeries, Series
from kvrouter.router.engines.metric_source import MetricSource

_MS, _MIB, _GIB = Fraction(1, 1000), Fraction(2**20), Fraction(2**30)

# Where two give one name, the preferred is first.
SOURCES = (
    MetricSource("num_requests_running", "sglang:num_running_reqs"),
    MetricSource("num_requests_waiting", "sglang:num_queue_reqs"),
    MetricSource("kv_cache_usage_perc", "sglang:token_usage"),
    MetricSource("prompt_tokens_total", "sglang:prompt_tokens_total"),
    MetricSource("generation_tokens_total", "sglang:generation_tokens_total"),
    MetricSource("cached_tokens_total", "sglang:cached_tokens_total"),
    MetricSource("num_retracted_requests_total", "sglang:num_retracted_requests_total"),
    MetricSource("request_queue_time_seconds", "sglang:queue_time_seconds"),
    MetricSource(
        "request_prefill_time_seconds",
        "sglang:per_stage_req_latency_seconds",
        where=("stage", "prefill_forward"),
        stays=True,
    ),
    MetricSource("time_to_first_token_seconds", "sglang:time_to_first_token_seconds"),
    MetricSource("inter_token_latency_seconds", "sglang:inter_token_latency_seconds"),
    MetricSource("request_time_per_output_token_seconds", "sglang:request_time_per_output_token_seconds"),
    MetricSource("e2e_request_latency_seconds", "sglang:e2e_request_latency_seconds"),
    MetricSource("request_prompt_tokens", "sglang:prompt_tokens_histogram"),
    MetricSource("request_prefill_kv_computed_tokens", "sglang:uncached_prompt_tokens_histogram"),
    MetricSource("request_generation_tokens", "sglang:generation_tokens_histogram"),
    MetricSource("num_prefill_bootstrap_queue_reqs", "sglang:num_prefill_bootstrap_queue_reqs"),
    MetricSource("num_prefill_bootstrap_queue_reqs", "sglang:num_prefill_prealloc_queue_reqs"),
    MetricSource("num_prefill_inflight_queue_reqs", "sglang:num_prefill_inflight_queue_reqs"),
    MetricSource("num_decode_prealloc_queue_reqs", "sglang:num_decode_prealloc_queue_reqs"),
    MetricSource("num_decode_transfer_queue_reqs", "sglang:num_decode_transfer_queue_reqs"),
    MetricSource("kv_transfer_time_seconds", "sglang:kv_transfer_latency_ms", _MS),
    MetricSource("kv_transfer_bytes", "sglang:kv_transfer_total_mb", _MIB),
    MetricSource(
        "kv_transfer_failures_total", "sglang:num_transfer_failed_reqs_total", adds=("stage", "transfer")
    ),
    MetricSource(
        "kv_transfer_failures_total", "sglang:num_bootstrap_failed_reqs_total", adds=("stage", "bootstrap")
    ),
    MetricSource("kv_transfer_bootstrap_seconds", "sglang:kv_transfer_bootstrap_ms", _MS),
    MetricSource("kv_transfer_alloc_seconds", "sglang:kv_transfer_alloc_ms", _MS),
    MetricSource("kv_transfer_speed_bytes_per_second", "sglang:kv_transfer_speed_gb_s", _GIB),
    MetricSource("lora_pool_slots", "sglang:lora_pool_slots_total"),
    MetricSource(
        "routing_keys_by_running_requests", "sglang:routing_key_running_req_count", relabels=("le", "up_to")
    ),
    MetricSource(
        "routing_keys_by_all_requests", "sglang:routing_key_all_req_count", relabels=("le", "up_to")
    ),
    MetricSource("weight_memory_usage_bytes", "sglang:weight_memory_usage_gb", _GIB),
    MetricSource("kv_cache_memory_usage_bytes", "sglang:kv_cache_memory_usage_gb", _GIB),
    MetricSource("graph_memory_usage_bytes", "sglang:graph_memory_usage_gb", _GIB),
    MetricSource("startup_available_gpu_memory_bytes", "sglang:startup_available_gpu_memory_gb", _GIB),
)

CACHE_SERIES = CacheSeries(
    prompt_tokens=Series("sglang:prompt_tokens_total"), cached_tokens=Series("sglang:cached_tokens_total")
)
