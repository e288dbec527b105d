"""LMCache: prefill writes the KV into decode's buffer and sends us notices. Decode finds it by content.

`ret_first_tok` is left out: with it, aborting the prefill leg takes the engine down.
"""

import asyncio
import time

from router.errors import drop_tracebacks
from router.handoff.exchange import Exchange
from router.handoff.leg import Fault, Leg, LegError
from router.handoff.routed_experts import VllmRows
from router.handoff.vllm_legs import consume, has_thinking_budget, run_plain_decode, run_prefill

_CLEAN_UP_PATIENCE_S = 600.0


async def run(exchange: Exchange) -> Leg:
    transferring = asyncio.create_task(_transfer(exchange))
    try:
        return await run_plain_decode(exchange, await asyncio.shield(transferring))
    except BaseException as error:
        if _may_have_sent(error, exchange):
            exchange.services.errands.adopt(_empty_buffer(exchange, transferring), _CLEAN_UP_PATIENCE_S)
        raise


async def _transfer(exchange: Exchange) -> VllmRows:
    receiver, notices = exchange.decode.worker.spec, exchange.services.notices
    # Prefill blocks on a hung receiver, which must then be found as well.
    exchange.services.watchdog.watch(exchange.decode).expect(time.monotonic())
    with notices.expecting(len(receiver.init_port)) as transfer:
        spec = {
            "req_id": transfer.id,
            "receiver_host": receiver.address.host,
            "receiver_init_port": receiver.init_port,
            "receiver_alloc_port": receiver.alloc_port,
        }
        waiver = {"do_remote_decode": True} if has_thinking_budget(exchange) else {}
        _, rows = await run_prefill(exchange, {"kv_transfer_params": {"disagg_spec": spec, **waiver}})
        # A failed transfer sends no notice. Decode then computes what it lacks.
        if lapse := await notices.wait(transfer, exchange.prefill.worker):
            exchange.services.fallbacks[lapse] += 1
    return rows


def _may_have_sent(error: BaseException, exchange: Exchange) -> bool:
    never_ran = (Fault.UNREACHABLE, Fault.BUSY, Fault.REFUSED, Fault.NOT_FOUND)
    return not (isinstance(error, LegError) and error.rank is exchange.prefill and error.fault in never_ran)


async def _empty_buffer(exchange: Exchange, transferring: asyncio.Task[VllmRows]) -> None:
    """Only a request that reads the chunks frees them, and a full buffer blocks every later transfer."""
    changes: dict[str, object] = {}
    try:
        changes = (await transferring).for_decode
    except LegError as error:
        drop_tracebacks(error)
    await consume(exchange, changes)
