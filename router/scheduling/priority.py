"""Reads a request's priority, by which the admission queue is ordered, and holds it to a tenant's highest."""

import re

from kvrouter.router.engines.registry import profile_of
from kvrouter.router.errors import ApiError
from kvrouter.router.http.headers import Headers
from kvrouter.router.protocol.body import Body
from kvrouter.router.workers.model_pool import ModelPool

HEADER = b"x-kvrouter-priority"
_ENGINE_HEADER = b"x-vllm-priority"
_WHOLE_NUMBER = re.compile(rb"[+-]?\d{1,18}")


def priority_of(headers: Headers, body: Body, pool: ModelPool) -> int:
    """Higher goes first. The header wins over the body's field, which is read as the engine reads it."""
    if header := next((value for name, value in headers if name == HEADER), None):
        if not _WHOLE_NUMBER.fullmatch(header.strip()):
            name = HEADER.decode()
            raise ApiError(
                400, "invalid_priority", f"{name} must be a whole number; higher goes first.", name
            )
        return int(header)
    stated = body.get("priority")
    if not isinstance(stated, int):  # An invalid value is left for the engine to refuse.
        return 0
    return -stated if any(profile_of(kind).lower_priority_goes_first for kind in pool.workers) else stated


def cap_engine_priority(headers: Headers, body: Body, highest: int) -> None:
    """Edits the headers and the body, so that no engine reads a priority above `highest` from them.

    A flag decides which way SGLang reads the number, and it may put any number ahead of none.
    """
    headers[:] = [each for each in headers if each[0] != _ENGINE_HEADER]
    if "priority" in body:
        stated = body.get("priority")
        if highest <= 0 or not isinstance(stated, int):  # Engines would also take "5" and 5.0.
            body.drop(["priority"])
        elif abs(stated) > highest:
            body.amend({"priority": highest if stated > 0 else -highest})
