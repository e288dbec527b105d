"""Runs two legs that wait for each other, so that neither is left waiting when the other fails."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from router.handoff.exchange import Exchange
from router.handoff.leg import Leg

_PREFILL_TAIL_S = 60.0


async def together(
    exchange: Exchange, prefilling: asyncio.Task[None], decode: Coroutine[Any, Any, Leg]
) -> Leg:
    """Returns decode's leg at its first output. Prefill may still be winding up, and is left to finish."""
    decoding = asyncio.create_task(decode)
    try:
        await asyncio.wait([prefilling, decoding], return_when=asyncio.FIRST_COMPLETED)
        if prefilling.done() and not _has_succeeded(decoding):
            prefilling.result()  # Its failure comes first, since decode's would only be the consequence.
        leg = await decoding
    except BaseException:
        prefilling.cancel()
        decoding.cancel()
        decoding.add_done_callback(_close_if_open)
        raise
    finally:
        exchange.services.errands.adopt(prefilling, _PREFILL_TAIL_S)
    return leg


def _has_succeeded(task: asyncio.Task[Leg]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _close_if_open(decoding: asyncio.Task[Leg]) -> None:
    if _has_succeeded(decoding):
        decoding.result().close()
