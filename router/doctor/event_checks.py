"""Checks of each rank's event stream."""

import math
from collections.abc import Iterator
from urllib.parse import urlsplit

from kvrouter.events.reasons import SkipReason
from kvrouter.events.sockets import Attach
from kvrouter.router.config.worker_spec import EVENTS_OFF, Role
from kvrouter.router.doctor import fixes
from kvrouter.router.doctor.checks import Check, CheckStage, finding_in
from kvrouter.router.doctor.pair_runs import EVENTS_TIMEOUT_S, PairRun
from kvrouter.router.doctor.samples import min_cached_tokens
from kvrouter.router.doctor.setup_checks import accepts
from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.health.diagnosis import events_unreachable
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.index.changes import Stored

STAGES = ("event_socket", "replay", "block_size", "events")
_OWN_PORT = "Check that events= in its SPEC is this engine's own port, and that no two ranks share one."


def publishes(worker: Worker) -> bool:
    """Whether to expect KV events. Some engines' decode workers usually keep no prefix cache."""
    return worker.engine.has_prefix_cache(worker.spec.role) or any(rank.subscriber for rank in worker.ranks)


async def has_other_listener(rank: Rank) -> bool:
    """Whether the rank's publisher connects to an address that another process has bound."""
    if rank.subscriber is None or rank.subscriber.status.linked or rank.subscriber.status.bound:
        return False
    source = rank.subscriber.source
    address = urlsplit(source.endpoint)
    if source.attach is Attach.CONNECT or not (address.hostname and address.port):
        return False
    return await accepts(
        "127.0.0.1" if address.hostname in ("*", "0.0.0.0") else address.hostname, address.port
    )


def event_socket(rank: Rank, events_taken: bool) -> Check:
    stage, worker = CheckStage("event_socket", rank), rank.worker
    if worker.spec.events == EVENTS_OFF:
        return stage.skipped("it is given with events=off", "Leave that out, so that routing sees its cache.")
    if rank.subscriber is None and not worker.facts.keeps_cache:
        return stage.failed(
            "its prefix cache is off, so it publishes nothing", worker.engine.how_to_cache_prefixes
        )
    if rank.subscriber is None and (found := worker.facts.ranks[rank.number]).is_on_unknown_node:
        return stage.failed(f"it runs on node {found.node}, whose address is not known", fixes.OTHER_NODES)
    if rank.subscriber is None:
        return stage.failed("it publishes no usable KV events", worker.engine.how_to_publish_events)
    status, endpoint = rank.subscriber.status, rank.subscriber.source.endpoint
    if status.linked:
        return stage.passed(
            f"its publisher connected to {endpoint}" if status.bound else f"linked to {endpoint}"
        )
    if events_taken:
        fix = 'To let several processes hear it, give the engine "endpoint":"tcp://*:PORT".'
        return stage.skipped(f"it connects out to {endpoint}, where another process listens", fix)
    finding = finding_in(events_unreachable(rank, math.inf) or "")
    if "[" in endpoint and not status.bound:
        return stage.failed(finding, fixes.IPV6_EVENTS)
    return stage.failed(
        finding,
        'Give the engine "endpoint":"tcp://*:PORT" in --kv-events-config, and open that port, plus one for '
        "each further rank. If it is mapped to another, add events=PORT to its SPEC.",
    )


def replay(rank: Rank, was_asked: bool) -> Check:
    stage, subscriber = CheckStage("replay", rank), rank.subscriber
    if subscriber is None:
        return stage.skipped("it has no event stream")
    if subscriber.source.replay is None:
        return stage.warned(
            "it offers no replay, so a lost batch or a new router loses all that is known of its cache",
            'Add "replay_endpoint":"tcp://*:5657" to --kv-events-config, or replay=PORT to its SPEC.',
        )
    if error := subscriber.status.replay_error:
        return stage.failed(
            f"replay from {subscriber.source.replay} failed: {error}",
            "Open the port of its replay_endpoint, plus one for each further rank. If it is mapped to "
            "another, add replay=PORT to its SPEC.",
        )
    if subscriber.status.joined or was_asked:
        return stage.passed(f"{subscriber.source.replay} answers")
    if subscriber.status.linked:
        return stage.skipped("its history was still being read", fixes.MORE_TIME)
    return stage.skipped("its event socket has no link")


def block_size(rank: Rank) -> Check:
    stage, state = CheckStage("block_size", rank), rank.state
    if not state.index.geometry.confirmed:
        return stage.skipped("no event has shown it")
    if state.index.reported_block_size in (None, state.index.block_size):
        return stage.passed(f"its events have blocks of {state.index.block_size} tokens")
    return stage.warned(
        f"it reports blocks of {state.index.reported_block_size} tokens, "
        f"but its events have {state.index.block_size}",
        f"{_OWN_PORT} If so, the router follows the events; start it with "
        f"{rank.worker.engine.block_size_flag} {state.index.block_size} to make them agree.",
    )


def paired_block_sizes(run: PairRun) -> Iterator[Check]:
    prefill, decode = run.pair.prefill, run.pair.decode
    ours, theirs = (rank.state.index.geometry.block_size for rank in (decode, prefill))
    connector = connector_of(decode.worker)
    if ours and theirs and ours != theirs and not connector.moves_chunks:
        stage = CheckStage("block_size", decode, prefill)
        judge = stage.failed if connector.needs_equal_block_sizes else stage.warned
        fix = f"Give both engines the same {decode.worker.engine.block_size_flag}."
        yield judge(f"its blocks have {ours} tokens, but those of {prefill.worker.id} have {theirs}", fix)


def events(run: PairRun, rank: Rank, caches_prefixes: bool) -> Check:
    stage, worker = CheckStage("events", rank), rank.worker
    served = next((each for each in run.attempts if each.is_served and each.leg_to(rank)), None)
    if served is None:
        return stage.skipped("it served no prompt")
    if rank.subscriber is None or rank not in run.announced:
        return stage.skipped("its events could not be followed")
    if not served.prompt.tokens:
        return stage.skipped("the prompt's tokens are unknown", "Give --tokenizer.")
    if served.length <= rank.state.index.block_size:
        return stage.skipped("its context is shorter than a block", "Give the engine a longer context.")
    announced, status = run.announced[rank], rank.subscriber.status
    if announced >= min_cached_tokens(served.length, rank):
        how = "" if status.linked else ", as read through replay"
        return stage.passed(f"its events announced {announced} of the prompt's {served.length} tokens{how}")
    if not caches_prefixes:
        judge = stage.warned if worker.spec.role is Role.DECODE else stage.failed
        return judge(
            "its prefix cache is off, so it announces no blocks", worker.engine.how_to_cache_prefixes
        )
    return stage.failed(
        *_cause(run, rank, served.length, status.skipped[SkipReason.CORRUPT_BATCH] > status.batches)
    )


def _cause(run: PairRun, rank: Rank, length: int, is_garbled: bool) -> tuple[str, str]:
    if is_garbled:
        return "what arrives on its event socket is not KV events", _OWN_PORT
    if announced := run.announced[rank]:
        fix = "Give it more KV memory. A sliding-window or hybrid model may announce no more than this."
        return f"its events announced only {announced} of the prompt's {length} tokens", fix
    if any(isinstance(change, Stored) for change in run.changes.get(rank, ())):
        return "its events announce blocks, but not the prompt's", f"Check --tokenizer. {_OWN_PORT}"
    fix = f'{_OWN_PORT} The engine needs "publisher":"zmq" in --kv-events-config, and its prefix cache on.'
    return f"no events arrived within {EVENTS_TIMEOUT_S:g} s of its prompts", fix
