"""vLLM's NIXL connector in push mode: decode registers its blocks with prefill, which writes to them.

The engines match the legs by `transfer_id`, or before vLLM 0.36 by route and request id. We send the legs one
after the other, although the engines would take both at once: if prefill failed, decode would keep its blocks
for good, and decode needs the id in prefill's reply to renew the lease.
"""

from kvrouter.router.handoff.connector import Connector
from kvrouter.router.handoff.connectors.nixl import TRANSFER_FAILED, NixlParams, prefill_then_decode
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Leg
from kvrouter.router.handoff.vllm_legs import kv_transfer_advice


async def run(exchange: Exchange) -> Leg:
    return await prefill_then_decode(exchange, "nixl_push", _is_complete)


def _is_complete(params: NixlParams) -> bool:
    # Decode's scheduler reads these without a check, so a missing one would take the engine down.
    return bool(params.remote_port and params.tp_size and params.remote_request_id)


CONNECTOR = Connector(
    display_name="NIXL",
    engine="vllm",
    run=run,
    has_lease=True,
    decode_serves_alone=True,
    prefill_serves_alone=True,
    shown_as="nixl",  # Only the reply to a prefill leg tells push from pull.
    advice=kv_transfer_advice("NixlPushConnector", TRANSFER_FAILED),
)
