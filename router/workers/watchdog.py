"""Finds ranks that pass their health check but do no work, and streams that have stalled.

Output, KV events and the engine's counters all show progress. When there is none, a one-token request
tells a hang from a long generation that is not streamed.
"""

import asyncio
import logging
import time
from collections import Counter

from events.pacing import end_tasks
from router.config.settings import Settings
from router.proxy.connection import Response
from router.proxy.errors import SenderLostError, SilenceError
from router.proxy.headers import bearer
from router.proxy.pool import Pool
from router.workers.fleet import Fleet
from router.workers.pulse import Pulse
from router.workers.trial import passes_trial, takes_trials
from router.workers.worker import Rank

log = logging.getLogger(__name__)

_LOOKS_PER_TIMEOUT = 40
_TRIAL_AFTER_SHARE = 0.25
_PREFILL_MARGIN = 2
_TIMEOUTS_WITHOUT_TRAFFIC = 6
# An unstreamed reply shows nothing of its transfer, which is long over by then.
_PUSH_LASTS_S = 30.0


class Watchdog:
    def __init__(self, fleet: Fleet, pool: Pool, settings: Settings) -> None:
        self.findings: Counter[str] = Counter()
        self.pushes: dict[Response, tuple[Rank, float]] = {}
        """Decode legs that wait for a prefill rank to send, and since when."""
        self._fleet = fleet
        self._pool = pool
        self._credentials = bearer(settings.worker_key)
        self._hang_timeout_s = settings.hang_timeout
        self._stall_timeout_s = settings.stall_timeout
        self._pulses: dict[Rank, Pulse] = {}
        self._trials: dict[Rank, asyncio.Task[None]] = {}
        self._hung: set[Rank] = set()
        self._task = asyncio.create_task(self._keep_watch())

    def pulse_of(self, rank: Rank) -> Pulse:
        if rank not in self._pulses:
            self._pulses[rank] = Pulse()
        return self._pulses[rank]

    def await_push(self, response: Response, sender: Rank) -> None:
        now = time.monotonic()
        self.pushes[response] = sender, now
        self.pulse_of(sender).expect(now)

    async def close(self) -> None:
        await end_tasks(self._task, *self._trials.values())

    async def _keep_watch(self) -> None:
        period_s = min(self._hang_timeout_s, self._stall_timeout_s) / _LOOKS_PER_TIMEOUT
        while True:
            due_at = time.monotonic() + period_s
            await asyncio.sleep(period_s)
            now = time.monotonic()
            try:
                for rank, pulse in list(self._pulses.items()):
                    pulse.excuse(max(0.0, now - due_at), now)
                    self._look(rank, pulse, now)
                self._look_at_pushes(now)
            except Exception:
                log.exception("watching for hangs failed")

    def _look(self, rank: Rank, pulse: Pulse, now: float) -> None:
        batches = rank.subscriber.status.batches if rank.subscriber else 0
        pulse.take_signs((rank.work_done, batches), now)
        for response in pulse.flowing:
            if response.is_awaited and now - response.heard_at > self._stall_timeout_s:
                self.findings["stalled_stream"] += 1
                response.fail(SilenceError(f"its stream was silent for {self._stall_timeout_s:g} s"))
        if pulse.silent_since is None or (pulse.is_idle and self._is_moot(rank, now - pulse.silent_since)):
            self._forget(rank)
            return
        silence_s = now - pulse.silent_since
        is_trial_due = silence_s > _TRIAL_AFTER_SHARE * self._hang_timeout_s and rank not in self._trials
        if is_trial_due and takes_trials(rank):
            self._trials[rank] = asyncio.create_task(self._try(rank, pulse))
        is_hung = silence_s > self._hang_timeout_s and (
            rank in self._hung or silence_s > _PREFILL_MARGIN * max(pulse.waiting.values(), default=0)
        )
        self._set_hung(rank, is_hung)
        if is_hung:
            for response in (*pulse.waiting, *pulse.flowing):
                response.fail(SilenceError(f"it made no progress for {silence_s:.0f} s"))

    def _look_at_pushes(self, now: float) -> None:
        for response, (sender, since) in list(self.pushes.items()):
            if not response.status and now > since + _PUSH_LASTS_S:
                del self.pushes[response]
            elif sender.worker.is_hung or not sender.worker.healthy:
                response.fail(SenderLostError("it went down before decode had the KV"))

    def _is_moot(self, rank: Rank, silence_s: float) -> bool:
        """Whether to stop watching a silent rank that no request waits for."""
        if not rank.worker.healthy or rank not in rank.worker.ranks:
            return True
        # Without trials, only traffic can show that it works again.
        is_resting = rank in self._hung and silence_s < _TIMEOUTS_WITHOUT_TRAFFIC * self._hang_timeout_s
        return not (takes_trials(rank) or is_resting)

    def _forget(self, rank: Rank) -> None:
        del self._pulses[rank]
        self._set_hung(rank, False)
        if trial := self._trials.pop(rank, None):
            trial.cancel()

    def _set_hung(self, rank: Rank, is_hung: bool) -> None:
        if is_hung == (rank in self._hung):
            return
        self._hung ^= {rank}
        if is_hung:
            self.findings["hung_rank"] += 1
        number = next((each.number for each in rank.worker.ranks if each in self._hung), None)
        advice = "restart the engine, or raise --hang-timeout if its steps or KV transfers are that slow"
        finding = f"rank {number} made no progress for {self._hang_timeout_s:g} s; {advice}"
        self._fleet.set_hung(rank.worker, None if number is None else finding)

    async def _try(self, rank: Rank, pulse: Pulse) -> None:
        if await passes_trial(self._pool, rank, self._credentials, self._hang_timeout_s):
            self.findings["trial_answered"] += 1
            pulse.progressed(time.monotonic())
        else:
            await asyncio.sleep(_TRIAL_AFTER_SHARE * self._hang_timeout_s)
        del self._trials[rank]
