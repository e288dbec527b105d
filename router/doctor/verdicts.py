"""Turns what an examination recorded into checks. A stage that it did not reach is listed as skipped."""

from collections.abc import Iterator

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.doctor import event_checks, fixes, kv_checks, leg_checks
from kvrouter.router.doctor.checks import Check, CheckStage, Status, merged
from kvrouter.router.doctor.examination import Examination
from kvrouter.router.doctor.logs import explained
from kvrouter.router.doctor.pair_runs import PairRun
from kvrouter.router.doctor.setup_checks import DOWN_FIXES
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Rank, Worker

_HAVE_THEIR_OWN_CHECK = {
    WorkerWarning.ROLE,
    WorkerWarning.CONNECTOR,
    WorkerWarning.TOKENIZER,
    WorkerWarning.BLOCK_SIZE,
    WorkerWarning.TRANSFER_MODE,
    WorkerWarning.BOOTSTRAP,
    WorkerWarning.NOTICES,
    WorkerWarning.HUNG,
    WorkerWarning.NO_EVENTS,
    WorkerWarning.EVENTS_UNREACHABLE,
    WorkerWarning.REPLAY_FAILING,
    WorkerWarning.NO_MATCH,
    WorkerWarning.NO_HANDOFF_DATA,
}
_SEE_MANUAL = "The router would warn of this too; docs/warnings.md says what it means."


def judge(exam: Examination) -> list[Check]:
    checks = [*exam.setup]
    for run in exam.runs:
        checks += _of_run(exam, run)
    for worker in exam.workers:
        checks += _of_worker(exam, worker)
    done = {(check.worker, check.name, check.rank) for check in checks}
    for worker in exam.workers:
        checks += (
            each for each in _unreached(exam, worker) if (each.worker, each.name, each.rank) not in done
        )
    checks += _of_discovery(exam)
    if exam.cut_short:
        checks.append(CheckStage("deadline").failed(exam.cut_short, fixes.MORE_TIME))
    is_proven = any(run.embeds or any(each.is_served for each in run.attempts) for run in exam.runs)
    if not is_proven and not any(check.status is Status.FAIL for check in checks):
        fix = "Remove what kept each request from being checked, and run doctor again."
        checks.append(
            CheckStage("request").failed("no request was served, so nothing shows that the fleet works", fix)
        )
    return merged(explained(checks, exam.options.logs), [worker.id for worker in exam.workers])


def _of_discovery(exam: Examination) -> Iterator[Check]:
    stage, status = CheckStage("workers"), exam.router.discovery.status()
    for source in status.sources:
        if source.state != "ok" and source.source != "config":
            detail = f"the pods of '{source.target}' could not be listed: {source.last_error or 'no answer'}"
            fix = "Check --kubeconfig, and that its user may list and watch pods."
            if source.source == "inference_pool":
                fix = "Check that the pool exists in --namespace, and that we may list and watch it and pods."
            yield stage.failed(detail, fix)
    for pod in status.skipped_pods:
        fix = "Check the pod's readiness, labels and annotations; see docs/discovery.md."
        yield stage.warned(f"pod {pod.pod} is skipped: {pod.detail}", fix)
    if not exam.workers:
        yield stage.failed(
            "there are none", "Give --prefill and --decode, --worker, or selectors that match pods."
        )


def _of_run(exam: Examination, run: PairRun) -> Iterator[Check]:
    yield from leg_checks.legs(run)
    yield from kv_checks.transfer(run, exam.options.logs, exam.no_listener)
    yield from event_checks.paired_block_sizes(run)
    first = run.pair.prefill.worker
    if first.spec.role is not Role.DECODE:
        yield from kv_checks.cache(run, exam.caches_prefixes(first))
    for rank in run.pair.ranks:
        if event_checks.publishes(rank.worker):
            yield event_checks.events(run, rank, exam.caches_prefixes(rank.worker))


def _of_worker(exam: Examination, worker: Worker) -> Iterator[Check]:
    if worker not in exam.before:
        return
    for rank in worker.ranks if event_checks.publishes(worker) else ():
        yield event_checks.event_socket(rank, rank in exam.events_taken)
        yield event_checks.replay(rank, rank in exam.replayed)
        yield event_checks.block_size(rank)
    for reason, message in worker.warnings.items():
        if reason in DOWN_FIXES and not worker.healthy:
            yield CheckStage("reachable", worker).failed(
                f"it went down during the checks: {message}", fixes.SEE_LOG
            )
        elif reason not in _HAVE_THEIR_OWN_CHECK:
            yield CheckStage("router", worker).warned(f"{reason}: {message}", _SEE_MANUAL)


def _unreached(exam: Examination, worker: Worker) -> Iterator[Check]:
    is_split = worker.spec.role is not Role.WORKER
    for name in ("reachable", "model", *["connector"] * is_split, "tokenizer"):
        yield CheckStage(name, worker).skipped(_why_unreached(exam, worker, None))
    subjects: list[Rank | Worker] = [*worker.ranks] or [worker]
    for subject in subjects:
        why = _why_unreached(exam, worker, subject if isinstance(subject, Rank) else None)
        for name in (
            *(event_checks.STAGES if event_checks.publishes(worker) else ()),
            *leg_checks.stages_of(worker),
        ):
            yield CheckStage(name, subject).skipped(why)


def _why_unreached(exam: Examination, worker: Worker, rank: Rank | None) -> str:
    runs = [run for run in exam.runs if rank in run.pair.ranks]
    if any(run.failure for run in runs):
        return "the request did not get that far"
    if obstacle := next((run.obstacle for run in runs if run.obstacle), None):
        return obstacle
    if exam.cut_short:
        return exam.cut_short
    if worker not in exam.before:
        return (
            "it takes no requests"
            if WorkerWarning.NO_ROUTES in worker.warnings
            else "it could not be reached"
        )
    if worker.state != "ready":
        return f"it is {worker.state}"
    if worker not in exam.usable:
        return "it is not what its SPEC says, so a request is not safe"
    if not runs or runs[0].pair.is_whole:
        return "it has no usable peer"
    return "there was no hand-off"
