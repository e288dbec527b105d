"""Finds ranks that have requests in flight and make no progress, and fails or moves those requests.

A silent rank may not be hung, since an engine can spend minutes on one step. So the response escalates:

- After a quarter of `hang_timeout`, a canary tells a hang from a long reply that is not streamed.
- After half, the rank is suspect, and gets only the new requests that no other rank can take.
- After all of it, the rank is hung. Its requests are retried or resumed, if another rank can take them.
- After `stall_timeout`, or once a hung engine says that it is dead, its other requests fail.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum, auto

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.config.settings import Settings
from kvrouter.router.health.canary import passes_canary, takes_canaries
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.http.errors import LeaseLapsingError, MovedError, SenderLostError, SilenceError
from kvrouter.router.http.headers import bearer
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.workers.progress import OpenReply, ProgressTracker
from kvrouter.router.workers.worker import Rank

log = logging.getLogger(__name__)

_SWEEPS_PER_TIMEOUT = 40
# A rank is not suspect until it has been silent for this multiple of its longest expected prefill.
_PREFILL_MARGIN = 2
# A hung rank that takes no canaries is avoided for this many hang timeouts, and then gets traffic again.
_TIMEOUTS_WITHOUT_TRAFFIC = 6
# At SIGTERM, vLLM stops listening and ends its engine core, but leaves its streams open and silent.
_SILENCE_WHEN_DOWN_S = 1.0
# An unstreamed reply does not show when its KV has arrived, so a transfer is assumed to end in this time.
_MAX_TRANSFER_S = 30.0
# A NIXL decode worker renews its leases every 5 s, each time to 20 s ahead. vLLM before 0.35 reads the
# blocks of a lapsed lease all the same, and answers with wrong text.
LEASE_OUTLASTS_SILENCE_S = 14.0


class StallFinding(StrEnum):
    """The labels of `watchdog_findings_total`."""

    SILENT_RANK = auto()
    HUNG_RANK = auto()
    STALLED_STREAM = auto()
    LEASE_LAPSING = auto()
    CANARY_ANSWERED = "trial_answered"


@dataclass(slots=True)
class _Watch:
    suspect_since: float | None = None
    """When the rank's current silence made it suspect."""
    last_silent_at: float = -math.inf
    canary: asyncio.Task[None] | None = None

    def discount_router_stall(self, seconds: float) -> None:
        """Or this rank would be hung before its peers, whose silence is discounted, could be suspect."""
        if self.suspect_since is not None:
            self.suspect_since += seconds


class StallDetector:
    def __init__(self, fleet: Fleet, connections: ConnectionPool, settings: Settings) -> None:
        self.findings: Counter[str] = Counter()
        self.pushes: dict[OpenReply, Rank] = {}
        """Decode legs that wait for their KV, each with the prefill rank that is to push it."""
        self._fleet = fleet
        self._connections = connections
        self._credentials = bearer(settings.worker_key)
        self._hang_timeout_s = settings.hang_timeout
        self._quarter_s = settings.hang_timeout / 4
        self._stall_timeout_s = settings.stall_timeout
        self._watches: dict[Rank, _Watch] = {}
        self._task = asyncio.create_task(self._run())

    def watch(self, rank: Rank) -> ProgressTracker:
        """Start watching a rank. The watch ends at the next sweep unless its tracker expects progress."""
        if rank not in self._watches:
            self._watches[rank] = _Watch()
        return rank.progress

    def await_push(self, reply: OpenReply, sender: Rank) -> None:
        self.pushes[reply] = sender
        self.watch(sender).expect(reply.heard_at)

    async def close(self) -> None:
        await end_tasks(self._task, *(each.canary for each in self._watches.values() if each.canary))

    async def _run(self) -> None:
        period_s = min(self._hang_timeout_s, self._stall_timeout_s, 20.0) / _SWEEPS_PER_TIMEOUT
        while True:
            due_at = time.monotonic() + period_s
            await asyncio.sleep(period_s)
            now = time.monotonic()
            try:
                # Judge every rank first, so that no request moves to a rank that this sweep finds silent.
                for rank, watch in list(self._watches.items()):
                    rank.progress.discount_router_stall(now - due_at, now)
                    watch.discount_router_stall(now - due_at)
                    self._judge(rank, watch, now)
                for rank in self._watches:
                    _move_stalled_streams(rank, now)
                    self._fail_stalled_replies(rank, now)
                self._fail_lost_pushes(now)
            except Exception:
                log.exception("watching for hangs failed")

    def _judge(self, rank: Rank, watch: _Watch, now: float) -> None:
        progress = rank.progress
        rank.observe_counters(now)
        if progress.is_idle and self._can_stop_watching(rank, progress.silence_s(now)):
            progress.expect_nothing()
        silence_s = progress.silence_s(now)
        if silence_s > self._quarter_s and watch.canary is None and takes_canaries(rank.worker):
            watch.canary = asyncio.create_task(self._send_canary(rank, watch))
        if silence_s <= 2 * self._quarter_s:
            watch.suspect_since = None
        elif watch.suspect_since is not None:
            watch.last_silent_at = now
        elif silence_s > _PREFILL_MARGIN * max([each.prefill_s for each in progress.waiting], default=0):
            watch.suspect_since = watch.last_silent_at = now
            self.findings[StallFinding.SILENT_RANK] += 1
            self._watch_peers(rank, now)
        # Suspicion outlasts the silence, or the first rank out of a fleet-wide pause would get all the work.
        is_suspect = now < watch.last_silent_at + self._quarter_s
        is_hung = watch.suspect_since is not None and now > watch.suspect_since + 2 * self._quarter_s
        self.findings[StallFinding.HUNG_RANK] += is_hung and not rank.is_hung
        self._fleet.set_suspicion(rank, is_suspect, is_hung)
        if not (progress.is_expected or is_suspect):
            del self._watches[rank]
            if watch.canary:
                watch.canary.cancel()

    def _watch_peers(self, rank: Rank, now: float) -> None:
        """Idle ranks of the same model may be stuck too. Canaries show that before requests move there."""
        for worker in self._fleet.workers:
            is_peer = worker.facts.base_model == rank.worker.facts.base_model
            if is_peer and worker.is_up and takes_canaries(worker):
                for peer in worker.ranks:
                    if not peer.progress.is_expected and peer.progress.progress_at < now - self._quarter_s:
                        self.watch(peer).expect(now - self._quarter_s)

    def _can_stop_watching(self, rank: Rank, silence_s: float) -> bool:
        """Whether to stop expecting progress of a rank that has no requests in flight."""
        if not _is_live(rank):
            return True
        # A rank that takes no canaries can only show that it works again by getting traffic.
        is_still_avoided = rank.is_hung and silence_s < _TIMEOUTS_WITHOUT_TRAFFIC * self._hang_timeout_s
        return not (takes_canaries(rank.worker) or is_still_avoided)

    async def _send_canary(self, rank: Rank, watch: _Watch) -> None:
        if await passes_canary(self._connections, rank, self._credentials, self._hang_timeout_s):
            self.findings[StallFinding.CANARY_ANSWERED] += 1
            rank.progress.progressed(time.monotonic())
        else:
            await asyncio.sleep(self._quarter_s)
        watch.canary = None

    def _fail_stalled_replies(self, rank: Rank, now: float) -> None:
        progress, silence_s = rank.progress, rank.progress.silence_s(now)
        if rank.is_hung and rank.worker.is_dead:
            for reply in (*progress.waiting, *progress.streaming):
                reply.response.fail(SilenceError("its engine has died"))
            return
        for reply in progress.streaming:
            if reply.response.is_awaited and now - reply.heard_at > self._stall_timeout_s:
                self.findings[StallFinding.STALLED_STREAM] += 1
                reply.response.fail(SilenceError(f"its stream was silent for {self._stall_timeout_s:g} s"))
        if not (rank.is_hung or silence_s > LEASE_OUTLASTS_SILENCE_S):
            return
        cause = f"it made no progress for {silence_s:.0f} s"
        for reply in progress.waiting:
            waited_s = min(silence_s, now - reply.heard_at)
            if (
                reply.is_leased
                and waited_s > LEASE_OUTLASTS_SILENCE_S
                and _may_lack_kv(reply, now - silence_s)
            ):
                self.findings[StallFinding.LEASE_LAPSING] += 1
                reply.response.fail(LeaseLapsingError(f"{cause}, so prefill may free the request's KV"))
            elif rank.is_hung and reply.can_move():
                reply.response.fail(MovedError(cause))
            elif rank.is_hung and waited_s > self._stall_timeout_s:
                reply.response.fail(SilenceError(cause))

    def _fail_lost_pushes(self, now: float) -> None:
        for reply, sender in list(self.pushes.items()):
            # A removed worker is no longer probed, so its death would go unnoticed.
            is_unwatched = not _is_live(sender) and now > reply.heard_at + self._quarter_s
            if not _may_lack_kv(reply, now):
                del self.pushes[reply]
            elif is_unwatched or not sender.worker.healthy or (sender.is_hung and reply.can_move()):
                reply.response.fail(SenderLostError("it went down before decode had the KV"))


def _move_stalled_streams(rank: Rank, now: float) -> None:
    silence_s = rank.progress.silence_s(now)
    if rank.is_hung or (not rank.worker.healthy and silence_s > _SILENCE_WHEN_DOWN_S):
        for reply in rank.progress.streaming:
            if reply.move:
                reply.move(MovedError(f"it made no progress for {silence_s:.0f} s"))


def _is_live(rank: Rank) -> bool:
    return rank.worker.healthy and rank in rank.worker.ranks


def _may_lack_kv(reply: OpenReply, at: float) -> bool:
    """Whether a decode leg without output may still have been waiting for its KV at this time.

    A stream gets its status at once, and output once the KV is there. An unstreamed reply shows neither.
    """
    return bool(reply.response.status) or at < reply.heard_at + _MAX_TRANSFER_S
