"""Checks that KV really moved, and that a second prompt found the first one's blocks."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from kvrouter.router.doctor.attempt import Attempt, SentLeg
from kvrouter.router.doctor.checks import Check, CheckStage
from kvrouter.router.doctor.logs import EngineLog, logged_hit
from kvrouter.router.doctor.pair_runs import PairRun
from kvrouter.router.doctor.samples import min_cached_tokens, shared_tokens
from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback


class NoListener(NamedTuple):
    """Why doctor cannot receive transfer notices."""

    why: str
    fix: str


class _TransferEvidence(NamedTuple):
    tokens: int
    """How many tokens' KV decode received."""
    source: str
    is_enough: bool


class _TextChoice(msgspec.Struct):
    text: str


class _Completion(msgspec.Struct):
    choices: list[_TextChoice]


def transfer(run: PairRun, logs: list[EngineLog], no_listener: NoListener | None) -> Iterator[Check]:
    """Whether KV moved. Only the first prompt shows that, since decode has most of the second cached."""
    (_, prefill, decode), cold = run.pair, run.cold
    if cold is None or run.pair.is_whole or not cold.leg_to(decode):
        return
    stage, connector = CheckStage("transfer", decode, prefill), connector_of(decode.worker)
    evidence = _transfer_evidence(run, cold, logs) if cold.is_served else None
    if connector.sends_notices:
        yield _notice(run, cold, evidence, no_listener)
    if not cold.is_served or HandoffFallback.NO_HANDOFF_DATA in cold.fallbacks:
        return
    if not connector.decode_serves_alone:
        yield stage.passed(
            f"it went on from the KV of {prefill.worker.id}, and cannot compute a prompt itself"
        )
    elif evidence is None:
        yield stage.skipped(
            "neither its reply nor its metrics tell this prompt's KV from other traffic",
            "Run doctor while it has less traffic, and leave the engine's metrics on.",
        )
    elif evidence.is_enough:
        yield _compare_outputs(stage, run, cold, evidence)
    elif HandoffFallback.NOTICE_TIMEOUT in cold.fallbacks and not no_listener:
        yield stage.skipped(f"{prefill.worker.id} sent no notice that it had sent the KV")
    else:
        detail = f"it answered, but silently recomputed the prompt: {_count(evidence, cold, run)}"
        may_be_unsent = (
            f" {connector.advice.transfer_failed}" if connector.sends_notices and no_listener else ""
        )
        yield stage.failed(detail, connector.advice.decode_recomputed + may_be_unsent)


def _count(evidence: _TransferEvidence, cold: Attempt, run: PairRun) -> str:
    sender = run.pair.prefill.worker.id
    return f"{evidence.tokens} of {cold.length} tokens came from {sender}, by {evidence.source}"


def _compare_outputs(stage: CheckStage, run: PairRun, cold: Attempt, evidence: _TransferEvidence) -> Check:
    by_prefill, by_decode = (_text_of(cold.leg_to(rank)) for rank in run.pair.ranks)
    if by_prefill and by_decode is not None and not by_decode.startswith(by_prefill):
        return stage.warned(
            "the KV arrived but may be wrong: "
            f"prefill went on with {by_prefill!r}, and decode with {by_decode!r}",
            "Give both engines the same weights, dtype, --kv-cache-dtype and attention back end.",
        )
    return stage.passed(_count(evidence, cold, run))


def _text_of(leg: SentLeg | None) -> str | None:
    try:
        return msgspec.json.decode(leg.reply, type=_Completion).choices[0].text if leg else None
    except (*UNREADABLE, IndexError):
        return None


def _transfer_evidence(run: PairRun, cold: Attempt, logs: list[EngineLog]) -> _TransferEvidence | None:
    """No cache had the prompt, so what decode did not compute must have come from prefill."""
    decode = run.pair.decode
    connector = connector_of(decode.worker)
    # The chunk size is unknown, but whole chunks of any size that fits cover over half of the prompt.
    needed = cold.length // 2 + 1 if connector.moves_chunks else min_cached_tokens(cold.length, decode)
    leg = cold.leg_to(decode)
    # If the params carry prefill's cache hit, decode reports that hit and not its own.
    usage = leg.usage if leg and b"remote_prefill_cached_tokens" not in leg.body else None
    if usage and usage.cached_tokens is not None:
        return _TransferEvidence(usage.cached_tokens, "its reply", usage.cached_tokens >= needed)
    if (
        connector.logged_hit
        and (logged := logged_hit(logs, connector.logged_hit, cold.id, decode.worker.id)) is not None
    ):
        return _TransferEvidence(logged, "its log", logged >= needed)
    if run.decode_counters is None:
        return None
    before, after = run.decode_counters
    series = decode.worker.engine.cache_series
    fetched = after.gain(before, decode, series.transferred_tokens)
    computed = after.gain(before, decode, series.computed_tokens)
    if fetched is None or computed is None:
        return None
    # Other traffic can only raise these counters, so a low value is proof and a high one is not.
    if fetched < needed:
        return _TransferEvidence(fetched, "its metrics", False)
    at_least = cold.length - computed
    return _TransferEvidence(at_least, "its metrics", True) if at_least >= needed else None


def _notice(
    run: PairRun, cold: Attempt, evidence: _TransferEvidence | None, no_listener: NoListener | None
) -> Check:
    stage, receiver = CheckStage("notice", run.pair.prefill, run.pair.decode), run.pair.decode.worker
    if no_listener:
        return stage.skipped(*no_listener)
    if HandoffFallback.NOTICE_TIMEOUT not in cold.fallbacks:
        return stage.passed(f"its notice of the transfer to {receiver.id} arrived")
    check_address = (
        "Point its pd_proxy_host and pd_proxy_port at --lmcache-notify on this host, and leave "
        "pd_skip_proxy_notification off. Give decode one init_port for each TP rank."
    )
    if evidence and evidence.is_enough:
        return stage.failed(f"the KV reached {receiver.id}, but no transfer notice reached us", check_address)
    detail = f"no transfer notice arrived, and nothing shows that the KV reached {receiver.id}"
    return stage.failed(detail, f"{connector_of(receiver).advice.transfer_failed} {check_address}")


def cache(run: PairRun, caches_prefixes: bool) -> Iterator[Check]:
    rank, cold, warm = run.pair.prefill, run.cold, run.warm
    if not (cold and warm and warm.is_served):
        return
    stage, worker = CheckStage("cache", rank), rank.worker
    shared = shared_tokens(cold.prompt, warm.prompt, cold.length)
    needed, hit = min_cached_tokens(shared, rank), _prefill_hit(run, warm)
    counted = (
        run.prefill_counters[1].gain(run.prefill_counters[0], rank, worker.engine.cache_series.cached_tokens)
        if run.prefill_counters
        else None
    )
    if hit is not None and hit >= needed:
        yield stage.passed(f"the second prompt hit {hit} of its {shared} shared tokens")
    elif not caches_prefixes:
        yield stage.failed(
            "its prefix cache is off, so the second prompt missed", worker.engine.how_to_cache_prefixes
        )
    elif shared <= rank.state.index.block_size:
        yield stage.skipped("its context is shorter than a block", "Give the engine a longer context.")
    elif (most := counted if hit is None else hit) is not None and most < needed:
        fix = f"{worker.engine.how_to_cache_prefixes} If that is so already, give it more KV memory."
        yield stage.failed(f"the second prompt hit only {most} of its {shared} shared tokens", fix)
    else:
        yield stage.skipped(
            "its replies do not say how many tokens were cached", worker.engine.how_to_report_hits
        )


def _prefill_hit(run: PairRun, warm: Attempt) -> int | None:
    leg = warm.leg_to(run.pair.prefill)
    if leg and leg.usage and leg.usage.cached_tokens is not None:
        return leg.usage.cached_tokens
    return None if HandoffFallback.NO_HANDOFF_DATA in warm.fallbacks else warm.hit
