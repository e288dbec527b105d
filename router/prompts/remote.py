"""Asks a worker for a request's token ids."""

from msgspec import Struct

from events.types import pack_tokens
from router.prompts.chat import Json
from router.prompts.local import CHAT_RULES
from router.workers.client import ProbeError
from router.workers.fleet import Fleet
from router.workers.worker import Worker

PATIENCE_S = 2.0
_MAX_CALLS = 256


class NoTokensError(Exception):
    """The argument is the reason to count."""


class _Reply(Struct):
    tokens: list[int]


class RemoteTokenizer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._turn = 0
        self._calls = 0

    async def encode(self, request: Json, workers: list[Worker]) -> bytes:
        """Asks one of `workers`, in turn. They must be of one kind and model."""
        self._turn += 1
        worker = workers[self._turn % len(workers)]
        monitor = self._fleet.monitors.get(worker.id)
        if monitor is None or self._calls >= _MAX_CALLS:
            raise NoTokensError("worker_busy")
        body = CHAT_RULES[worker.facts.kind].tokenize_request(request) if "messages" in request else request
        if worker.facts.models:
            body = {"model": worker.facts.base_model, **body}
        self._calls += 1
        try:
            reply = await monitor.client.read("/tokenize", _Reply, body, PATIENCE_S)
        except ProbeError as error:
            reason = "worker_unreachable" if error.reason == "unreachable" else "worker_refused"
            raise NoTokensError(reason) from None
        finally:
            self._calls -= 1
        if reply is None:
            raise NoTokensError("not_offered")
        return pack_tokens(reply.tokens)
