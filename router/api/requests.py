"""What happened to a request, on whichever replica served it."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter

from fastapi import Response
from msgspec.structs import asdict, replace

from kvrouter.router.api.admin import admin_routes
from kvrouter.router.api.parts import StatsDep, StoreDep
from kvrouter.router.api.views import as_json
from kvrouter.router.errors import ApiError
from kvrouter.router.pipeline.choices import Choice
from kvrouter.router.pipeline.history import KEPT, LISTED, TOPIC, History
from kvrouter.router.pipeline.outcomes import USABLE_REQUEST_ID
from kvrouter.router.pipeline.request_entry import RequestEntry
from kvrouter.state.questions import Questions, replica_of
from kvrouter.state.store import Store

requests = admin_routes()

_LATEST_TOPIC = "latest"


@dataclass
class _RequestList:
    requests: list[RequestEntry]
    incomplete: str | None = None
    """Why some replicas' requests may be missing."""


@requests.get("/requests")
async def list_requests(stats: StatsDep, store: StoreDep, id: str = "", errors: bool = False) -> Response:
    """This replica's latest, or its latest with an error. With `id`, those of that id on every replica."""
    if id:
        return as_json(await _find(id, stats.history, store))
    latest = await _latest("errors" if errors else "all", stats.history, store)
    return as_json(_RequestList(_newest(latest.requests), latest.incomplete))


@requests.get("/requests/{id:path}")
async def show_request(stats: StatsDep, store: StoreDep, id: str) -> Response:
    """The newest request with this `x-request-id`, on any replica. `earlier` has others with the same id."""
    found = await _find(id, stats.history, store)
    if not found.requests:
        message = f"No request has the id '{id[:200]}'. Each replica keeps its last {KEPT:,} until it stops."
        if found.incomplete:
            message += f" Other replicas may have it, but {found.incomplete}."
        raise ApiError(404, "request_not_found", message)
    newest, *earlier = found.requests
    return as_json(asdict(newest) | {"earlier": earlier, "incomplete": found.incomplete})


@requests.get("/decisions")
async def list_decisions(stats: StatsDep, store: StoreDep) -> Response:
    """This replica's latest, newest first. Each retry is a decision of its own."""
    latest = await _latest("placed", stats.history, store)
    attempts = [(entry, each) for entry in latest.requests for each in entry.attempts]
    attempts.sort(key=lambda pair: pair[1].time, reverse=True)
    decisions = [
        {
            "time": attempt.time,
            "request_id": entry.id,
            "route": entry.route,
            "model": attempt.model,
            "attempt": attempt.number,
            "prompt_tokens": attempt.prompt_tokens,
            "queue_seconds": attempt.queue_seconds,
            "prefill": _without_zero_terms(attempt.prefill),
            "decode": attempt.decode and _without_zero_terms(attempt.decode),
        }
        for entry, attempt in attempts[:LISTED]
    ]
    return as_json({"decisions": decisions})


def answer_other_processes(questions: Questions, history: History) -> None:
    questions.answerers[_LATEST_TOPIC] = partial(_own_latest, history)


async def _own_latest(history: History, which: str) -> list[RequestEntry]:
    return history.latest_placed() if which == "placed" else history.latest(which == "errors")


async def _latest(which: str, history: History, store: Store) -> _RequestList:
    answers = await store.questions.ask_processes(_LATEST_TOPIC, which, list[RequestEntry])
    own = await _own_latest(history, which)
    return _RequestList([*own, *chain(*answers.by_replica.values())], answers.problem)


def _newest(entries: list[RequestEntry]) -> list[RequestEntry]:
    return sorted(entries, key=attrgetter("time"), reverse=True)[:LISTED]


async def _find(request_id: str, history: History, store: Store) -> _RequestList:
    if not USABLE_REQUEST_ID.fullmatch(request_id.encode()):
        return _RequestList([])
    answers = await store.questions.ask(TOPIC, request_id, list[RequestEntry])
    by_replica = [(store.status().replica, history.with_id(request_id))]
    by_replica += [(replica_of(name), entries) for name, entries in answers.by_replica.items()]
    found = [replace(entry, replica=name) for name, entries in by_replica for entry in entries]
    return _RequestList(_newest(found), answers.problem)


def _without_zero_terms(choice: Choice) -> Choice:
    return replace(choice, terms={name: value for name, value in choice.terms.items() if value})
