"""LMCache: prefill writes the KV into decode's buffer and sends us a notice. Decode finds it by its tokens.

We do not set `ret_first_tok`, because with it an aborted prefill leg crashes the engine.
"""

import asyncio
import hashlib
import re
import time
from contextlib import ExitStack
from typing import NamedTuple

from kvrouter.events.time_slicer import wait_at_most
from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.errors import drop_tracebacks
from kvrouter.router.handoff.connector import Advice, Connector, LogFault
from kvrouter.router.handoff.exchange import Exchange, new_id
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.handoff.routed_experts import VllmRoutedExperts
from kvrouter.router.handoff.vllm_legs import (
    free_unclaimed_kv,
    has_thinking_budget,
    run_plain_decode,
    run_prefill,
)
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback

_CLEAN_UP_TIMEOUT_S = 600.0
_LATE_NOTICE_TIMEOUT_S = 60.0
# A tag is part of each chunk's key, so a tag that no sender uses makes decode compute the prompt itself.
_READ_NO_CHUNKS = {"kv_transfer_params": {"lmcache.tag.kvrouter": "unfinished"}}


class _SendResult(NamedTuple):
    experts: VllmRoutedExperts
    is_unfinished: bool = False
    """Decode must not read the chunks: its buffer lists them before they are written, giving wrong text."""


async def run(exchange: Exchange) -> Leg:
    transferring = asyncio.create_task(_transfer(exchange))
    try:
        experts, is_unfinished = await asyncio.shield(transferring)
        return await run_plain_decode(exchange, experts, _READ_NO_CHUNKS if is_unfinished else {})
    except BaseException as error:
        if _may_have_sent(error, exchange):
            exchange.services.background.adopt(_drain_buffer(exchange, transferring), _CLEAN_UP_TIMEOUT_S)
        raise


async def _transfer(exchange: Exchange) -> _SendResult:
    receiver, notices = exchange.decode.worker.spec, exchange.services.notices
    # Prefill blocks if decode hangs, so the stall detector must watch decode from now on.
    exchange.services.stall_detector.watch(exchange.decode).expect(time.monotonic())
    with ExitStack() as listening:
        transfer = listening.enter_context(notices.expecting(len(receiver.init_port)))
        spec = {
            "req_id": transfer.id,
            "receiver_host": receiver.address.host,
            "receiver_init_port": receiver.init_port,
            "receiver_alloc_port": receiver.alloc_port,
        }
        # This key only makes vLLM accept a limit of one token.
        waiver = {"do_remote_decode": True} if has_thinking_budget(exchange) else {}
        _, experts = await run_prefill(exchange, {"kv_transfer_params": {"disagg_spec": spec, **waiver}})
        sender = exchange.prefill.worker
        if (fallback := await notices.wait(transfer, sender)) is None:
            sender.handoffs.sends_notices = True
            return _SendResult(experts)
        exchange.services.fallbacks[fallback] += 1
        # A missing notice means an unfinished transfer only if this sender's notices can reach us.
        if fallback != HandoffFallback.NOTICE_TIMEOUT or not sender.handoffs.sends_notices:
            return _SendResult(experts)
        draining = _drain_buffer_after_notice(exchange, experts, transfer.arrived, listening.pop_all())
        exchange.services.background.adopt(draining, _CLEAN_UP_TIMEOUT_S)
        return _SendResult(experts, is_unfinished=True)


def _may_have_sent(error: BaseException, exchange: Exchange) -> bool:
    never_ran = (Fault.UNREACHABLE, Fault.BUSY, Fault.BAD_REQUEST, Fault.NOT_FOUND)
    return not (isinstance(error, LegError) and error.rank is exchange.prefill and error.fault in never_ran)


async def _drain_buffer(exchange: Exchange, transferring: asyncio.Task[_SendResult]) -> None:
    """Only a request that reads the chunks frees them, and a full buffer blocks every later transfer."""
    changes: dict[str, object] = {}
    try:
        sent = await transferring
        if sent.is_unfinished:
            return
        changes = sent.experts.decode_fields
    except LegError as error:
        drop_tracebacks(error)
    await free_unclaimed_kv(exchange, changes)


async def _drain_buffer_after_notice(
    exchange: Exchange, experts: VllmRoutedExperts, notice: asyncio.Event, listening: ExitStack
) -> None:
    with listening:
        await wait_at_most(notice, _LATE_NOTICE_TIMEOUT_S)
    # A new salt makes decode miss its own cache and read the chunks, whose tag stays the same. It also keeps
    # later requests from hitting those blocks, which may be incomplete.
    await free_unclaimed_kv(exchange, {**experts.decode_fields, "cache_salt": new_id(16).decode()})


def _spec_problem(spec: WorkerSpec) -> str | None:
    if spec.role is Role.DECODE and not 0 < len(spec.init_port) == len(spec.alloc_port):
        return "LMCache needs its init_port and alloc_port, each with one port per TP rank"
    return None


def _salt_as_tag(salt: str) -> dict[str, str]:
    """A digest, since some characters of a salt would break the text form of a chunk's key."""
    return {"lmcache.tag.salt": hashlib.sha256(salt.encode()).hexdigest()[:32]}


_KVCACHED = "Under kvcached, set KVCACHED_CONTIGUOUS_LAYOUT=false on the engines."

CONNECTOR = Connector(
    display_name="LMCache",
    engine="vllm",
    run=run,
    decode_serves_alone=True,
    prefill_serves_alone=False,  # Before 0.5.7, a sender crashes on a request that names no receiver.
    spec_problem=_spec_problem,
    salt_params=_salt_as_tag,
    class_names=("LMCacheConnectorV1", "LMCacheConnectorV1Dynamic"),
    metric_prefix=b"lmcache:",  # Served only if the engine was started with PROMETHEUS_MULTIPROC_DIR.
    may_be_cache_tier=True,
    sends_notices=True,
    moves_chunks=True,
    listening_ports=lambda spec: spec.init_port + spec.alloc_port if spec.role is Role.DECODE else (),
    logged_hit=re.compile(r"LMCache hit tokens: (\d{1,9})"),
    advice=Advice(
        transfer_failed=(
            "Prefill must reach decode's pd_peer_init_port and pd_peer_alloc_port at the host in its URL, "
            "and decode's pd_buffer_size must have room."
        ),
        decode_recomputed=(
            "Give both engines the same PYTHONHASHSEED, LMCache chunk_size and model path, and set enable_pd "
            "and pd_role: receiver on decode. If chunk_size is above the prompt's length, raise "
            "--prompt-tokens."
        ),
        prefill_failed=_KVCACHED,
        port_closed=(
            "Give its pd_peer_init_port and pd_peer_alloc_port as init_port and alloc_port, check that "
            "it has pd_role: receiver, and let this host reach those ports."
        ),
        log_faults=(
            LogFault("tensor is non-contiguous for reasons other than permutation", ("prefill",), _KVCACHED),
        ),
    ),
)
