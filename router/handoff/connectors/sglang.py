"""SGLang's disaggregation: both workers get the request at once.

They find each other by a random number, the bootstrap room, on prefill's bootstrap server.
"""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from kvrouter.router.engines.facts import release_of
from kvrouter.router.errors import drop_tracebacks
from kvrouter.router.handoff.connector import Advice, Connector, LogFault
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Leg
from kvrouter.router.handoff.routed_experts import SglangRoutedExperts, routed_experts_in
from kvrouter.router.handoff.samples import run_samples
from kvrouter.router.http.address import bracketed
from kvrouter.router.http.connection import Payload
from kvrouter.router.protocol.apis import MESSAGES, RESPONSES, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.sequences import prompts_in, samples_of
from kvrouter.router.workers.worker import Rank, Worker

_ROOMS = 2**63
_PREFILL_TAIL_S = 60.0
# Earlier releases drop the bootstrap fields on these routes.
_FIRST_TO_CARRY = {RESPONSES: (0, 5, 23), MESSAGES: (1, 0, 0)}


def run(exchange: Exchange) -> Awaitable[Leg]:
    """The engines would give all of a request's samples one room, so each is a request of its own."""
    request = exchange.request
    if not request.is_one_sequence and (count := samples_of(request.api, request.body)) > 1:
        return run_samples(exchange, count, _hand_off)
    return _hand_off(exchange, request.body, exchange.prefill_ended)


async def _hand_off(exchange: Exchange, body: Body, on_prefilled: Callable[[], None]) -> Leg:
    prefill, bootstrap = exchange.prefill, _bootstrap_fields(exchange, body)
    for_decode = exchange.pin_fields(exchange.decode)
    if prefill.pin is not None:
        for_decode["disagg_prefill_dp_rank"] = prefill.pin
    prefill_sent = asyncio.Event()
    prefilling = asyncio.create_task(
        _prefill(exchange, body.edited(bootstrap | exchange.pin_fields(prefill)), prefill_sent, on_prefilled)
    )
    decoding = asyncio.create_task(_decode(exchange, body.edited(bootstrap | for_decode), prefill_sent))
    try:
        await asyncio.wait([prefilling, decoding], return_when=asyncio.FIRST_COMPLETED)
        if prefilling.done() and not _has_succeeded(decoding):
            prefilling.result()  # Raise prefill's failure, which is the cause of any of decode's.
        leg = await decoding
        if body.get("return_routed_experts"):
            await asyncio.wait([prefilling], timeout=_PREFILL_TAIL_S)
            rows = prefilling.result() if _has_succeeded(prefilling) else None
            SglangRoutedExperts(rows, exchange.decode.worker, exchange.services.fallbacks).merge_into(
                leg, exchange.hits
            )
        return leg
    except BaseException:
        # A leg that is left alone would wait five minutes for the other.
        prefilling.cancel()
        decoding.cancel()
        decoding.add_done_callback(_close_if_open)
        raise
    finally:
        # Prefill's reply can end a whole batch later than decode's first token.
        exchange.services.background.adopt(prefilling, _PREFILL_TAIL_S)


def _bootstrap_fields(exchange: Exchange, body: Body) -> dict[str, object]:
    """A batch gets a room for each prompt. Counted up from one room, they would lead to different ranks."""
    prefill, request = exchange.prefill, exchange.request
    prompts = 1 if request.is_one_sequence else prompts_in(request.api, body)
    fields: dict[str, list[Any]] = {
        "bootstrap_host": [bracketed(prefill.worker.spec.address.host)] * prompts,
        "bootstrap_port": [prefill.worker.bootstrap_port] * prompts,
        "bootstrap_room": [_new_room(prefill, exchange.decode) for _ in range(prompts)],
    }
    return {name: values if prompts > 1 else values[0] for name, values in fields.items()}


def _has_succeeded(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _close_if_open(decoding: asyncio.Task[Leg]) -> None:
    if _has_succeeded(decoding):
        decoding.result().close()
    elif not decoding.cancelled():
        drop_tracebacks(decoding.exception())


async def _decode(exchange: Exchange, body: Payload, prefill_sent: asyncio.Event) -> Leg:
    # Decode reserves blocks at once, and after an abort holds them for 30 s if prefill is unreachable.
    await prefill_sent.wait()
    return await exchange.send(exchange.decode, body)


async def _prefill(
    exchange: Exchange, body: Payload, sent: asyncio.Event, on_prefilled: Callable[[], None]
) -> bytes | None:
    """Reads to the end: a 200 can be followed by an error, and closing early would abort the transfer.

    Returns the prompt's routed experts, if it has them.
    """
    with await exchange.send(exchange.prefill, body, on_sent=sent.set) as leg:
        rows = routed_experts_in(leg.first)
        while events := await leg.more():
            rows = rows or routed_experts_in(events)
    on_prefilled()
    return rows


def _new_room(prefill: Rank, decode: Rank) -> int:
    """SGLang takes the room modulo its ranks as prefill's rank, and in old releases as decode's too.

    So choose a room that gives prefill's booked rank and, if one exists, decode's as well.
    """
    prefill_ranks, decode_ranks = len(prefill.worker.facts.ranks), len(decode.worker.facts.ranks)
    period = math.lcm(prefill_ranks, decode_ranks)
    for_prefill = range(prefill.pin or 0, period, prefill_ranks)
    remainder = next((each for each in for_prefill if each % decode_ranks == decode.pin), prefill.pin or 0)
    return (1 + secrets.randbelow(_ROOMS // period - 1)) * period + remainder


def _carries(api: Api, worker: Worker) -> bool:
    release = release_of(worker.facts.version)
    return release is None or release >= _FIRST_TO_CARRY[api]


CONNECTOR = Connector(
    display_name="SGLang",
    engine="sglang",
    run=run,
    carries=_carries,
    hands_off_several=True,
    # Both roles refuse a request that has no bootstrap room.
    decode_serves_alone=False,
    prefill_serves_alone=False,
    legs_are_concurrent=True,
    needs_equal_block_sizes=True,
    advice=Advice(
        transfer_failed=(
            "Decode must reach prefill's --disaggregation-bootstrap-port at the host in its URL, and both "
            "need the same --page-size and --disaggregation-transfer-backend."
        ),
        log_faults=(
            LogFault("Page size mismatch", ("transfer", "decode"), "Give both engines the same --page-size."),
        ),
    ),
)
