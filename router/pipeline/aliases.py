"""Gives a request that names an alias one of that alias's models."""

from collections import Counter
from enum import StrEnum, auto
from typing import Any

from kvrouter.router.config.aliases import AliasTable
from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.health.availability import ModelStatus, model_statuses
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.http.headers import Headers
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.openings import opening_hash
from kvrouter.router.scheduling.conversations.hints import session_of
from kvrouter.router.workers.catalog import NotServedError
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.sides import by_preference


class AliasFallback(StrEnum):
    """Why a request did not get its conversation's model. The values are metric labels."""

    NOT_READY = auto()
    FAILED = auto()


def conversation_hash(api: Api, body: Body, headers: Headers) -> int:
    return session_of(headers, body) or opening_hash(api, body)


class Aliases:
    def __init__(self, table: AliasTable, fleet: Fleet) -> None:
        self.table = table
        self.fallbacks: Counter[AliasFallback] = Counter()
        self._fleet = fleet

    def resolve(self, api: Api, body: Body, headers: Headers, is_counted: bool = True) -> list[str]:
        """Puts a model in an alias's place, and returns the models to try if that one fails."""
        if not (self.table and (weights := self.table.get(alias := body.text("model") or ""))):
            return []
        models = by_preference(conversation_hash(api, body, headers) if len(weights) > 1 else 0, weights)
        catalog = self._fleet.catalog
        served = [each for each in models if catalog.serves(each)]
        if not served:
            raise self._unserved(alias, models)
        served.sort(key=lambda each: not catalog.pool(each).cached(_has_sound_rank))
        self.fallbacks[AliasFallback.NOT_READY] += is_counted and served[0] != models[0]
        body.amend({"model": served[0]})
        return served[1:]

    def next_model(self, others: list[str], error: ApiError) -> str | None:
        """Takes it from `others`. None if there is none, or if another model would not help."""
        may_help = (
            error.fault is not Fault.BAD_REQUEST if isinstance(error, LegError) else error.code == "no_worker"
        )
        while may_help and others:
            if self._fleet.catalog.serves(model := others.pop(0)):
                self.fallbacks[AliasFallback.FAILED] += 1
                return model
        return None

    def cards(self) -> dict[str, dict[str, Any]]:
        """The workers' model cards, and one for each alias that has a model here."""
        own = self._fleet.catalog.cards
        cards = dict(own)
        for alias, weights in self.table.items():
            heaviest_first = sorted(weights, key=weights.__getitem__, reverse=True)
            if listed := [own[each] for each in heaviest_first if each in own]:
                cards[alias] = listed[0] | {"id": alias}
                lengths = [each.get("max_model_len") for each in listed]
                if known := [each for each in lengths if isinstance(each, int)]:
                    cards[alias]["max_model_len"] = min(known)
        return cards

    def statuses(self) -> list[ModelStatus]:
        """Of the names that clients can use."""
        return model_statuses(self._fleet, self.table)

    def _unserved(self, alias: str, models: list[str]) -> NotServedError:
        """A 404 only if none of its models is likely to come."""
        error = max(map(self._fleet.catalog.refusal, models), key=lambda each: each.status)
        cause = f"'{alias}' is an alias for {' and '.join(sorted(models))}. {error.cause}"
        return NotServedError(error.status, cause, error.served)


def _has_sound_rank(pool: ModelPool) -> bool:
    """A pool has suspect or ejected ranks only as its last resort."""
    ranks = [*pool.unsplit, *pool.prefill, *pool.standalone]
    return any(rank not in pool.suspects and not rank.worker.is_ejected for rank in ranks)
