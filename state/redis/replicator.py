"""Keeps one rank and its copy in Redis in step: it writes while it holds the lease, and otherwise polls."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress

from kvrouter.events.reasons import ResetReason
from kvrouter.events.stream import KnownBatch, OrderedStream
from kvrouter.events.time_slicer import wait_at_most
from kvrouter.state.questions import replica_of
from kvrouter.state.rank import RankState
from kvrouter.state.reasons import RestoreOutcome, StoreProblem
from kvrouter.state.redis.archive import ArchiveView, Head, KeysLostError, LeaseLostError, RankArchive
from kvrouter.state.redis.context import HintKind, StoreContext
from kvrouter.state.redis.exports import EvictionExports
from kvrouter.state.redis.lease_policy import LeaseAction, LocalCopy, decide
from kvrouter.state.redis.link import StoreError, StoreFullError
from kvrouter.state.redis.loader import RankLoader
from kvrouter.state.redis.pressure import RECENT_S
from kvrouter.state.redis.writer import RankWriter
from kvrouter.state.store import RankId, StoredRank

log = logging.getLogger(__name__)

_POLL_EVERY_S = 0.5
# In a large fleet, a rank whose copy is in order rests between polls, for longer the more ranks there are.
_REST_PER_RANK_S = 0.03
_LONGEST_REST_S = 5.0
_HOLDERS_LONGEST_REST_S = 1.5  # Its poll renews the lease.
_FLUSH_EVERY_S = 0.1
_STALLED_AFTER_S = 2.0
_CLOSE_TIMEOUT_S = 1.0
# When a copy is worth loading again, by the outcome of the last try. After any other, it never is.
_RELOAD_AGAIN_S = {
    RestoreOutcome.RESTORED: 0.0,
    RestoreOutcome.STORE_DOWN: 0.0,
    RestoreOutcome.KEPT_CHANGING: 0.0,
    RestoreOutcome.TOO_OLD: 5.0,
}


class RankReplicator:
    def __init__(
        self,
        context: StoreContext,
        rank_id: RankId,
        state: RankState,
        stream: OrderedStream,
        identity: Callable[[], str],
    ) -> None:
        self._context = context
        self._rank_id = rank_id
        self._stream = stream
        self._archive = archive = RankArchive(context.link, context.prefix, rank_id, context.replica)
        self._writer = RankWriter(archive, state, stream, context.slicer, identity)
        self._loader = RankLoader(context, rank_id, archive, state, stream, identity)
        self._wake = asyncio.Event()
        self._view = ArchiveView()
        self._poll_at = 0.0
        self._trusts_holder = False
        self._last_at_poll: tuple[float, int | None] = (0.0, None)
        self._holder_moved_at = 0.0
        self._behind_since: float | None = None
        self._identity = identity
        self._failed_reload: tuple[str, bool] | None = None
        self._reload_again_at = 0.0
        self._exports = EvictionExports(state.ages.tallies)
        self._was_alone = False
        self._saw_copy = False
        self._lost_at = -math.inf

    # Status

    @property
    def _head(self) -> Head | None:
        return self._writer.head or self._view.head

    @property
    def is_missing(self) -> bool:
        """Redis has no usable copy of blocks that we hold."""
        return self._head is None and self._stream.sequence.last is not None and self._stream.status.linked

    @property
    def lag_seconds(self) -> float:
        """A rank whose engine is gone is not written, and so does not count as behind."""
        if self._behind_since is None or self._trusts_holder or not self._stream.status.linked:
            return 0.0
        return time.monotonic() - self._behind_since

    def status(self) -> StoredRank:
        head, lease = self._head, self._view.lease
        holder = self._context.replica if self._writer.head else lease.replica if lease else None
        is_theirs = holder not in (None, self._context.replica)
        return StoredRank(
            lease_holder=replica_of(holder) if holder and not self._archive.error else None,
            stored_seq=head.seq if head else None,
            lag_seconds=self.lag_seconds,
            stored_bytes=head.part_bytes + head.entry_bytes if head else 0,
            checkpoints=self._writer.checkpoints,
            restores=dict(self._loader.outcomes),
            is_other_worker=is_theirs and head is not None and head.identity != self._identity(),
            started_cold=None if self._stream.sequence.since == 0 else self._loader.started_cold,
        )

    # Called by the stream

    def batches_applied(self, batches: list[KnownBatch]) -> None:
        self._writer.batches_applied(batches)
        if self._behind_since is None:
            self._behind_since = time.monotonic()
        if self._writer.has_pending:
            self._wake.set()

    def cleared(self, reason: ResetReason) -> None:
        if reason == ResetReason.RESTART:
            self._loader.mark_stale(self._writer.last_generation)
        # Other replicas may still have the blocks, so we must compete for the lease again.
        self._step_down()
        self._export_if_alone()
        self._exports.forget()
        self.poll_now()

    async def recover(self, needed: int | None, known_batch: KnownBatch | None) -> bool:
        if self._archive.lease_id is not None and self._stream.sequence.last is not None:
            if not self._context.has_peers():
                return False  # The stored copy is our own.
            await self._hand_over()
        if await self._loader.recover(needed, known_batch) != RestoreOutcome.RESTORED:
            return False
        self._step_down()
        self._behind_since = None
        self._exports.collect(self._stream.sequence.last)
        return True

    # Called by the store

    def poll_now(self) -> None:
        self._poll_at = 0.0
        self._wake.set()

    def found_unreadable(self, generation: str) -> None:
        if self._writer.head and self._writer.head.generation == generation:
            self._writer.stop()
            self.poll_now()

    async def run(self) -> None:
        try:
            while True:
                await self._guarded_step()
                await wait_at_most(self._wake, max(0.0, self._poll_at - time.monotonic()))
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await self._hand_over(flush=True)
            self._step_down()

    async def _guarded_step(self) -> None:
        self._wake.clear()
        try:
            await self._step()
        except KeysLostError:
            await self._keys_lost()
        except LeaseLostError:
            self._step_down()
        except StoreError as error:
            self._context.failed(error)
            self._step_down()
            self._export_if_alone()
            self._saw_copy = False  # A server that comes back empty has evicted nothing.
            if isinstance(error, StoreFullError):
                await self._make_room()
        except Exception:
            log.exception("storing a rank failed", extra=self._rank_id._asdict())
            self._context.report(StoreProblem.INTERNAL_ERROR, self._rank_id)
            self._step_down()

    async def _keys_lost(self) -> None:
        """One loss may be an emptied Redis. A second is eviction, and a rewrite would evict others."""
        self._step_down()
        now, before = time.monotonic(), self._lost_at
        self._lost_at, self._saw_copy = now, False
        if now < before + RECENT_S or self._context.pressure.is_recent(now):
            self._context.note_memory_shortage(StoreProblem.EVICTED)
            self._export_if_alone()
            await self._make_room()
        else:
            self.poll_now()

    async def _make_room(self) -> None:
        if self._view.problem != StoreProblem.NEWER_RECORD:
            with suppress(StoreError):
                await self._archive.discard()

    async def _step(self) -> None:
        writer = self._writer
        if time.monotonic() >= self._poll_at:
            await self._poll()
        if self._archive.lease_id is None:
            return
        if not self._stream.status.linked:
            await self._hand_over(flush=True)  # Another replica may still get the engine's events.
            return
        began_at, was_busy = time.monotonic(), writer.has_pending
        await writer.flush()
        is_my_turn = not self._context.checkpointing.locked() and self._stream.is_settled
        if is_my_turn and writer.is_due_for_checkpoint:
            async with self._context.checkpointing:
                await writer.checkpoint()
        self._note_written()
        if writer.head is not None:
            self._behind_since = began_at if writer.has_pending else None
        if was_busy:
            await asyncio.sleep(_until_next(_FLUSH_EVERY_S))  # Let batches gather.

    async def _poll(self) -> None:
        self._poll_at = time.monotonic() + _POLL_EVERY_S / 2 + _until_next(_POLL_EVERY_S / 2)
        has_rested, self._trusts_holder = self._trusts_holder, False
        before, expected = self._view, self._writer.head
        view = self._view = await self._archive.poll()
        now, last = time.monotonic(), self._stream.sequence.last
        if view.problem and view.problem != before.problem:
            self._context.report(view.problem, self._rank_id)
        is_ours = view.lease is not None and view.lease.id == self._archive.lease_id
        had_copy = self._saw_copy or expected is not None
        self._saw_copy = view.head is not None or view.problem == StoreProblem.NEWER_RECORD
        if (had_copy and not self._saw_copy) or (self._archive.lease_id and view.lease is None):
            raise KeysLostError
        self._was_alone = not self._context.has_peers()
        self._assign_evictions(None if is_ours else view.head)
        # A holder with nothing to write is not stalled, or it would lose its lease after each idle period.
        has_moved = view.lease != before.lease or _seq_of(view) == _or_lowest(last)
        if has_moved or has_rested:
            self._holder_moved_at = now
        if is_ours:
            if view.head != expected:
                self._writer.stop()
            elif expected is not None:
                self._rest(_HOLDERS_LONGEST_REST_S)
            return
        if self._archive.lease_id is not None:
            self._context.report(StoreProblem.LEASE_LOST, self._rank_id)
            self._step_down()

        (polled_at, last_before), self._last_at_poll = self._last_at_poll, (now, last)
        stored_seq = _seq_of(view)
        if last is None or stored_seq >= last:
            self._behind_since = None
        elif last_before is not None and stored_seq >= last_before:
            self._behind_since = polled_at
        is_stuck = last == last_before and _seq_of(before) > (-1 if last is None else last)
        await self._claim(is_stuck)
        keeps_up = has_moved and _or_lowest(last_before) <= stored_seq <= _or_lowest(last)
        if keeps_up and view.lease and view.head and view.head.since == self._stream.sequence.since:
            self._trusts_holder = self._rest(_LONGEST_REST_S)

    def _rest(self, longest_s: float) -> bool:
        """Put the next poll off, unless the fleet is small or a poll has been asked for."""
        rest_s = min(longest_s, _REST_PER_RANK_S * len(self._context.ranks))
        if rest_s < 2 * _POLL_EVERY_S or not self._poll_at:
            return False
        # At random, so that the ranks do not all poll in one turn of the loop.
        rest_s = random.uniform(rest_s / 2, rest_s)
        self._poll_at = (time.monotonic() + rest_s) // _FLUSH_EVERY_S * _FLUSH_EVERY_S
        return True

    def _assign_evictions(self, foreign: Head | None) -> None:
        """`foreign` is the stored head, unless we are writing it."""
        self._exports.collect(self._stream.sequence.last)
        if foreign and foreign.seq is not None and self._loader.same_incarnation(foreign) is not False:
            self._exports.found_stored(foreign.seq)

    def _note_written(self) -> None:
        if (head := self._writer.head) and head.seq is not None:
            self._exports.we_wrote(head.seq)

    def _export_if_alone(self) -> None:
        if self._was_alone:
            self._exports.collect(self._stream.sequence.last)
            self._exports.claim()

    async def _claim(self, is_stuck: bool) -> None:
        action = self._next_action(self._view, is_stuck)
        if action is LeaseAction.RELOAD and (head := self._view.head) is not None:
            async with self._stream.lock:
                last = self._stream.sequence.last
                outcome = await self._loader.recover(last, None)
                self._failed_reload = head.generation, last is None
                self._reload_again_at = time.monotonic() + _RELOAD_AGAIN_S.get(outcome, math.inf)
        elif action is LeaseAction.WRITE:
            async with self._context.checkpointing:
                self._view = await self._archive.poll()  # We may have waited long for our turn.
                if self._next_action(self._view, is_stuck) is LeaseAction.WRITE:
                    await self._archive.acquire(self._view.lease, self._stream.sequence.since)
                    # The previous holder may have written until just now.
                    latest = await self._archive.poll() if self._view.lease else self._view
                    self._assign_evictions(latest.head)
                    await self._writer.checkpoint()
            self.poll_now()

    def _next_action(self, view: ArchiveView, is_stuck: bool) -> LeaseAction:
        stream, head = self._stream, view.head
        if not (
            stream.is_settled and stream.restart_detector.is_probed and self._context.registry.has_merged
        ):
            return LeaseAction.WAIT
        now, last = time.monotonic(), stream.sequence.last
        if head is None and self._context.pressure.is_paused(now):
            return LeaseAction.WAIT
        # A copy that was unproven while we had no batch is worth another try once we have one.
        has_failed = head is not None and self._failed_reload == (head.generation, last is None)
        local = LocalCopy(
            replica=self._context.replica,
            last=last,
            since=stream.sequence.since,
            same_incarnation=self._loader.same_incarnation(head) if head else None,
            can_load=not has_failed or now >= self._reload_again_at,
            is_stuck=is_stuck,
            holder_is_stalled=now > self._holder_moved_at + _STALLED_AFTER_S,
            is_other_worker=head is not None and head.identity != self._identity(),
        )
        return decide(view, local)

    def _step_down(self) -> None:
        self._note_written()
        self._writer.stop()
        self._archive.lease_id = None

    async def _hand_over(self, flush: bool = False) -> None:
        """Give up the lease now, so that another replica need not wait for it to run out."""
        with suppress(StoreError, LeaseLostError):
            if flush:
                await self._writer.flush()
        self._note_written()
        self._writer.stop()
        with suppress(StoreError):
            await self._archive.release()
            self._context.hint((HintKind.LEASE_FREE, self._rank_id, ""))


def _seq_of(view: ArchiveView) -> float:
    return _or_lowest(view.head.seq if view.head else None)


def _or_lowest(seq: int | None) -> float:
    return -math.inf if seq is None else seq


def _until_next(period_s: float) -> float:
    """All ranks wake at the same multiples of the period, so that their calls share a round trip."""
    return period_s - time.monotonic() % period_s
