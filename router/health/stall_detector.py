"""Finds ranks that have requests open and show no work, and decides what becomes of those requests.

Silence is only a suspicion, since an engine may spend minutes on one step. So the steps escalate:

- After a quarter of `hang_timeout`, a canary tells a hang from a long reply that is not streamed.
- After half, the rank is suspect, and gets only the new requests that no other rank can take.
- After all of it, the rank is hung. Its requests without output move, if another rank can take them.
- After `stall_timeout`, or once a hung engine says that it is dead, its other requests end.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from dataclasses import dataclass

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

_LOOKS_PER_TIMEOUT = 40
_PREFILL_MARGIN = 2
_TIMEOUTS_WITHOUT_TRAFFIC = 6
# An unstreamed reply shows nothing of its transfer, which is long over by then.
_TRANSFER_LASTS_S = 30.0
# A NIXL decode worker renews its leases every 5 s, each time to 20 s ahead. vLLM before 0.35 reads the
# blocks of a lapsed lease all the same, and answers with wrong text.
LEASE_OUTLASTS_SILENCE_S = 14.0


@dataclass(slots=True)
class _Watch:
    silent_since: float | None = None
    """When its present silence made it suspect."""
    last_silent_at: float = -math.inf
    canary: asyncio.Task[None] | None = None


class StallDetector:
    def __init__(self, fleet: Fleet, connections: ConnectionPool, settings: Settings) -> None:
        self.findings: Counter[str] = Counter()
        self.pushes: dict[OpenReply, Rank] = {}
        """Decode legs that wait for this prefill rank to send their KV."""
        self._fleet = fleet
        self._connections = connections
        self._credentials = bearer(settings.worker_key)
        self._hang_timeout_s = settings.hang_timeout
        self._quarter_s = settings.hang_timeout / 4
        self._stall_timeout_s = settings.stall_timeout
        self._watches: dict[Rank, _Watch] = {}
        self._task = asyncio.create_task(self._keep_watch())

    def watch(self, rank: Rank) -> ProgressTracker:
        """The caller must at once tell the tracker to expect something, or the watch ends again."""
        if rank not in self._watches:
            self._watches[rank] = _Watch()
        return rank.progress

    def await_push(self, reply: OpenReply, sender: Rank) -> None:
        self.pushes[reply] = sender
        self.watch(sender).expect(reply.heard_at)

    async def close(self) -> None:
        await end_tasks(self._task, *(each.canary for each in self._watches.values() if each.canary))

    async def _keep_watch(self) -> None:
        period_s = min(self._hang_timeout_s, self._stall_timeout_s, 20.0) / _LOOKS_PER_TIMEOUT
        while True:
            due_at = time.monotonic() + period_s
            await asyncio.sleep(period_s)
            now = time.monotonic()
            try:
                # All are judged first, so that no request moves to a rank that this look finds silent.
                for rank, watch in list(self._watches.items()):
                    rank.progress.discount_router_stall(now - due_at, now)
                    self._judge(rank, watch, now)
                for rank in self._watches:
                    self._settle_replies(rank, now)
                self._settle_pushes(now)
            except Exception:
                log.exception("watching for hangs failed")

    def _judge(self, rank: Rank, watch: _Watch, now: float) -> None:
        progress = rank.progress
        rank.observe_counters(now)
        if progress.is_idle and self._is_moot(rank, progress.silence_s(now)):
            progress.expect_nothing()
        silence_s = progress.silence_s(now)
        if silence_s > self._quarter_s and watch.canary is None and takes_canaries(rank.worker):
            watch.canary = asyncio.create_task(self._send_canary(rank, watch))
        if silence_s <= 2 * self._quarter_s:
            watch.silent_since = None
        elif watch.silent_since is not None:
            watch.last_silent_at = now
        elif silence_s > _PREFILL_MARGIN * max([each.prefill_s for each in progress.waiting], default=0):
            watch.silent_since = watch.last_silent_at = now
            self.findings["silent_rank"] += 1
            self._test_peers(rank, now)
        # It stays suspect a while, or the first rank out of a fleet-wide pause would get all the work.
        is_suspect = now < watch.last_silent_at + self._quarter_s
        is_hung = watch.silent_since is not None and now > watch.silent_since + 2 * self._quarter_s
        self.findings["hung_rank"] += is_hung and not rank.is_hung
        self._fleet.set_suspicion(rank, is_suspect, is_hung)
        if not (progress.is_expected or is_suspect):
            del self._watches[rank]
            if watch.canary:
                watch.canary.cancel()

    def _test_peers(self, rank: Rank, now: float) -> None:
        """An idle rank may be just as stuck. A canary finds that out before any request is moved there."""
        for worker in self._fleet.workers:
            is_peer = worker.facts.base_model == rank.worker.facts.base_model
            if is_peer and worker.is_up and takes_canaries(worker):
                for peer in worker.ranks:
                    if not peer.progress.is_expected and peer.progress.progress_at < now - self._quarter_s:
                        self.watch(peer).expect(now - self._quarter_s)

    def _is_moot(self, rank: Rank, silence_s: float) -> bool:
        """Whether to stop expecting anything of a rank that no request waits for."""
        if not _is_live(rank):
            return True
        # Without canaries, only traffic can show that it works again.
        is_resting = rank.is_hung and silence_s < _TIMEOUTS_WITHOUT_TRAFFIC * self._hang_timeout_s
        return not (takes_canaries(rank.worker) or is_resting)

    async def _send_canary(self, rank: Rank, watch: _Watch) -> None:
        if await passes_canary(self._connections, rank, self._credentials, self._hang_timeout_s):
            self.findings["trial_answered"] += 1
            rank.progress.progressed(time.monotonic())
        else:
            await asyncio.sleep(self._quarter_s)
        watch.canary = None

    def _settle_replies(self, rank: Rank, now: float) -> None:
        progress, silence_s = rank.progress, rank.progress.silence_s(now)
        if rank.is_hung and rank.worker.is_dead:
            for reply in (*progress.waiting, *progress.streaming):
                reply.response.fail(SilenceError("its engine has died"))
            return
        for reply in progress.streaming:
            if reply.response.is_awaited and now - reply.heard_at > self._stall_timeout_s:
                self.findings["stalled_stream"] += 1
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
                self.findings["lease_lapsing"] += 1
                reply.response.fail(LeaseLapsingError(f"{cause}, so prefill may free the request's KV"))
            elif rank.is_hung and reply.can_move():
                reply.response.fail(MovedError(cause))
            elif rank.is_hung and waited_s > self._stall_timeout_s:
                reply.response.fail(SilenceError(cause))

    def _settle_pushes(self, now: float) -> None:
        for reply, sender in list(self.pushes.items()):
            # Nothing would tell us of the death of a worker that has been removed.
            is_unwatched = not _is_live(sender) and now > reply.heard_at + self._quarter_s
            if not _may_lack_kv(reply, now):
                del self.pushes[reply]
            elif is_unwatched or not sender.worker.healthy or (sender.is_hung and reply.can_move()):
                reply.response.fail(SenderLostError("it went down before decode had the KV"))


def _is_live(rank: Rank) -> bool:
    return rank.worker.healthy and rank in rank.worker.ranks


def _may_lack_kv(reply: OpenReply, at: float) -> bool:
    """Of a decode leg without output. Only a stream has its status by then."""
    return bool(reply.response.status) or at < reply.heard_at + _TRANSFER_LASTS_S
