"""What a worker's own metrics say about where its prompt tokens came from, and how it is set up."""

from contextlib import suppress
from functools import cached_property
from typing import Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from router.workers.client import ProbeError, WorkerClient
from router.workers.worker import Rank

BY_SOURCE = "vllm:prompt_tokens_by_source_total"
LOCAL_HITS = ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total")
PROMPT_TOKENS = ("vllm:prompt_tokens_total", "sglang:prompt_tokens_total")
_CACHE_CONFIG = "vllm:cache_config_info"
_WANTED = (BY_SOURCE, *LOCAL_HITS, *PROMPT_TOKENS, _CACHE_CONFIG)


class Scrape:
    def __init__(self, text: str = "") -> None:
        self.text = text

    @classmethod
    async def of(cls, client: WorkerClient) -> Self:
        """Empty if the worker gives none."""
        with suppress(ProbeError):
            return cls((await client.call("/metrics") or b"").decode(errors="replace"))
        return cls()

    @cached_property
    def _samples(self) -> list[Sample]:
        wanted = "\n".join(line for line in self.text.splitlines() if line.startswith(_WANTED))
        with suppress(ValueError, IndexError):
            return [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
        return []

    def total(self, rank: Rank, *names: str, **labels: str) -> float | None:
        """None if there is no such series. SGLang counts for all its ranks together."""
        number = str(rank.number)
        values = [
            sample.value
            for sample in self._samples
            if sample.name in names
            and sample.labels.get("engine", number) == number
            and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def gain(self, before: "Scrape", rank: Rank, *names: str, **labels: str) -> int | None:
        now = self.total(rank, *names, **labels)
        if now is None or not before.text:
            return None
        gained = now - (before.total(rank, *names, **labels) or 0)
        return int(gained) if 0 <= gained < 2**53 else None

    @property
    def denies_prefix_caching(self) -> bool:
        configs = (sample.labels for sample in self._samples if sample.name == _CACHE_CONFIG)
        return any(labels.get("enable_prefix_caching") == "False" for labels in configs)

    @property
    def lacks_nixl(self) -> bool:
        return PROMPT_TOKENS[0] in self.text and "vllm:nixl_" not in self.text
