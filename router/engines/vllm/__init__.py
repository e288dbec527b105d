"""vLLM."""

from kvrouter.events.dialect import EventDialect
from kvrouter.router.engines.profile import EngineProfile
from kvrouter.router.engines.vllm import cache_advice, metrics, probing


class Vllm(EngineProfile):
    kind = "vllm"
    display_name = "vLLM"

    check_reads_metrics = True
    unhealthy_means_dead = True
    describe = staticmethod(probing.describe)
    check = staticmethod(probing.check)

    lower_priority_goes_first = True

    event_dialect = EventDialect(announces_copies=True, clear_keeps_lower_tiers=True)

    metric_sources = metrics.SOURCES

    advice_to_enable_events = "start the engine with --kv-events-config"
    advice_for_ipv6_events = "give vLLM tcp://*:0 and an IPv6 VLLM_HOST_IP"
    advice_for_small_cache = cache_advice.TOO_SMALL
    advice_for_spare_cache = cache_advice.HAS_SPARE_ROOM

    config_routes = ("/kv_event_sources", "/server_info")
    block_size_flag = "--block-size"
    how_to_publish_events = (
        """Start it with --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
        '"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}\'. '
        "If it has that but is too old to report it, add events=5557,replay=5657 to its SPEC."
    )
    how_to_cache_prefixes = "Start it with --enable-prefix-caching."
    how_to_report_hits = "Start it with --enable-prompt-tokens-details."


PROFILE = Vllm()
