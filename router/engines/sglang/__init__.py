"""SGLang."""

from kvrouter.events.dialect import EventDialect
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.engines.facts import EngineFacts, release_of
from kvrouter.router.engines.profile import EngineProfile
from kvrouter.router.engines.sglang import cache_advice, metrics, probing
from kvrouter.router.engines.sglang.prompts.rules import SglangPromptRules
from kvrouter.router.engines.sglang.resume_rules import SglangResumeRules


class Sglang(EngineProfile):
    kind = "sglang"
    display_name = "SGLang"

    reports_bootstrap_port = True
    describe = staticmethod(probing.describe)
    check = staticmethod(probing.check)

    def scheduler_refuses_plain_requests(self, role: Role) -> bool:
        return role is not Role.WORKER  # Both halves of a split server need a bootstrap room.

    def canary_route(self, facts: EngineFacts, role: Role) -> str | None:
        # Before 1.0, a request without a bootstrap room crashes a data-parallel prefill server. Later
        # releases get such a request, because it tests one rank, and /health_generate passes if any works.
        is_fragile = role is not Role.WORKER and (release_of(facts.version) or (0,)) < (1,)
        return "/health_generate" if is_fragile else None

    prompt_rules = SglangPromptRules()
    resume_rules = SglangResumeRules()

    def adapter_names(self, adapter: str, models: tuple[str, ...]) -> dict[str, str | None]:
        # It lists an adapter by its bare name, but serves that name with the base model.
        return {**{f"{model}:{adapter}": adapter for model in models}, adapter: None}

    event_dialect = EventDialect(ownership_marks_foreign_blocks=True)

    def has_prefix_cache(self, role: Role) -> bool:
        return role is not Role.DECODE

    metric_sources = metrics.SOURCES
    cache_series = metrics.CACHE_SERIES

    config_routes = ("/model_info", "/server_info")
    role_flag = "--disaggregation-mode"
    events_flag = "--kv-events-config"
    block_size_flag = "--page-size"
    how_to_publish_events = (
        """Start it with --kv-events-config '{"publisher":"zmq","endpoint":"tcp://*:5557","""
        '"replay_endpoint":"tcp://*:5657"}\'. Releases before 0.5.10 have no usable events.'
    )
    how_to_cache_prefixes = "Start it without --disable-radix-cache."
    how_to_report_hits = "Start it with --enable-cache-report."
    how_to_enlarge_cache = cache_advice.TOO_SMALL
    how_to_use_spare_cache = cache_advice.HAS_SPARE_ROOM


PROFILE = Sglang()
