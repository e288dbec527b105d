"""What the router must know about one kind of engine."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from kvrouter.events.dialect import EventDialect
from kvrouter.events.types import Tier
from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.engines.cache_series import CacheSeries
from kvrouter.router.engines.client import ProbeError, WorkerClient
from kvrouter.router.engines.facts import EngineFacts, HealthReading
from kvrouter.router.engines.metric_source import MetricSource
from kvrouter.router.engines.prompts.rules import PromptRules
from kvrouter.router.engines.resume_rules import ResumeRules
from kvrouter.router.engines.scrapes import Scrapes
from kvrouter.router.protocol.apis import APIS, Api
from kvrouter.router.protocol.body import Body


class EngineProfile(ABC):
    """The defaults describe a plain OpenAI-compatible server. A subclass overrides what differs."""

    kind: str
    """The `owned_by` of its /v1/models. It is also a metric label, and is stored in Redis."""
    display_name: str

    # Discovery and health

    check_reads_metrics = False
    """`check` fetches /metrics. Otherwise the monitor scrapes it separately, and less often."""
    unhealthy_means_dead = False
    """A failed health check proves that the engine has died, and is not just paused."""
    reports_bootstrap_port = False
    """A prefill worker tells us the port on which decode workers contact it."""

    @abstractmethod
    async def describe(
        self, client: WorkerClient, spec: WorkerSpec, listed: EngineFacts, problems: list[ProbeError]
    ) -> EngineFacts:
        """Complete the facts `listed` by /v1/models. A route that fails is added to `problems`."""

    @abstractmethod
    async def check(self, client: WorkerClient, scrapes: Scrapes) -> HealthReading:
        """One health check. Raises ProbeError if the worker is not healthy."""

    # Canaries

    def scheduler_refuses_plain_requests(self, role: Role) -> bool:
        """Whether its scheduler answers 400 to a request without hand-off data, which shows that it runs."""
        return False

    def canary_route(self, facts: EngineFacts, role: Role) -> str | None:
        """A route to GET as the canary, where a one-token request is not safe."""
        return None

    # Requests

    other_apis: Collection[Api] = ()
    """The routes that it has besides those that every engine has."""
    prompt_rules = PromptRules()
    """How it builds a prompt's tokens. By default, the router asks a worker for them."""
    resume_rules = ResumeRules()
    rank_header = b"x-data-parallel-rank"
    """The request header that selects one data-parallel rank. `http.headers` must drop a client's copy."""
    lower_priority_goes_first = False
    """How the engine reads the `priority` field of a request."""

    def offers(self, api: Api, facts: EngineFacts) -> bool:
        """Whether a worker may be sent this route. Its model may still lack it, and then it says so."""
        return api.path in APIS or api in self.other_apis

    def understands(self, api: Api, body: Body) -> bool:
        """False for a body in another engine's form, on a path that both have."""
        return True

    def rank_field(self, api: Api, facts: EngineFacts) -> str | None:
        """The field of the body that selects a rank, on a route that ignores `rank_header`."""
        return None

    def adapter_names(self, adapter: str, models: tuple[str, ...]) -> dict[str, str | None]:
        """The model names that a loaded LoRA adapter adds, each with the adapter that the name selects."""
        return {adapter: adapter}

    # KV events

    event_dialect = EventDialect()

    def has_prefix_cache(self, role: Role) -> bool:
        """Whether a worker in this role keeps a prefix cache, and so has events to publish."""
        return True

    # Metrics

    metric_sources: Sequence[MetricSource] = ()
    """The engine's series that feed a unified series. Any other is served without its `KIND:` prefix."""
    cache_series = CacheSeries()

    # Words for warnings, doctor and the cache report

    config_routes: tuple[str, ...] = ()
    """Routes besides /v1/models whose replies go into a bug report."""
    role_flag = "role"
    events_flag = "KV events turned on"
    block_size_flag = "block size"
    how_to_publish_events = "Make it publish KV events over ZMQ, and add events=PORT to its SPEC."
    how_to_publish_on_ipv6: str | None = None
    how_to_cache_prefixes = "Turn its prefix cache on."
    how_to_report_hits = "Make it report cached tokens in the usage of its replies."
    how_to_enlarge_cache: Mapping[Tier, Sequence[str]] = {}
    how_to_use_spare_cache: Mapping[Tier, Sequence[str]] = {}
