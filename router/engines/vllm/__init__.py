"""vLLM."""

from kvrouter.events.dialect import EventDialect
from kvrouter.router.engines.profile import EngineProfile
from kvrouter.router.engines.vllm import probing


class Vllm(EngineProfile):
    kind = "vllm"
    display_name = "vLLM"

    check_reads_metrics = True
    unhealthy_means_dead = True
    describe = staticmethod(probing.describe)
    check = staticmethod(probing.check)

    lower_priority_goes_first = True

    event_dialect = EventDialect(announces_copies=True, clear_keeps_lower_tiers=True)


PROFILE = Vllm()
