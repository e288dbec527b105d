"""The one table that renames vLLM's and SGLang's series."""

from dataclasses import dataclass
from fractions import Fraction

_MS, _MIB, _GIB = Fraction(1, 1000), Fraction(2**20), Fraction(2**30)
_NIXL, _MOONCAKE = ("connector", "nixl"), ("connector", "mooncake")


@dataclass(frozen=True)
class Source:
    name: str
    """As it is scraped."""
    scale: Fraction = Fraction(1)
    adds: tuple[str, str] | None = None
    """A label that keeps it apart from the term's other sources, so that one worker can have several."""
    where: tuple[str, str] | None = None
    """Only the samples with this label, which they lose."""
    relabels: tuple[str, str] | None = None
    """A label's name, and its new one."""
    stays: bool = False
    """It also passes through under its own name."""

    @property
    def changes_samples(self) -> bool:
        return bool(self.scale != 1 or self.adds or self.where or self.relabels)


class Term:
    def __init__(self, name: str, kind: str, about: str, *sources: Source | str) -> None:
        """Of the sources that add the same label, or none, the first that a worker has is taken."""
        self.name, self.type, self.about = name, kind, about
        self.sources = [Source(each) if isinstance(each, str) else each for each in sources]


def _alike(name: str, kind: str, about: str, *earlier: str) -> Term:
    return Term(name, kind, about, f"vllm:{name}", f"sglang:{name}", *earlier)


def _stage(name: str, stage: str) -> Source:
    return Source(name, where=("stage", stage), stays=True)


def _in_bytes(stem: str, about: str) -> Term:
    return Term(f"{stem}_bytes", "gauge", about, Source(f"sglang:{stem}_gb", _GIB))


def _routing_keys(which: str) -> Term:
    source = Source(f"sglang:routing_key_{which}_req_count", relabels=("le", "up_to"))
    return Term(
        f"routing_keys_by_{which}_requests",
        "gauge",
        f"Routing keys by the number of {which} requests that have them.",
        source,
    )


VOCABULARY = [
    Term(
        "num_requests_running",
        "gauge",
        "Requests in the running batch.",
        "vllm:num_requests_running",
        "sglang:num_running_reqs",
    ),
    Term(
        "num_requests_waiting",
        "gauge",
        "Requests that wait to be scheduled.",
        "vllm:num_requests_waiting",
        "sglang:num_queue_reqs",
    ),
    Term(
        "kv_cache_usage_perc",
        "gauge",
        "The share of KV memory that requests hold, from 0 to 1.",
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "sglang:token_usage",
    ),
    _alike("prompt_tokens_total", "counter", "Prompt tokens, cached or not."),
    _alike("generation_tokens_total", "counter", "Output tokens."),
    Term(
        "cached_tokens_total",
        "counter",
        "Prompt tokens that were not computed.",
        "vllm:prompt_tokens_cached_total",
        Source("vllm:prefix_cache_hits_total", stays=True),
        "sglang:cached_tokens_total",
    ),
    Term(
        "num_retracted_requests_total",
        "counter",
        "Running requests that were put back for lack of KV memory.",
        "vllm:num_preemptions_total",
        "sglang:num_retracted_requests_total",
    ),
    Term(
        "request_queue_time_seconds",
        "histogram",
        "The wait before a request is first scheduled.",
        "vllm:request_queue_time_seconds",
        "sglang:queue_time_seconds",
    ),
    Term(
        "request_prefill_time_seconds",
        "histogram",
        "From being scheduled to the end of prefill.",
        "vllm:request_prefill_time_seconds",
        _stage("sglang:per_stage_req_latency_seconds", "prefill_forward"),
    ),
    _alike("time_to_first_token_seconds", "histogram", "From a request's arrival to its first token."),
    _alike(
        "inter_token_latency_seconds",
        "histogram",
        "Gaps between output tokens.",
        "vllm:time_per_output_token_seconds",
    ),
    _alike(
        "request_time_per_output_token_seconds",
        "histogram",
        "A request's decode time over its output tokens less one.",
    ),
    _alike("e2e_request_latency_seconds", "histogram", "From a request's arrival to its end."),
    Term(
        "request_prompt_tokens",
        "histogram",
        "Prompt tokens of a request.",
        "vllm:request_prompt_tokens",
        "sglang:prompt_tokens_histogram",
    ),
    Term(
        "request_prefill_kv_computed_tokens",
        "histogram",
        "Prompt tokens of a request that were computed.",
        "vllm:request_prefill_kv_computed_tokens",
        "sglang:uncached_prompt_tokens_histogram",
    ),
    Term(
        "request_generation_tokens",
        "histogram",
        "Output tokens of a request.",
        "vllm:request_generation_tokens",
        "sglang:generation_tokens_histogram",
    ),
    Term(
        "num_prefill_bootstrap_queue_reqs",
        "gauge",
        "Requests that wait on prefill for their decode worker.",
        "sglang:num_prefill_bootstrap_queue_reqs",
        "sglang:num_prefill_prealloc_queue_reqs",
    ),
    Term(
        "num_prefill_inflight_queue_reqs",
        "gauge",
        "Prefilled requests whose KV is being sent.",
        "sglang:num_prefill_inflight_queue_reqs",
    ),
    Term(
        "num_decode_prealloc_queue_reqs",
        "gauge",
        "Requests that wait on decode for their transfer to start.",
        _stage("vllm:num_requests_kv_fetch_by_stage", "waiting_to_start"),
        "sglang:num_decode_prealloc_queue_reqs",
    ),
    Term(
        "num_decode_transfer_queue_reqs",
        "gauge",
        "Requests that wait on decode for their KV to arrive.",
        _stage("vllm:num_requests_kv_fetch_by_stage", "in_progress"),
        "sglang:num_decode_transfer_queue_reqs",
    ),
    Term(
        "kv_transfer_time_seconds",
        "histogram",
        "The duration of a KV transfer.",
        Source("vllm:nixl_xfer_time_seconds", adds=_NIXL),
        Source("vllm:mooncake_xfer_time_seconds", adds=_MOONCAKE),
        Source("sglang:kv_transfer_latency_ms", _MS),
    ),
    Term(
        "kv_transfer_bytes",
        "histogram",
        "The size of a KV transfer.",
        Source("vllm:nixl_bytes_transferred", adds=_NIXL),
        Source("vllm:mooncake_bytes_transferred", adds=_MOONCAKE),
        Source("sglang:kv_transfer_total_mb", _MIB),
    ),
    Term(
        "kv_transfer_failures_total",
        "counter",
        "KV transfers that failed, or failed to start.",
        Source("vllm:nixl_num_failed_transfers_total", adds=_NIXL),
        Source("vllm:mooncake_num_failed_transfers_total", adds=_MOONCAKE),
        Source("sglang:num_transfer_failed_reqs_total", adds=("stage", "transfer")),
        Source("sglang:num_bootstrap_failed_reqs_total", adds=("stage", "bootstrap")),
    ),
    Term(
        "kv_transfer_expired_requests_total",
        "counter",
        "Prefilled requests whose KV nobody fetched.",
        Source("vllm:nixl_num_kv_expired_reqs_total", adds=_NIXL),
        Source("vllm:mooncake_num_kv_expired_reqs_total", adds=_MOONCAKE),
    ),
    Term(
        "kv_transfer_bootstrap_seconds",
        "histogram",
        "The handshake before a KV transfer.",
        Source("sglang:kv_transfer_bootstrap_ms", _MS),
    ),
    Term(
        "kv_transfer_alloc_seconds",
        "histogram",
        "The wait for room before a KV transfer.",
        Source("sglang:kv_transfer_alloc_ms", _MS),
    ),
    Term(
        "kv_transfer_speed_bytes_per_second",
        "histogram",
        "The speed of a KV transfer.",
        Source("sglang:kv_transfer_speed_gb_s", _GIB),
    ),
    # These have no twin. They are listed because their names break Prometheus's rules for units and suffixes.
    Term("iteration_tokens", "histogram", "Tokens in an engine step.", "vllm:iteration_tokens_total"),
    Term("lora_pool_slots", "gauge", "Slots for LoRA adapters.", "sglang:lora_pool_slots_total"),
    _routing_keys("running"),
    _routing_keys("all"),
    _in_bytes("weight_memory_usage", "Memory that the weights take."),
    _in_bytes("kv_cache_memory_usage", "Memory that the KV pools take."),
    _in_bytes("graph_memory_usage", "Memory that captured graphs take."),
    _in_bytes("startup_available_gpu_memory", "Device memory that was free after start-up."),
]
