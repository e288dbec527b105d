"""Says at which stage a request failed: prefill, its hand-off data, its notice, the transfer or decode."""

import re
from collections.abc import Iterator

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.doctor import fixes
from kvrouter.router.doctor.attempt import Attempt
from kvrouter.router.doctor.checks import Check, Stage
from kvrouter.router.doctor.visits import NO_COMPLETIONS, Visit
from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Rank, Worker

_OF_TRANSFERS = re.compile(r"transfer|handshake|bootstrap", re.IGNORECASE)
_ALONE = "a request without a hand-off"


def stages_of(worker: Worker) -> tuple[str, ...]:
    """Those that take a request to check."""
    if worker.spec.role is Role.WORKER:
        return ("request", "cache")
    if worker.spec.role is Role.DECODE:
        return ("decode", "transfer")
    connector = connector_of(worker)
    if connector.legs_are_concurrent:
        return ("prefill", "cache")
    return ("prefill", "notice" if connector.sends_notices else "handoff", "cache")


def legs(visit: Visit) -> Iterator[Check]:
    """A stage that the visit did not reach has no check here."""
    route, attempt = visit.route, visit.failure or visit.cold
    if attempt is None:
        return
    if visit.embeds:
        yield Stage("request", route.decode).passed(
            "it serves no completions, but answered an embedding request"
        )
    elif route.is_whole:
        is_unsplit = route.decode.worker.spec.role is Role.WORKER
        name, what = ("request", "the request") if is_unsplit else ("decode", _ALONE)
        yield from _leg(Stage(name, route.decode), attempt, route.decode, what)
    elif connector_of(route.prefill.worker).legs_are_concurrent:
        yield from _together(attempt, route.prefill, route.decode)
    else:
        yield from _leg(Stage("prefill", route.prefill), attempt, route.prefill, "its prefill leg")
        if not connector_of(route.prefill.worker).sends_notices:
            yield from _handoff(attempt, route.prefill, route.decode)
        yield from _decode(visit, attempt)


def _leg(stage: Stage, attempt: Attempt, rank: Rank, what: str) -> Iterator[Check]:
    leg, error = attempt.leg_to(rank), attempt.error
    if rank in attempt.silent:
        yield stage.failed(f"{what} got no reply within {attempt.timeout_s:g} s", fixes.HUNG)
    elif isinstance(error, LegError) and error.rank is rank and leg and not _is_of_params(error):
        yield _refusal(stage, error, what, leg.status)
    elif leg and leg.status == 200:
        yield stage.passed(f"{what} was served in {leg.seconds:.2f} s")
    elif error and not isinstance(error, LegError):
        yield stage.skipped(str(error), "Run doctor again.")


def _refusal(stage: Stage, error: LegError, what: str, status: int | None) -> Check:
    worker, said = error.rank.worker, _said(error)
    if error.fault is Fault.BUSY:
        return stage.skipped(f"it is busy ({said})", "Run doctor again when it has less load.")
    if status in NO_COMPLETIONS and worker.spec.role is Role.WORKER:
        fix = "Check that the URL is the engine's own, and that a proxy before it passes /v1/completions."
        return stage.skipped(f"it serves neither completions nor embeddings ({said})", fix)
    fix = fixes.SEE_LOG
    if error.fault is Fault.HUNG:
        fix = fixes.HUNG
    elif status in (401, 403):
        fix = "Give the engine's --api-key as --worker-key."
    elif error.fault in (Fault.UNREACHABLE, Fault.NO_REPLY):
        fix = f"The engine may have crashed. {fix}"
    elif worker.spec.role is Role.PREFILL and (likely := connector_of(worker).advice.prefill_failed):
        fix = f"{likely} Otherwise: {fix}"
    return stage.failed(f"{what} failed: {said}", fix)


def _said(error: LegError) -> str:
    body = error.answer[1].decode(errors="replace") if error.answer else ""
    message = re.search(r'"message": ?"((?:[^"\\]|\\.)*)"', body[:65536])
    return ": ".join(filter(None, [error.cause, message[1] if message else body[:65536]]))


def _is_of_params(error: LegError) -> bool:
    return error.answer is None and "kv_transfer_params" in error.cause


def _handoff(attempt: Attempt, prefill: Rank, decode: Rank) -> Iterator[Check]:
    stage, worker, error = Stage("handoff", prefill), prefill.worker, attempt.error
    advice = connector_of(worker).advice
    if isinstance(error, LegError) and not attempt.legs:
        yield stage.failed(error.cause, f"{advice.setup_failed} {advice.no_handoff_data}")
    elif isinstance(error, LegError) and _is_of_params(error):
        yield stage.failed(error.cause, advice.no_handoff_data)
    elif HandoffFallback.NO_HANDOFF_DATA in attempt.fallbacks:
        yield stage.failed(
            "it returned no hand-off data, so decode computed the prompt again", advice.no_handoff_data
        )
    elif attempt.leg_to(decode) and WorkerWarning.TRANSFER_MODE in worker.warnings:
        yield stage.warned(
            f"it runs the other mode of {connector_of(worker).display_name}",
            f"In the SPECs, {worker.warnings[WorkerWarning.TRANSFER_MODE]}.",
        )
    elif attempt.leg_to(decode):
        yield stage.passed("it gave decode what it needs to get the KV")


def _decode(visit: Visit, attempt: Attempt) -> Iterator[Check]:
    prefill, decode = visit.route.prefill, visit.route.decode
    stage = Stage("decode", decode)
    if visit.alone is None:
        yield from _leg(stage, attempt, decode, "its decode leg")
        return
    yield from _leg(stage, visit.alone, decode, _ALONE)
    if visit.alone.is_served:
        yield _broken_transfer(attempt, prefill, decode, "it serves alone, but not after a hand-off from")


def _together(attempt: Attempt, prefill: Rank, decode: Rank) -> Iterator[Check]:
    """Neither can serve alone, so only its words tell an engine's own failure from a transfer's."""
    error = attempt.error
    if len(attempt.silent) > 1 or (isinstance(error, LegError) and _OF_TRANSFERS.search(_said(error))):
        yield _broken_transfer(attempt, prefill, decode, "it did not get the KV from")
        return
    if attempt.is_served:  # Prefill's own reply may trail.
        yield Stage("prefill", prefill).passed("it computed the prompt for decode")
    else:
        yield from _leg(Stage("prefill", prefill), attempt, prefill, "its prefill leg")
    yield from _leg(Stage("decode", decode), attempt, decode, "its decode leg")


def _broken_transfer(attempt: Attempt, prefill: Rank, decode: Rank, finding: str) -> Check:
    stage, error = Stage("transfer", decode, prefill), attempt.error
    if isinstance(error, LegError) and error.fault is Fault.BUSY:
        return stage.skipped(f"it was busy ({_said(error)})", "Run doctor again when it has less load.")
    said = _said(error) if isinstance(error, LegError) else f"no reply within {attempt.timeout_s:g} s"
    fix = connector_of(decode.worker).advice.transfer_failed
    if len(attempt.silent) > 1:
        fix += f" If that is so already, one of the two hangs. {fixes.HUNG}"
    return stage.failed(f"{finding} {prefill.worker.id}: {said}", fix)
