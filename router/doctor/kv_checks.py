"""Checks that KV really moved, and that a second prompt found the first one's blocks."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from kvrouter.router.doctor.attempt import Attempt, SentLeg
from kvrouter.router.doctor.checks import Check, Stage
from kvrouter.router.doctor.counters import BY_SOURCE, LOCAL_HITS
from kvrouter.router.doctor.logs import EngineLog, logged_hit
from kvrouter.router.doctor.prompts import enough, shared_tokens
from kvrouter.router.doctor.visits import Visit
from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback


class Unheard(NamedTuple):
    """Why we cannot get LMCache's notices."""

    why: str
    fix: str


class _Moved(NamedTuple):
    tokens: int
    witness: str
    is_enough: bool


class _Choice(msgspec.Struct):
    text: str


class _Completion(msgspec.Struct):
    choices: list[_Choice]


def transfer(visit: Visit, logs: list[EngineLog], unheard: Unheard | None) -> Iterator[Check]:
    """Only the first prompt can show it: decode has most of the second in its own cache."""
    (_, prefill, decode), cold = visit.route, visit.cold
    if cold is None or visit.route.is_whole or not cold.leg_to(decode):
        return
    stage, connector = Stage("transfer", decode, prefill), connector_of(decode.worker)
    moved = _moved(visit, cold, logs) if cold.is_served else None
    if connector.sends_notices:
        yield _notice(visit, cold, moved, unheard)
    if not cold.is_served or HandoffFallback.NO_HANDOFF_DATA in cold.fallbacks:
        return
    if not connector.decode_serves_alone:
        yield stage.passed(
            f"it went on from the KV of {prefill.worker.id}, and cannot compute a prompt itself"
        )
    elif moved is None:
        yield stage.skipped(
            "neither its reply nor its metrics tell this prompt's KV from other traffic",
            "Run doctor while it has less traffic, and leave the engine's metrics on.",
        )
    elif moved.is_enough:
        yield _arrival(stage, visit, cold, moved)
    elif HandoffFallback.NOTICE_TIMEOUT in cold.fallbacks and not unheard:
        yield stage.skipped(f"{prefill.worker.id} sent no notice that it had sent the KV")
    else:
        detail = f"it answered, but silently recomputed the prompt: {_count(moved, cold, visit)}"
        may_be_unsent = f" {connector.advice.transfer_failed}" if connector.sends_notices and unheard else ""
        yield stage.failed(detail, connector.advice.decode_recomputed + may_be_unsent)


def _count(moved: _Moved, cold: Attempt, visit: Visit) -> str:
    sender = visit.route.prefill.worker.id
    return f"{moved.tokens} of {cold.length} tokens came from {sender}, by {moved.witness}"


def _arrival(stage: Stage, visit: Visit, cold: Attempt, moved: _Moved) -> Check:
    first, then = (_text_of(cold.leg_to(rank)) for rank in visit.route.ranks)
    if first and then is not None and not then.startswith(first):
        return stage.warned(
            f"the KV arrived but may be wrong: prefill went on with {first!r}, and decode with {then!r}",
            "Give both engines the same weights, dtype, --kv-cache-dtype and attention back end.",
        )
    return stage.passed(_count(moved, cold, visit))


def _text_of(leg: SentLeg | None) -> str | None:
    try:
        return msgspec.json.decode(leg.reply, type=_Completion).choices[0].text if leg else None
    except (*UNREADABLE, IndexError):
        return None


def _moved(visit: Visit, cold: Attempt, logs: list[EngineLog]) -> _Moved | None:
    """No cache had the prompt, so what decode did not compute must have come from prefill."""
    decode = visit.route.decode
    connector = connector_of(decode.worker)
    # The chunk size is unknown, but whole chunks of any size that fits cover over half of the prompt.
    needed = cold.length // 2 + 1 if connector.moves_chunks else enough(cold.length, decode)
    leg = cold.leg_to(decode)
    # Given prefill's hit, decode repeats that in place of its own.
    usage = leg.usage if leg and b"remote_prefill_cached_tokens" not in leg.body else None
    if usage and usage.cached_tokens is not None:
        return _Moved(usage.cached_tokens, "its reply", usage.cached_tokens >= needed)
    if (
        connector.logged_hit
        and (logged := logged_hit(logs, connector.logged_hit, cold.id, decode.worker.id)) is not None
    ):
        return _Moved(logged, "its log", logged >= needed)
    if visit.around_cold is None:
        return None
    before, after = visit.around_cold
    fetched = after.gain(before, decode, BY_SOURCE, source="external_kv_transfer")
    computed = after.gain(before, decode, BY_SOURCE, source="local_compute")
    if fetched is None or computed is None:
        return None
    # Other traffic can only raise either, so a low one is proof and a high one is not.
    if fetched < needed:
        return _Moved(fetched, "its metrics", False)
    at_least = cold.length - computed
    return _Moved(at_least, "its metrics", True) if at_least >= needed else None


def _notice(visit: Visit, cold: Attempt, moved: _Moved | None, unheard: Unheard | None) -> Check:
    stage, receiver = Stage("notice", visit.route.prefill, visit.route.decode), visit.route.decode.worker
    if unheard:
        return stage.skipped(*unheard)
    if HandoffFallback.NOTICE_TIMEOUT not in cold.fallbacks:
        return stage.passed(f"its notice of the transfer to {receiver.id} arrived")
    readdress = (
        "Point its pd_proxy_host and pd_proxy_port at --lmcache-notify on this host, and leave "
        "pd_skip_proxy_notification off. Give decode one init_port for each TP rank."
    )
    if moved and moved.is_enough:
        return stage.failed(f"the KV reached {receiver.id}, but no transfer notice reached us", readdress)
    detail = f"no transfer notice arrived, and nothing shows that the KV reached {receiver.id}"
    return stage.failed(detail, f"{connector_of(receiver).advice.transfer_failed} {readdress}")


def cache(visit: Visit, caches_prefixes: bool) -> Iterator[Check]:
    rank, cold, warm = visit.route.prefill, visit.cold, visit.warm
    if not (cold and warm and warm.is_served):
        return
    stage, worker = Stage("cache", rank), rank.worker
    shared = shared_tokens(cold.prompt, warm.prompt, cold.length)
    needed, hit = enough(shared, rank), _own_hit(visit, warm)
    counted = (
        visit.around_warm[1].gain(visit.around_warm[0], rank, *LOCAL_HITS) if visit.around_warm else None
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


def _own_hit(visit: Visit, warm: Attempt) -> int | None:
    leg = warm.leg_to(visit.route.prefill)
    if leg and leg.usage and leg.usage.cached_tokens is not None:
        return leg.usage.cached_tokens
    return None if HandoffFallback.NO_HANDOFF_DATA in warm.fallbacks else warm.hit
