"""The steps that vLLM's connectors share: a prefill leg limited to one token, then a decode leg."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import msgspec

from kvrouter.router.handoff.connector import Advice, connector_of
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.hits import Hits
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.handoff.routed_experts import VllmRoutedExperts
from kvrouter.router.http.connection import Payload
from kvrouter.router.protocol.apis import MESSAGES, RESPONSES
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.outputs import Output, read_output
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Worker

_RELEASE_TIMEOUT_S = 30.0
_RESPONSE_ID_KEY = secrets.token_bytes(16)
_MISSES_TO_WARN = 3
_REMOVED_FOR_ONE_TOKEN = (
    "stream_options",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "stop_sequences",
    "return_token_ids",
)
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

OnReply = Callable[[bytes], object]


class PrefillResult(NamedTuple):
    reply: Output
    experts: VllmRoutedExperts


def _edited(body: Body, changes: Mapping[str, object], without: Collection[str] = ()) -> Payload:
    """A continuation has its prompt in kv_transfer_params, and every leg needs that."""
    if "kv_transfer_params" in body and "kv_transfer_params" in changes:
        params = _decode_fields(msgspec.json.encode(changes["kv_transfer_params"]))
        changes = {
            **changes,
            "kv_transfer_params": params | _decode_fields(body.undecoded("kv_transfer_params")),
        }
    return body.edited(changes, without)


def _one_token_body(exchange: Exchange, changes: Mapping[str, object]) -> Payload:
    """Without stop conditions, since most connectors keep the KV only if a request ends on its limit."""
    api, body = exchange.request.api, exchange.request.body
    limits = {name: 1 for name in api.max_tokens_fields if name == api.max_tokens_fields[0] or name in body}
    return _edited(
        body, {**limits, "stream": False, **_request_id_field(exchange), **changes}, _REMOVED_FOR_ONE_TOKEN
    )


async def run_prefill(exchange: Exchange, changes: Mapping[str, object]) -> PrefillResult:
    """Have prefill compute the prompt. `changes` are set in the request's body."""
    leg = await exchange.send(exchange.prefill, _one_token_body(exchange, changes))
    leg.close()
    reply = read_output(leg.first)
    if reply.choices is None and not reply.stop_reason and reply.status in (None, "failed"):
        raise LegError(exchange.prefill, Fault.BROKEN, "its reply is not a completion")
    exchange.prefill_ended()
    exchange.hits.prefill_reported(reply.usage)
    return PrefillResult(
        reply, VllmRoutedExperts(leg.first, exchange.request.body, exchange.services.fallbacks)
    )


async def serve_without_handoff(exchange: Exchange) -> Leg:
    """Prefill has left no KV to fetch, so decode computes the prompt itself."""
    _note_handoff_data(exchange.prefill.worker, has_data=False)
    exchange.services.fallbacks[HandoffFallback.NO_HANDOFF_DATA] += 1
    exchange.hits = Hits(exchange.booking.decode, exchange.services.fallbacks)
    return await exchange.send(exchange.decode, exchange.request.body.payload)


def _note_handoff_data(worker: Worker, has_data: bool) -> None:
    """Warn only of repeated misses. One is normal when the first token happens to end the reply."""
    recent = worker.handoffs.had_data
    recent.append(has_data)
    finding = None
    if (misses := recent.count(False)) >= _MISSES_TO_WARN:
        finding = (
            f"{misses} of its last {len(recent)} prefills left no KV to hand off, so decode computed those "
            f"prompts again; check that its --kv-transfer-config is that of a {worker.connector} kv_producer"
        )
    worker.warn(WorkerWarning.NO_HANDOFF_DATA, finding)


async def run_decode(
    exchange: Exchange,
    experts: VllmRoutedExperts,
    params: object,
    is_pushed: bool,
    only_fetches: bool = False,
    on_drained: OnReply | None = None,
) -> Leg:
    """Send decode the request with `params` as its kv_transfer_params.

    Call this right after prefill replies: nothing renews the lease on the KV until decode has the request.
    With `only_fetches`, decode generates just one token. `on_drained` gets the reply of a clean-up leg.
    """
    _note_handoff_data(exchange.prefill.worker, has_data=True)
    changes = {**_request_id_field(exchange), **experts.decode_fields, "kv_transfer_params": params}
    if only_fetches:
        body = _one_token_body(exchange, changes | _without_thinking_budget(exchange))
    else:
        body = _edited(exchange.request.body, changes)
    try:
        is_leased = connector_of(exchange.prefill.worker).has_lease
        leg = await exchange.send(exchange.decode, body, is_pushed, is_leased)
    except LegError:
        # vLLM has no route that frees prefill's blocks, and the params are not safe to send twice.
        exchange.services.fallbacks[HandoffFallback.STRANDED_BLOCKS] += 1
        raise
    except asyncio.CancelledError:
        # The client left. If decode has the request it frees the blocks, and if not the params are unused.
        if exchange.last_reached is not exchange.decode:
            exchange.services.background.adopt(
                free_unclaimed_kv(exchange, changes, on_drained), _RELEASE_TIMEOUT_S
            )
        raise
    return experts.merge_into(leg)


async def run_plain_decode(
    exchange: Exchange, experts: VllmRoutedExperts, changes: Mapping[str, object]
) -> Leg:
    """Send decode the request without hand-off data. It finds the KV by the prompt's tokens."""
    body, changes = exchange.request.body, {**experts.decode_fields, **changes}
    leg = await exchange.send(exchange.decode, _edited(body, changes) if changes else body.payload)
    return experts.merge_into(leg)


async def free_unclaimed_kv(
    exchange: Exchange, changes: Mapping[str, object], on_reply: OnReply | None = None
) -> None:
    """Free KV that no client waits for, by having decode read it."""
    if has_thinking_budget(exchange):  # Stream instead, and close at the first token.
        body = _edited(exchange.request.body, {**changes, "stream": True})
    else:
        body = _one_token_body(exchange, changes)
    try:
        leg = await exchange.send(exchange.decode, body)
    except BaseException:
        exchange.services.fallbacks[HandoffFallback.STRANDED_BLOCKS] += 1
        raise
    leg.close()
    if on_reply:
        on_reply(leg.first)


def has_thinking_budget(exchange: Exchange) -> bool:
    """vLLM refuses a limit of one token with such a budget, unless the request has `do_remote_decode`."""
    return exchange.request.api is MESSAGES and "thinking" in exchange.request.body


def _without_thinking_budget(exchange: Exchange) -> dict[str, object]:
    """Adaptive thinking gives the same prompt, and is allowed with a limit of one token."""
    thinking = exchange.request.body.get("thinking") if has_thinking_budget(exchange) else None
    is_fixed = isinstance(thinking, dict) and thinking.get("type") == "enabled"
    return {"thinking": {"type": "adaptive"}} if is_fixed else {}


def _request_id_field(exchange: Exchange) -> dict[str, str]:
    """The Responses route ignores the request id header, and makes this the response's id.

    That goes into URLs and gives access to the stored response, so it must be plain and hard to guess.
    """
    if exchange.request.api is not RESPONSES:
        return {}
    digest = hashlib.blake2s(exchange.id, digest_size=16, key=_RESPONSE_ID_KEY)
    return {"request_id": f"resp_{digest.hexdigest()}"}


def kv_transfer_advice(class_name: str, transfer_failed: str) -> Advice:
    """For a connector that is set up by its class and a `kv_role` in --kv-transfer-config."""
    keys = f'"kv_connector":"{class_name}" and "kv_role"'
    return Advice(
        transfer_failed=transfer_failed,
        no_handoff_data=(
            f'Start it with {keys}:"kv_producer" in --kv-transfer-config, or correct connector= in its SPEC.'
        ),
        decode_recomputed=(
            f'Start decode with {keys}:"kv_consumer" in --kv-transfer-config. If it has those, '
            f'"kv_load_failure_policy":"recompute" is hiding a failed transfer. {transfer_failed}'
        ),
    )
