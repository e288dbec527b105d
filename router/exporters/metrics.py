"""Our Prometheus series. They are read afresh at each scrape, so they leave with their worker."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from kvrouter.events.stream import StreamStatus
from kvrouter.events.types import Tier
from kvrouter.router.discovery.status import DiscoveryStatus, PodSkipReason, SourceStatus
from kvrouter.router.exporters import label_values
from kvrouter.router.exporters.joint_metrics import JointMetrics
from kvrouter.router.handoff.exchange import Services
from kvrouter.router.health.sharing import ProbeReason, Probes
from kvrouter.router.pipeline.aliases import Aliases, AliasFallback
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.pipeline.stored_responses import StoredResponses
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.protocol.request_types import REQUEST_TYPES
from kvrouter.router.scheduling.admission import AdmissionQueue
from kvrouter.router.scheduling.census import Census
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.sizing.advice import Advice
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.stats.log_writer import stderr_writer
from kvrouter.router.tokenize.reader import PromptReader
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.reasons import StoreState
from kvrouter.state.store import StoredRank, StoreStatus

Subject = TypeVar("Subject")
Values = float | Mapping[Any, float]

_NO_STREAM = StreamStatus()


@dataclass(frozen=True)
class Series(Generic[Subject]):
    name: str
    about: str
    read: Callable[[Subject], Values]
    labels: tuple[str, ...] = ()
    """Besides those of its subject. With any, `read` gives a value for each."""
    start_at_zero: tuple[str | tuple[str, str], ...] = ()
    """Values of those labels that are served before they are first counted."""


def _stream(rank: Rank) -> StreamStatus:
    return rank.subscriber.status if rank.subscriber else _NO_STREAM


def _of_type(kind: str, stats: TrafficStats) -> int:
    return stats.request_types[kind]


RANK_SERIES: list[Series[Rank]] = [
    Series(
        "active_blocks",
        "Distinct device blocks that running requests hold.",
        lambda r: r.active_blocks,
    ),
    Series(
        "waiting_blocks", "Blocks that booked requests need beyond the capacity.", lambda r: r.waiting_blocks
    ),
    Series(
        "cached_blocks",
        "Distinct blocks that events have announced.",
        lambda r: {tier.value: r.state.index.cached_blocks(tier) for tier in Tier},
        ("tier",),
    ),
    Series("inflight_requests", "Requests booked on the rank.", lambda r: r.state.load.ledger.requests),
    Series(
        "pending_prefill_tokens",
        "Uncached tokens awaiting prefill.",
        lambda r: r.state.load.backlog.pending_tokens,
    ),
    Series("routed_requests_total", "Requests sent to the rank.", lambda r: r.routed_requests),
    Series("prompt_tokens_total", "Prompt tokens of requests whose hit is known.", lambda r: r.prompt_tokens),
    Series("cached_tokens_total", "Prompt tokens that were cached at prefill.", lambda r: r.cached_tokens),
    Series(
        "predicted_cached_tokens_total",
        "Prompt tokens that the router predicted to be cached.",
        lambda r: r.predicted_tokens,
    ),
    Series(
        "unseen_blocks",
        "Active blocks that only the engine's gauge shows.",
        lambda r: r.state.load.unseen_blocks,
    ),
    Series("events_connected", "1 while the rank's event publisher is linked.", lambda r: _stream(r).linked),
    Series("event_batches_total", "Event batches applied.", lambda r: _stream(r).batches),
    Series(
        "event_replayed_batches_total", "Batches read from replay.", lambda r: _stream(r).replayed_batches
    ),
    Series(
        "event_gaps_total",
        "Gaps in the event sequence.",
        lambda r: _stream(r).gaps,
        ("outcome",),
        label_values.GAP_OUTCOMES,
    ),
    Series(
        "events_skipped_total",
        "Events and batches left out of the index.",
        lambda r: _stream(r).skipped + r.state.index.status.skipped,
        ("reason",),
    ),
    Series(
        "index_resets_total",
        "Times that we cleared the rank.",
        lambda r: _stream(r).resets,
        ("reason",),
        label_values.RESET_REASONS,
    ),
    Series(
        "orphan_blocks_total",
        "Stored blocks whose parent was unknown.",
        lambda r: r.state.index.status.orphans,
    ),
    Series(
        "provisional_expired_total",
        "Routed prompts that no event confirmed in time.",
        lambda r: r.state.index.status.expired_provisional,
    ),
]
WORKER_SERIES: list[Series[Worker]] = [
    Series(
        "worker_state",
        "1 for the state that the worker is in.",
        lambda w: {state: w.state == state for state in ("ready", "draining", "down")},
        ("state",),
    ),
    Series(
        "worker_warning",
        "1 while a warning stands.",
        lambda w: {each.value: 1 for each in w.alarms},
        ("reason",),
    ),
    Series(
        "worker_faults_total",
        "Legs that failed on the worker.",
        lambda w: w.faults,
        ("reason",),
        label_values.WORKER_FAULTS,
    ),
    Series(
        "engine_scrape_up",
        "1 while /metrics/engines has the worker's series.",
        lambda w: w.healthy and w.scrapes.last is not None,
    ),
    Series(
        "engine_scrape_problems_total",
        "Scrapes of the worker that failed, and lines left out or renamed.",
        lambda w: w.scrapes.problems,
        ("reason",),
    ),
]
PROBE_SERIES: list[Series[Probes]] = [
    Series(
        "probes_total",
        "Probes that the router made itself.",
        lambda p: p.reasons,
        ("reason",),
        tuple(ProbeReason),
    ),
    Series("shared_probes_total", "Other processes' probes that it used.", lambda p: p.readings_taken),
]
STORED_RANK_SERIES: list[Series[StoredRank]] = [
    Series(
        "lease_holder",
        "1 for the replica that writes the rank.",
        lambda s: {s.lease_holder: 1} if s.lease_holder else {},
        ("replica",),
    ),
    Series("stored_bytes", "The size of the rank's records in Redis.", lambda s: s.stored_bytes),
    Series("checkpoints_total", "Checkpoints that this replica wrote.", lambda s: s.checkpoints),
    Series("restores_total", "Attempts to load the rank from Redis.", lambda s: s.restores, ("outcome",)),
]
STORE_SERIES: list[Series[StoreStatus]] = [
    Series(
        "store_state",
        "1 for the state that the store is in.",
        lambda s: {(s.kind, state): s.state == state for state in StoreState},
        ("kind", "state"),
    ),
    Series("store_lag_seconds", "The age of the oldest event that Redis lacks.", lambda s: s.lag_seconds),
    Series("store_problems_total", "Faults met in the store.", lambda s: s.problems, ("reason",)),
    Series("store_skipped_workers", "Stored workers that cannot be used.", lambda s: len(s.skipped_workers)),
    Series("replicas", "Live replicas, this one included.", lambda s: len(s.replicas) or 1),
]
PROCESS_SERIES: list[Series[JointMetrics]] = [
    Series("processes", "The processes that this replica is to have.", lambda j: len(j.states())),
    Series("ready_processes", "Those that can serve.", lambda j: sum(each.is_ready for each in j.states())),
    Series(
        "process_restarts_total",
        "Processes that died and were replaced.",
        lambda j: sum(each.restarts for each in j.states()),
    ),
    Series("process_figures_age_seconds", "The age of the oldest figures in this scrape.", lambda j: j.age_s),
]
SOURCE_SERIES: list[Series[SourceStatus]] = [
    Series("discovery_up", "1 while the selector or config file is followed.", lambda s: s.state == "ok"),
    Series("discovery_found", "The pods that match, or the workers configured.", lambda s: s.found),
    Series("discovery_reads_total", "Full lists, or versions of the file taken.", lambda s: s.reads),
    Series(
        "discovery_last_read_timestamp_seconds",
        "When the pods or the config file were last read.",
        lambda s: s.last_read_at or 0,
    ),
    Series("discovery_errors_total", "Failed lists, watches and reloads.", lambda s: s.errors, ("reason",)),
]
DISCOVERY_SERIES: list[Series[DiscoveryStatus]] = [
    Series(
        "discovery_skipped_pods",
        "Pods that match a selector but are not workers.",
        lambda d: {reason: sum(each.reason == reason for each in d.skipped_pods) for reason in PodSkipReason},
        ("reason",),
    ),
    Series("config_needs_restart", "Changed settings that await a restart.", lambda d: len(d.needs_restart)),
]
OPEN_REQUEST_SERIES: list[Series[OpenRequests]] = [
    Series("open_requests", "Inference requests open on this replica.", len),
]
RESPONSE_SERIES: list[Series[StoredResponses]] = [
    Series(
        "stored_responses_total",
        "Finished responses that were to be stored.",
        lambda responses: responses.outcomes,
        ("outcome",),
        label_values.STORE_OUTCOMES,
    ),
    Series(
        "stored_response_bytes", "The size of all stored responses.", lambda responses: responses.store.size
    ),
    Series(
        "stored_response_evictions_total",
        "Responses dropped before their time, for lack of room.",
        lambda responses: responses.store.evictions,
    ),
]
ALIAS_SERIES: list[Series[Aliases]] = [
    Series(
        "model_ready",
        "1 while the model or alias can be served.",
        lambda a: {each.name: each.state == "ready" for each in a.statuses() if each.state != "removed"},
        ("model",),
    ),
    Series(
        "alias_fallbacks_total",
        "Requests that went to another model of their alias than their conversation's.",
        lambda aliases: aliases.fallbacks,
        ("reason",),
        tuple(AliasFallback),
    ),
]
SERVICE_SERIES: list[Series[Services]] = [
    Series(
        "watchdog_findings_total",
        "What the stall detector has found.",
        lambda s: s.stall_detector.findings,
        ("finding",),
    ),
    Series("lmcache_notices_total", "Transfer notices.", lambda s: s.notices.counts, ("outcome",)),
]
TOKENIZE_SERIES: list[Series[PromptReader]] = [
    Series(
        "tokenized_total",
        "Prompts by where their tokens came from.",
        lambda p: p.sources,
        ("source",),
        label_values.TOKEN_SOURCES,
    ),
    Series(
        "tokenize_fallbacks_total",
        "Prompts tokenized by a worker, tokenized approximately, or routed by load alone.",
        lambda p: p.fallbacks,
        ("fallback", "reason"),
    ),
]
FALLBACK_SERIES: list[Series[Counter[HandoffFallback]]] = [
    Series(
        "handoff_fallbacks_total",
        "Requests to a split fleet that were not split, or left blocks behind.",
        lambda counts: {reason.value: count for reason, count in counts.items()},
        ("reason",),
        label_values.HANDOFF_FALLBACKS,
    ),
]
ADMISSION_SERIES: list[Series[AdmissionQueue]] = [
    Series("held_requests", "Requests that wait in the router for a rank.", lambda a: a.dispatcher.held),
    Series(
        "holds_total",
        "Waits in the router that have ended.",
        lambda a: a.dispatcher.holds,
        ("outcome",),
    ),
    Series(
        "held_seconds_total", "Time that requests have waited in the router.", lambda a: a.dispatcher.held_s
    ),
    Series(
        "conversation_waits_total",
        "Waits for room in the caches that have ended.",
        lambda a: a.dispatcher.gate.outcomes,
        ("outcome",),
    ),
    Series(
        "conversation_wait_seconds_total",
        "Time that requests have waited for room in the caches.",
        lambda a: a.dispatcher.gate.waited_s,
    ),
    Series(
        "shed_total",
        "Requests refused by --shed.",
        lambda a: a.dispatcher.shed,
        ("reason",),
        label_values.SHED_REASONS,
    ),
]
CONVERSATION_SERIES: list[Series[Census]] = [
    Series("resident_conversations", "Conversations whose contexts are being kept.", lambda c: c.resident),
    Series(
        "waiting_conversations",
        "Requests that wait on this replica for room in the caches.",
        lambda c: c.waiting_here,
        ("reason",),
    ),
    Series("working_set_tokens", "Tokens that the caches must keep.", lambda c: c.working_set_tokens),
    Series("waiting_tokens", "Tokens of the conversations that wait.", lambda c: c.waiting_tokens),
    Series("working_set_capacity_tokens", "Tokens that those caches can hold.", lambda c: c.capacity_tokens),
]
SIZING_SERIES: list[Series[Advice]] = [
    Series(
        "desired_workers",
        "The workers that a role needs for the targets. It is absent while the router cannot tell.",
        lambda a: {each.role.value: each.desired_workers for each in a.roles if each.desired_workers},
        ("role",),
    ),
    Series(
        "needed_workers",
        "The same for the traffic of the moment, before it is rounded and steadied.",
        lambda a: {(each.role.value, each.limit): each.needed_workers or 0 for each in a.roles if each.limit},
        ("role", "limit"),
    ),
    Series("sizing_basis", "1 for what the desired workers rest on.", lambda a: {a.basis: 1}, ("basis",)),
]
SCHEDULER_SERIES: list[Series[Scheduler]] = [
    Series(
        "cost_model_seconds",
        "The learnt terms of the prefill, decode and transfer times.",
        lambda s: {
            (model, term): seconds
            for model, each in s.stats.items()
            for term, seconds in each.speed.terms().items()
        },
        ("model", "term"),
    ),
    Series(
        "dispatch_lead_seconds",
        "How long before a rank is free its next request is sent.",
        lambda s: {model: each.speed.lead_s for model, each in s.stats.items()},
        ("model",),
    ),
    Series(
        "prefill_time_scale",
        "The learnt prefill time over the prior's.",
        lambda s: {model: each.speed.prefill_time_scale for model, each in s.stats.items()},
        ("model",),
    ),
]
TRAFFIC_SERIES: list[Series[TrafficStats]] = [
    Series(
        "requests_total",
        "Inference requests that have ended.",
        lambda t: t.outcomes,
        ("outcome",),
        label_values.REQUEST_OUTCOMES,
    ),
    Series(
        "retries_total",
        "Further attempts at a request.",
        lambda t: t.retries,
        ("reason",),
        label_values.FAULTS,
    ),
    Series("retries_refused_total", "Failures that were final.", lambda t: t.retries_refused, ("reason",)),
    Series(
        "tls_certificate_reloads_total",
        "Changes to the files of the TLS certificate.",
        lambda stats: stats.certificate_reloads,
        ("outcome",),
        label_values.CERTIFICATE_RELOADS,
    ),
    Series(
        "resumed_streams_total",
        "Streams that broke or had to move after their first output.",
        lambda t: t.resumed_streams,
        ("outcome",),
        label_values.RESUME_OUTCOMES,
    ),
    Series(
        "http_requests_total",
        "Requests that have ended, on any route.",
        lambda t: {(route, str(status)): count for (route, status), count in t.http_requests.items()},
        ("route", "status"),
        label_values.ROUTES_AND_STATUSES,
    ),
    Series(
        "finish_reasons_total",
        "Choices that have ended.",
        lambda t: t.finish_reasons,
        ("reason",),
        label_values.FINISH_REASONS,
    ),
    Series(
        "dropped_log_lines_total",
        "Lines that stderr did not take.",
        lambda _: stderr_writer().dropped,
        ("reason",),
    ),
    Series(
        "otlp_problems_total",
        "Spans and rounds of metrics that no collector got.",
        lambda t: t.export_problems,
        ("signal", "reason"),
    ),
    *(
        Series(f"request_type_{kind}_total", about, partial(_of_type, kind))
        for kind, about in REQUEST_TYPES.items()
    ),
]
