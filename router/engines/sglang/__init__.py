"""SGLang."""

from kvrouter.events.dialect import EventDialect
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.engines.facts import EngineFacts, release_of
from kvrouter.router.engines.profile import EngineProfile
from kvrouter.router.engines.sglang import cache_advice, metrics, probing
from kvrouter.router.engines.sglang.prompts.rules import SglangPromptRules
from kvrouter.router.engines.sglang.resume_rules import SglangResumeRules
from kvrouter.router.protocol import other_apis as apis
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body

_FIRST_ROUTED_RANK = (0, 5, 10)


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

    other_apis = (
        *(apis.COUNT_TOKENS, apis.TOKENIZE, apis.V1_TOKENIZE, apis.DETOKENIZE, apis.V1_DETOKENIZE),
        *(apis.GENERATE, apis.V1_RERANK, apis.V1_SCORE, apis.CLASSIFY, apis.V1_CLASSIFY, apis.ENCODE),
        apis.TRANSCRIPTIONS,
    )
    prompt_rules = SglangPromptRules()
    resume_rules = SglangResumeRules()

    def offers(self, api: Api, facts: EngineFacts) -> bool:
        # Nothing before its scheduler checks that the model can generate.
        lacks_model = api.generates_text and api in self.other_apis and not facts.generates_text
        return not lacks_model and super().offers(api, facts)

    def understands(self, api: Api, body: Body) -> bool:
        if api is apis.CLASSIFY:
            return not body.has_any(("input", "messages"))
        return api is not apis.V1_SCORE or not body.has_any(("queries", "text_1", "data_1"))

    def rank_field(self, api: Api, facts: EngineFacts) -> str | None:
        if api is not apis.GENERATE:
            return None
        is_old = (release_of(facts.version) or _FIRST_ROUTED_RANK) < _FIRST_ROUTED_RANK
        return "data_parallel_rank" if is_old else "routed_dp_rank"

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
