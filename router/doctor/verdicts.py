"""From what an examination saw to its checks. Each stage that it did not reach is listed as such."""

from collections.abc import Iterator

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.doctor import event_checks, fixes, kv_checks, leg_checks
from kvrouter.router.doctor.checks import Check, Stage, Status, merged
from kvrouter.router.doctor.examination import Examination
from kvrouter.router.doctor.logs import explained
from kvrouter.router.doctor.setup_checks import DOWN_FIXES
from kvrouter.router.doctor.visits import Visit
from kvrouter.router.workers.worker import Rank, Worker

# The router's warnings that a check has covered already.
_COVERED = {
    *("role", "connector", "tokenizer", "block_size", "transfer_mode", "bootstrap", "notices", "hung"),
    *("no_events", "events_unreachable", "replay_failing", "no_match", "no_handoff_data"),
}
_SEE_MANUAL = "The router would warn of this too; docs/warnings.md says what it means."


def judge(seen: Examination) -> list[Check]:
    checks = [*seen.setup]
    for visit in seen.visits:
        checks += _of_visit(seen, visit)
    for worker in seen.workers:
        checks += _of_worker(seen, worker)
    done = {(check.worker, check.name, check.rank) for check in checks}
    for worker in seen.workers:
        checks += (
            each for each in _unreached(seen, worker) if (each.worker, each.name, each.rank) not in done
        )
    checks += _of_discovery(seen)
    if seen.cut_short:
        checks.append(Stage("deadline").failed(seen.cut_short, fixes.MORE_TIME))
    is_proven = any(visit.embeds or any(each.is_served for each in visit.attempts) for visit in seen.visits)
    if not is_proven and not any(check.status is Status.FAIL for check in checks):
        fix = "Remove what kept each request from being checked, and run doctor again."
        checks.append(
            Stage("request").failed("no request was served, so nothing shows that the fleet works", fix)
        )
    return merged(explained(checks, seen.options.logs), [worker.id for worker in seen.workers])


def _of_discovery(seen: Examination) -> Iterator[Check]:
    stage, status = Stage("workers"), seen.router.discovery.status()
    for source in status.sources:
        if source.state != "ok" and source.source.endswith("selector"):
            detail = f"the pods of '{source.target}' could not be listed: {source.last_error or 'no answer'}"
            yield stage.failed(detail, "Check --kubeconfig, and that its user may list and watch pods.")
    for pod in status.skipped_pods:
        fix = "Check the pod's readiness, labels and annotations; see docs/discovery.md."
        yield stage.warned(f"pod {pod.pod} is skipped: {pod.detail}", fix)
    if not seen.workers:
        yield stage.failed(
            "there are none", "Give --prefill and --decode, --worker, or selectors that match pods."
        )


def _of_visit(seen: Examination, visit: Visit) -> Iterator[Check]:
    yield from leg_checks.legs(visit)
    yield from kv_checks.transfer(visit, seen.options.logs, seen.unheard)
    yield from event_checks.paired_block_sizes(visit)
    first = visit.route.prefill.worker
    if first.spec.role is not Role.DECODE:
        yield from kv_checks.cache(visit, seen.caches_prefixes(first))
    for rank in visit.route.ranks:
        if event_checks.publishes(rank.worker):
            yield event_checks.events(visit, rank, seen.caches_prefixes(rank.worker))


def _of_worker(seen: Examination, worker: Worker) -> Iterator[Check]:
    if worker not in seen.before:
        return
    for rank in worker.ranks if event_checks.publishes(worker) else ():
        yield event_checks.event_socket(rank, rank in seen.overheard)
        yield event_checks.replay(rank, rank in seen.replayed)
        yield event_checks.block_size(rank)
    for reason, message in worker.warnings.items():
        if reason in DOWN_FIXES and not worker.healthy:
            yield Stage("reachable", worker).failed(
                f"it went down during the checks: {message}", fixes.SEE_LOG
            )
        elif reason not in _COVERED:
            yield Stage("router", worker).warned(f"{reason}: {message}", _SEE_MANUAL)


def _unreached(seen: Examination, worker: Worker) -> Iterator[Check]:
    is_split = worker.spec.role is not Role.WORKER
    for name in ("reachable", "model", *["connector"] * is_split, "tokenizer"):
        yield Stage(name, worker).skipped(_why(seen, worker, None))
    subjects: list[Rank | Worker] = [*worker.ranks] or [worker]
    for subject in subjects:
        why = _why(seen, worker, subject if isinstance(subject, Rank) else None)
        for name in (
            *(event_checks.STAGES if event_checks.publishes(worker) else ()),
            *leg_checks.stages_of(worker),
        ):
            yield Stage(name, subject).skipped(why)


def _why(seen: Examination, worker: Worker, rank: Rank | None) -> str:
    visits = [visit for visit in seen.visits if rank in visit.route.ranks]
    if any(visit.failure for visit in visits):
        return "the request did not get that far"
    if obstacle := next((visit.obstacle for visit in visits if visit.obstacle), None):
        return obstacle
    if seen.cut_short:
        return seen.cut_short
    if worker not in seen.before:
        return "it takes no requests" if "no_routes" in worker.warnings else "it could not be reached"
    if worker.state != "ready":
        return f"it is {worker.state}"
    if worker not in seen.fit:
        return "it is not what its SPEC says, so a request is not safe"
    if not visits or visits[0].route.is_whole:
        return "it has no usable peer"
    return "there was no hand-off"
