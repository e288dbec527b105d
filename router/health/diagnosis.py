"""Sets the warnings of a worker that passes its probes, but whose set-up harms routing."""

from collections.abc import Callable

from kvrouter.events.reasons import SkipReason
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.store import Store

_UNMATCHED_PROMPTS = 5
_CONNECT_TIMEOUT_S = 2.0
_COLD_CAUSES = {"unproven": "no proof that the engine has not restarted since", "store_down": "it was down"}


def diagnose(worker: Worker, store: Store, now: float) -> None:
    worker.warn(WorkerWarning.STARTED_COLD, _started_cold(worker, store))
    worker.warn(WorkerWarning.NAME_CLASH, _name_clash(worker, store))
    worker.warn(WorkerWarning.ONE_LISTENER, _one_listener(worker, store))
    for reason, worker_check in _WORKER_CHECKS.items():
        worker.warn(reason, worker_check(worker))
    for reason, rank_check in _RANK_CHECKS.items():
        findings = (f"rank {rank.number}: {text}" for rank in worker.ranks if (text := rank_check(rank, now)))
        worker.warn(reason, next(findings, None))


def _started_cold(worker: Worker, store: Store) -> str | None:
    for rank in worker.ranks:
        if (stored := store.rank_status(rank.id)) and stored.started_cold:
            advice = "; give the engine a replay_endpoint" if stored.started_cold == "unproven" else ""
            cause = _COLD_CAUSES.get(stored.started_cold, stored.started_cold.replace("_", " "))
            return f"rank {rank.number}: its blocks were not restored from Redis ({cause}){advice}"
    return None


def _name_clash(worker: Worker, store: Store) -> str | None:
    stored = (store.rank_status(rank.id) for rank in worker.ranks)
    holder = next((each.lease_holder for each in stored if each and each.is_other_worker), None)
    if holder is None:
        return None
    return f"replica {holder} stores another URL or model under this name, so ours is not kept in Redis"


def _one_listener(worker: Worker, store: Store) -> str | None:
    if not (
        store.has_peers and any(rank.subscriber and rank.subscriber.status.bound for rank in worker.ranks)
    ):
        return None
    return "its publisher connects out, so its events reach only this replica; let it bind tcp://*:PORT"


def _no_events(rank: Rank, now: float) -> str | None:
    worker = rank.worker
    if rank.subscriber or not worker.engine.has_prefix_cache(worker.spec.role):
        return None
    if (found := worker.facts.ranks[rank.number]).is_on_unknown_node:
        return (
            f"it runs on node {found.node}, whose address is not known, so it is routed on a "
            "record of the prompts that we sent it; give the other nodes' hosts as nodes= in its SPEC"
        )
    return (
        "no usable KV events, so it is routed on a record of the prompts that we sent it; "
        f"start the engine with {worker.engine.events_flag}, or give events=tcp://HOST:PORT"
    )


def events_unreachable(rank: Rank, now: float) -> str | None:
    if rank.subscriber is None or rank.subscriber.status.linked:
        return None
    status, endpoint = rank.subscriber.status, rank.subscriber.source.endpoint
    if status.socket_error:
        return f"cannot use the event address {endpoint}: {status.socket_error}"
    if now < status.unlinked_since + _CONNECT_TIMEOUT_S:
        return None
    if status.bound:
        return f"no event publisher has connected to {endpoint}, where we listen; check the engine's endpoint"
    if "[" in endpoint:
        fixes = filter(None, (rank.worker.engine.how_to_publish_on_ipv6, "give an IPv4 address in events="))
        return (
            f"no event publisher answers at {endpoint}; tcp://*:PORT is IPv4 alone, so {', or '.join(fixes)}"
        )
    return (
        f"no event publisher answers at {endpoint}; check the port, or give events=bind:tcp://HOST:PORT "
        "if the engine connects instead of binding"
    )


def _replay_failing(rank: Rank, now: float) -> str | None:
    if rank.subscriber is None or rank.subscriber.status.replay_error is None:
        return None
    return (
        f"replay from {rank.subscriber.source.replay} failed ({rank.subscriber.status.replay_error}), "
        "so a lost batch clears the rank's blocks"
    )


def _block_size(rank: Rank, now: float) -> str | None:
    state = rank.state
    if state.index.reported_block_size in (None, state.index.block_size):
        return None
    return (
        f"the engine reports block size {state.index.reported_block_size}; "
        f"we follow its events' {state.index.block_size}"
    )


def _over_capacity(rank: Rank, now: float) -> str | None:
    if rank.state.index.status.overflow is None:
        return None
    kind, limit = rank.state.index.status.overflow
    return (
        f"its events announced over {limit:,} {kind} blocks, more than it can hold or we keep, so we forgot "
        "them; check that its removals are published, and that no other engine shares its event address"
    )


def _no_match(rank: Rank, now: float) -> str | None:
    if rank.subscriber is None or rank.state.index.status.unmatched_streak < _UNMATCHED_PROMPTS:
        return None
    status = rank.subscriber.status
    if status.skipped[SkipReason.CORRUPT_BATCH] > status.batches:
        cause = f"what arrives from {rank.subscriber.source.endpoint} is not KV events"
    elif not status.batches:
        cause = "no events have arrived; check that prefix caching is on and that the event port is its own"
    else:
        cause = "its events hold other tokens; check --tokenizer, and that the event port is its own"
    return (
        f"none of the last {rank.state.index.status.unmatched_streak} prompts that it served "
        f"matched its events: {cause}"
    )


_WORKER_CHECKS: dict[WorkerWarning, Callable[[Worker], str | None]] = {
    WorkerWarning.ROLE: lambda worker: worker.role_problem,
    WorkerWarning.CONNECTOR: lambda worker: worker.connector_problem,
}
_RANK_CHECKS: dict[WorkerWarning, Callable[[Rank, float], str | None]] = {
    WorkerWarning.NO_EVENTS: _no_events,
    WorkerWarning.EVENTS_UNREACHABLE: events_unreachable,
    WorkerWarning.REPLAY_FAILING: _replay_failing,
    WorkerWarning.BLOCK_SIZE: _block_size,
    WorkerWarning.OVER_CAPACITY: _over_capacity,
    WorkerWarning.NO_MATCH: _no_match,
}
