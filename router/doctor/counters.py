"""Reads from a worker's /metrics where its prompt tokens came from, and whether it caches prefixes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Self

from kvrouter.router.engines.cache_series import Series
from kvrouter.router.engines.client import ProbeError, WorkerClient
from kvrouter.router.engines.registry import profiles
from kvrouter.router.exporters.scrape_parser import Family, ParsedScrape
from kvrouter.router.workers.worker import Rank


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
        wanted = tuple(each.name for engine in profiles().values() for each in engine.cache_series if each)
        return Counters("\n".join(line for line in self.text.splitlines() if line.startswith(wanted)))

    @cached_property
    def _families(self) -> dict[str, Family]:
        exposition = ParsedScrape({})
        list(exposition.read(self.trimmed().text.encode()))
        return exposition.families

    def _samples(self, series: Series | None) -> Iterator[tuple[Mapping[str, str], float]]:
        if series and (family := self._families.get(series.name)):
            for _, labels, value, _ in family.rows:
                if not series.where or series.where in labels.values.items():
                    yield labels.values, value

    def has(self, series: Series | None) -> bool:
        return any(self._samples(series))

    def total(self, rank: Rank, series: Series | None) -> float | None:
        """None if there is no such series. SGLang counts for all its ranks together."""
        number = str(rank.number)
        values = [value for labels, value in self._samples(series) if labels.get("engine", number) == number]
        return sum(values) if values else None

    def gain(self, before: "Counters", rank: Rank, series: Series | None) -> int | None:
        """The increase since `before`. None if it is unknown, or if the counter was reset."""
        now = self.total(rank, series)
        if now is None or not before.text:
            return None
        gained = now - (before.total(rank, series) or 0)
        return int(gained) if 0 <= gained < 2**53 else None
