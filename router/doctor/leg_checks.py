"""Says at which stage a request failed: prefill, its hand-off data, its notice, the transfer or decode."""

import re
from collections.abc import Iterator

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.doctor import fixes
from kvrouter.router.doctor.attempt import Attempt
from kvrouter.router.doctor.checks import Check, CheckStage
from kvrouter.router.doctor.pair_runs import NO_COMPLETIONS, PairRun
from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Rank, Worker

_MENTIONS_TRANSFER = re.compile(r"transfer|handshake|bootstrap", re.IGNORECASE)
_ALONE = "a request without a hand-off"


def stages_of(worker: Worker) -> tuple[str, ...]:
    """The stages that only a request can check."""
    if worker.spec.role is Role.WORKER:
        return ("request", "cache")
    if worker.spec.role is Role.DECODE:
        return ("decode", "transfer")
    connector = connector_of(worker)
    if connector.legs_are_concurrent:
        return ("prefill", "cache")
    return ("prefill", "notice" if connector.sends_notices else "handoff", "cache")


def legs(run: PairRun) -> Iterator[Check]:
    """A stage that the run did not reach has no check here."""
    pair, attempt = run.pair, run.failure or run.cold
    if attempt is None:
        return
    if run.embeds:
        yield CheckStage("request", pair.decode).passed(
            "it serves no completions, but answered an embedding request or the like"
        )
    elif pair.is_whole:
        is_unsplit = pair.decode.worker.spec.role is Role.WORKER
        name, what = ("request", "the request") if is_unsplit else ("decode", _ALONE)
        yield from _leg(CheckStage(name, pair.decode), attempt, pair.decode, what)
    elif connector_of(pair.prefill.worker).legs_are_concurrent:
        yield from _concurrent_legs(attempt, pair.prefill, pair.decode)
    else:
        yield from _leg(CheckStage("prefill", pair.prefill), attempt, pair.prefill, "its prefill leg")
        if not connector_of(pair.prefill.worker).sends_notices:
            yield from _handoff(attempt, pair.prefill, pair.decode)
        yield from _decode(run, attempt)


def _leg(stage: CheckStage, attempt: Attempt, rank: Rank, what: str) -> Iterator[Check]:
    leg, error = attempt.leg_to(rank), attempt.error
    if rank in attempt.silent:
        yield stage.failed(f"{what} got no reply within {attempt.timeout_s:g} s", fixes.HUNG)
    elif isinstance(error, LegError) and error.rank is rank and leg and not _is_about_handoff_data(error):
        yield _refusal(stage, error, what, leg.status)
    elif leg and leg.status == 200:
        yield stage.passed(f"{what} was served in {leg.seconds:.2f} s")
    elif error and not isinstance(error, LegError):
        yield stage.skipped(str(error), "Run doctor again.")


def _refusal(stage: CheckStage, error: LegError, what: str, status: int | None) -> Check:
    worker, said = error.rank.worker, _engine_message(error)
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


def _engine_message(error: LegError) -> str:
    body = error.answer[1].decode(errors="replace") if error.answer else ""
    message = re.search(r'"message": ?"((?:[^"\\]|\\.)*)"', body[:65536])
    return ": ".join(filter(None, [error.cause, message[1] if message else body[:65536]]))


def _is_about_handoff_data(error: LegError) -> bool:
    return error.answer is None and "kv_transfer_params" in error.cause


def _handoff(attempt: Attempt, prefill: Rank, decode: Rank) -> Iterator[Check]:
    stage, worker, error = CheckStage("handoff", prefill), prefill.worker, attempt.error
    advice = connector_of(worker).advice
    if isinstance(error, LegError) and not attempt.legs:
        yield stage.failed(error.cause, f"{advice.setup_failed} {advice.no_handoff_data}")
    elif isinstance(error, LegError) and _is_about_handoff_data(error):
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


def _decode(run: PairRun, attempt: Attempt) -> Iterator[Check]:
    prefill, decode = run.pair.prefill, run.pair.decode
    stage = CheckStage("decode", decode)
    if run.alone is None:
        yield from _leg(stage, attempt, decode, "its decode leg")
        return
    yield from _leg(stage, run.alone, decode, _ALONE)
    if run.alone.is_served:
        yield _broken_transfer(attempt, prefill, decode, "it serves alone, but not after a hand-off from")


def _concurrent_legs(attempt: Attempt, prefill: Rank, decode: Rank) -> Iterator[Check]:
    """Neither worker can be tested alone, so only the error's text shows whether the transfer failed."""
    error = attempt.error
    if len(attempt.silent) > 1 or (
        isinstance(error, LegError) and _MENTIONS_TRANSFER.search(_engine_message(error))
    ):
        yield _broken_transfer(attempt, prefill, decode, "it did not get the KV from")
        return
    if attempt.is_served:  # Prefill's own reply may not have ended yet.
        yield CheckStage("prefill", prefill).passed("it computed the prompt for decode")
    else:
        yield from _leg(CheckStage("prefill", prefill), attempt, prefill, "its prefill leg")
    yield from _leg(CheckStage("decode", decode), attempt, decode, "its decode leg")


def _broken_transfer(attempt: Attempt, prefill: Rank, decode: Rank, finding: str) -> Check:
    stage, error = CheckStage("transfer", decode, prefill), attempt.error
    if isinstance(error, LegError) and error.fault is Fault.BUSY:
        return stage.skipped(
            f"it was busy ({_engine_message(error)})", "Run doctor again when it has less load."
        )
    said = (
        _engine_message(error) if isinstance(error, LegError) else f"no reply within {attempt.timeout_s:g} s"
    )
    fix = connector_of(decode.worker).advice.transfer_failed
    if len(attempt.silent) > 1:
        fix += f" If that is so already, one of the two hangs. {fixes.HUNG}"
    return stage.failed(f"{finding} {prefill.worker.id}: {said}", fix)
