"""SGLang's bootstrap: both workers get the whole request at once, and meet in a room on prefill's server."""

import asyncio
import math
import secrets
import time

from router.handoff.exchange import Exchange
from router.handoff.leg import Leg, LegError
from router.handoff.together import together
from router.proxy.address import bracketed
from router.proxy.stream_events import error_among
from router.workers.worker import Rank

_ROOMS = 2**63


async def run(exchange: Exchange) -> Leg:
    prefill, body = exchange.prefill, exchange.request.body
    meeting = {
        "bootstrap_host": bracketed(prefill.worker.spec.address.host),
        "bootstrap_port": prefill.worker.bootstrap_port,
        "bootstrap_room": _new_room(prefill, exchange.decode),
    }
    where = {} if prefill.pin is None else {"disagg_prefill_dp_rank": prefill.pin}
    prefilling = asyncio.create_task(_prefill(exchange, body.edited(meeting)))
    return await together(exchange, prefilling, exchange.send(exchange.decode, body.edited(meeting | where)))


async def _prefill(exchange: Exchange, body: bytes) -> None:
    """Reads to the end: a 200 can be followed by an error, and closing early would abort the transfer."""
    leg = await exchange.send(exchange.prefill, body)
    try:
        events = leg.first if leg.is_stream else b""
        while events:
            if error := error_among(events):
                raise LegError.in_stream(leg.rank, error)
            events = await leg.more()
    finally:
        leg.close()
    exchange.booking.prefill_ended(time.monotonic())


def _new_room(prefill: Rank, decode: Rank) -> int:
    """A room's remainder picks prefill's rank. In old releases it also picks decode's, where it can."""
    prefill_ranks, decode_ranks = len(prefill.worker.facts.ranks), len(decode.worker.facts.ranks)
    period = math.lcm(prefill_ranks, decode_ranks)
    for_prefill = range(prefill.pin or 0, period, prefill_ranks)
    remainder = next((each for each in for_prefill if each % decode_ranks == decode.pin), prefill.pin or 0)
    return (1 + secrets.randbelow(_ROOMS // period - 1)) * period + remainder
