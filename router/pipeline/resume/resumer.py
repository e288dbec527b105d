"""Decides whether an interrupted stream can go on elsewhere, and tries the ways of doing so in turn."""

from kvrouter.router.config.settings import Settings
from kvrouter.router.pipeline.body_budget import BodyBudget
from kvrouter.router.pipeline.placer import Placer
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.tokenize.reader import PromptReader


class Resumer:
    def __init__(
        self,
        settings: Settings,
        placer: Placer,
        prompts: PromptReader,
        budget: BodyBudget,
        stats: TrafficStats,
    ) -> None:
        self._is_on = settings.resume == "auto"
        self._placer = placer
        self._prompts = prompts
        self._budget = budget
        self._stats = stats
