"""vLLM."""

from kvrouter.events.dialect import EventDialect
from kvrouter.router.engines.profile import EngineProfile
from kvrouter.router.engines.vllm import cache_advice, metrics, probing
from kvrouter.router.engines.vllm.prompts.rules import VllmPromptRules
from kvrouter.router.engines.vllm.resume_rules import VllmResumeRules
from kvrouter.router.protocol import other_apis as apis
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body


class Vllm(EngineProfile):
    kind = "vllm"
    display_name = "vLLM"

    check_reads_metrics = True
    unhealthy_means_dead = True
    describe = staticmethod(probing.describe)
    check = staticmethod(probing.check)

    other_apis = (
        *(apis.COUNT_TOKENS, apis.TOKENIZE, apis.DETOKENIZE, apis.TRANSCRIPTIONS, apis.TRANSLATIONS),
        *(apis.RERANK, apis.V1_RERANK, apis.V2_RERANK, apis.SCORE, apis.V1_SCORE),
        *(apis.CLASSIFY, apis.POOLING, apis.COHERE_EMBED),
    )
    prompt_rules = VllmPromptRules()
    resume_rules = VllmResumeRules()
    lower_priority_goes_first = True

    def understands(self, api: Api, body: Body) -> bool:
        if api is apis.CLASSIFY:
            return body.has_any(("input", "messages"))
        return api is not apis.V1_SCORE or body.has_any(("queries", "text_1", "data_1"))

    event_dialect = EventDialect(announces_copies=True, clear_keeps_lower_tiers=True)

    metric_sources = metrics.SOURCES
    cache_series = metrics.CACHE_SERIES

    config_routes = ("/kv_event_sources", "/server_info")
    events_flag = "--kv-events-config"
    block_size_flag = "--block-size"
    how_to_publish_events = (
        """Start it with --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
        '"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}\'. '
        "If it has that but is too old to report it, add events=5557,replay=5657 to its SPEC."
    )
    how_to_publish_on_ipv6 = "give vLLM tcp://*:0 and an IPv6 VLLM_HOST_IP"
    how_to_cache_prefixes = "Start it with --enable-prefix-caching."
    how_to_report_hits = "Start it with --enable-prompt-tokens-details."
    how_to_enlarge_cache = cache_advice.TOO_SMALL
    how_to_use_spare_cache = cache_advice.HAS_SPARE_ROOM


PROFILE = Vllm()
