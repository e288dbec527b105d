"""The admin API's replies. Their field names are part of the public interface."""

from dataclasses import dataclass
from typing import Literal

import msgspec
from fastapi import Response

from kvrouter.events.reasons import GapOutcome, ResetReason, SkipReason
from kvrouter.events.types import Tier
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.discovery.status import DiscoveryStatus
from kvrouter.router.health.availability import ModelStatus
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.conversations.table import Conversation
from kvrouter.router.scheduling.forecast import Forecast
from kvrouter.router.scheduling.waiting_room import WaitReason
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.listing import BlockInfo
from kvrouter.state.store import Store, StoredRank, StoreStatus


@dataclass
class StreamView:
    endpoint: str
    replay: str | None
    connected: bool
    we_bind: bool
    last_seq: int | None
    batches: int
    gaps: dict[GapOutcome, int]
    resets: dict[ResetReason, int]
    skipped: dict[SkipReason, int]


@dataclass
class RankView:
    rank: int
    block_size: int
    capacity_blocks: int | None
    cached_blocks: int
    tiers: dict[Tier, int]
    cache_source: Literal["events", "sent_prompts"]
    orphan_blocks: int
    active_blocks: int
    waiting_blocks: int
    active_source: Literal["events", "ledger"]
    unseen_blocks: int
    inflight_requests: int
    pending_prefill_tokens: int
    routed_requests: int
    events: StreamView | None
    stored: StoredRank | None


@dataclass
class WorkerView:
    id: str
    url: str
    role: Role
    engine: str | None
    version: str | None
    connector: str | None
    models: list[str]
    adapters: list[str]
    state: str
    is_stopped: bool
    """It is drained, and its engine does not answer."""
    drain_deadline: float | None
    drain_note: str | None
    weight: float
    defined_in: str
    pod_uid: str | None
    probed_by: str | None
    """The process that probes it for the others. None without Redis."""
    cached_blocks: int
    active_blocks: int
    waiting_blocks: int
    inflight_requests: int
    warnings: list[str]
    ranks: list[RankView]


@dataclass
class WorkerList:
    workers: list[WorkerView]
    policy: str
    store: StoreStatus
    discovery: DiscoveryStatus
    models: list[ModelStatus]
    drain_note: str | None
    has_tenants: bool


@dataclass
class BlockView:
    hash: str
    rank: int
    tiers: list[Tier]
    state: Literal["active", "inactive"]


@dataclass
class BlockPage:
    blocks: list[BlockView]
    next_cursor: str | None


@dataclass
class CandidateView:
    id: str
    url: str
    rank: int
    role: Role
    chosen: bool
    cached_tokens: int
    cached_by_source: dict[str, int]
    active_blocks: int
    cost: float
    terms: dict[str, float]


@dataclass
class QueueView:
    action: Literal["send", "hold", "shed"]
    priority: int
    requests_ahead: int
    lead_seconds: float
    reason: WaitReason | Literal["rank_busy"] | None
    wait_seconds: float | None


@dataclass
class ConversationView:
    turns: int
    worker: str | None
    rank: int | None
    kept_seconds: float


@dataclass
class Explanation:
    prompt_tokens: int
    tokens_known: bool
    prefill: str
    decode: str
    queue: QueueView
    conversation: ConversationView | None
    candidates: list[CandidateView]


def as_json(view: object) -> Response:
    """For a view that grows with the fleet. FastAPI's own encoder would stall the event loop."""
    return Response(msgspec.json.encode(view), media_type="application/json")


def drain_note(store: Store) -> str | None:
    """Why a drain that is made now may not last."""
    if store.is_down:
        return "Redis is down, so until it is back, a new drain is known only to this run of this replica."
    if store.status().kind == "memory":
        return "This router has no --redis, so a drain lasts only until the router restarts."
    return None


def worker_view(worker: Worker, store: Store) -> WorkerView:
    ranks = [_rank_view(rank, store) for rank in worker.ranks]
    return WorkerView(
        id=worker.id,
        url=worker.spec.address.url,
        role=worker.spec.role,
        engine=worker.facts.kind if ranks else None,
        version=worker.facts.version,
        connector=worker.connector if ranks and worker.spec.role is not Role.WORKER else None,
        models=[*worker.facts.models, *worker.facts.adapters],
        adapters=list(worker.facts.adapters),
        state=worker.state,
        is_stopped=worker.is_stopped,
        drain_deadline=worker.drain_deadline,
        drain_note=drain_note(store) if worker.draining and not worker.is_unready_pod else None,
        weight=worker.weight,
        defined_in=worker.spec.defined_in or "admin API",
        pod_uid=worker.spec.pod_uid,
        probed_by=worker.prober or store.readings.process or None,
        cached_blocks=sum(rank.cached_blocks for rank in ranks),
        active_blocks=sum(rank.active_blocks for rank in ranks),
        waiting_blocks=sum(rank.waiting_blocks for rank in ranks),
        inflight_requests=sum(rank.inflight_requests for rank in ranks),
        warnings=[f"{reason}: {message}" for reason, message in worker.alarms.items()],
        ranks=ranks,
    )


def _rank_view(rank: Rank, store: Store) -> RankView:
    state = rank.state
    return RankView(
        rank=rank.number,
        block_size=state.index.block_size,
        capacity_blocks=rank.capacity_blocks,
        cached_blocks=state.index.cached_blocks(),
        tiers={tier: state.index.cached_blocks(tier) for tier in Tier},
        cache_source="events" if state.index.has_live_events else "sent_prompts",
        orphan_blocks=state.index.status.orphans,
        active_blocks=rank.active_blocks,
        waiting_blocks=rank.waiting_blocks,
        active_source="events" if state.load.ledger.follows_events else "ledger",
        unseen_blocks=state.load.unseen_blocks,
        inflight_requests=state.load.ledger.requests,
        pending_prefill_tokens=rank.state.load.backlog.pending_tokens,
        routed_requests=rank.routed_requests,
        events=_stream_view(rank),
        stored=store.rank_status(rank.id),
    )


def _stream_view(rank: Rank) -> StreamView | None:
    if rank.subscriber is None:
        return None
    status = rank.subscriber.status
    return StreamView(
        endpoint=rank.subscriber.source.endpoint,
        replay=rank.subscriber.source.replay,
        connected=status.linked,
        we_bind=status.bound,
        last_seq=rank.subscriber.stream.sequence.last,
        batches=status.batches,
        gaps=dict(status.gaps),
        resets=dict(status.resets),
        skipped=dict(status.skipped + rank.state.index.status.skipped),
    )


def block_view(rank: Rank, block: BlockInfo) -> BlockView:
    return BlockView(f"{block.hash:016x}", rank.number, block.tiers, "active" if block.active else "inactive")


def explanation(forecast: Forecast) -> Explanation:
    decision = forecast.decision
    prompt = decision.prefill.prompt
    return Explanation(
        prompt_tokens=prompt.length,
        tokens_known=bool(prompt.tokens),
        prefill=decision.prefill.rank.worker.id,
        decode=decision.decode.rank.worker.id,
        queue=QueueView(
            forecast.action,
            forecast.priority,
            forecast.requests_ahead,
            forecast.lead_s,
            forecast.wait_reason or ("rank_busy" if forecast.action == "hold" else None),
            forecast.wait_s,
        ),
        conversation=_conversation_view(forecast.conversation) if forecast.conversation else None,
        candidates=[
            _candidate_view(each, each in (decision.prefill, decision.decode)) for each in decision.candidates
        ],
    )


def _conversation_view(conversation: Conversation) -> ConversationView:
    worker, rank = conversation.rank.id if conversation.rank else (None, None)
    return ConversationView(conversation.turns + 1, worker, rank, conversation.keep_s)


def _candidate_view(candidate: Candidate, chosen: bool) -> CandidateView:
    worker, match = candidate.rank.worker, candidate.match
    return CandidateView(
        id=worker.id,
        url=worker.spec.address.url,
        rank=candidate.rank.number,
        role=worker.spec.role,
        chosen=chosen,
        cached_tokens=candidate.cached_tokens,
        cached_by_source={
            "device": match.device,
            "host": match.host,
            "storage": match.storage,
            "sent_prompts": candidate.stored_tokens - match.tokens,
            "provisional": candidate.cached_tokens - candidate.stored_tokens,
        },
        active_blocks=candidate.rank.active_blocks,
        cost=candidate.cost,
        terms=candidate.terms,
    )
