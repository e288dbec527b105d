"""Reads from a worker's /metrics where its prompt tokens came from, and whether it caches prefixes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Self

from kvrouter.router.engines.client import ProbeError, WorkerClient
from kvrouter.router.exporters.scrape_parser import Family, ParsedScrape
from kvrouter.router.workers.worker import Rank

BY_SOURCE = "vllm:prompt_tokens_by_source_total"
LOCAL_HITS = ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total")
PROMPT_TOKENS = ("vllm:prompt_tokens_total", "sglang:prompt_tokens_total")
_CACHE_CONFIG = "vllm:cache_config_info"
_WANTED = (BY_SOURCE, *LOCAL_HITS, *PROMPT_TOKENS, _CACHE_CONFIG)


class Counters:
    def __init__(self, text: str = "") -> None:
        self.text = text

    @classmethod
    async def of(cls, client: WorkerClient) -> Self:
        """Scrape a worker. The result is empty if that fails."""
        with suppress(ProbeError):
            return cls((await client.call("/metrics") or b"").decode(errors="replace"))
        return cls()

    def trimmed(self) -> "Counters":
        """With only the series that we read."""
        return Counters("\n".join(line for line in self.text.splitlines() if line.startswith(_WANTED)))

    @cached_property
    def _families(self) -> dict[str, Family]:
        exposition = ParsedScrape({})
        list(exposition.read(self.trimmed().text.encode()))
        return exposition.families

    def _samples(self, *names: str) -> Iterator[tuple[Mapping[str, str], float]]:
        for name in self._families.keys() & names:
            yield from ((labels.values, value) for _, labels, value in self._families[name].rows)

    def total(self, rank: Rank, *names: str, **labels: str) -> float | None:
        """None if there is no such series. SGLang counts for all its ranks together."""
        number = str(rank.number)
        values = [
            value
            for own, value in self._samples(*names)
            if own.get("engine", number) == number and labels.items() <= own.items()
        ]
        return sum(values) if values else None

    def gain(self, before: "Counters", rank: Rank, *names: str, **labels: str) -> int | None:
        """The increase since `before`. None if it is unknown, or if the counter was reset."""
        now = self.total(rank, *names, **labels)
        if now is None or not before.text:
            return None
        gained = now - (before.total(rank, *names, **labels) or 0)
        return int(gained) if 0 <= gained < 2**53 else None

    @property
    def has_prefix_caching_off(self) -> bool:
        return any(own.get("enable_prefix_caching") == "False" for own, _ in self._samples(_CACHE_CONFIG))
