"""Restores a rank from its stored copy, given proof that the engine has not restarted since."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable

from kvrouter.events.sequence import SequenceTracker
from kvrouter.events.stream import KnownBatch, OrderedStream
from kvrouter.state.rank import RankState
from kvrouter.state.reasons import RestoreOutcome
from kvrouter.state.redis.archive import Head, RankArchive
from kvrouter.state.redis.context import StoreContext
from kvrouter.state.redis.link import StoreError
from kvrouter.state.redis.records import RecordError
from kvrouter.state.redis.restore import rebuild
from kvrouter.state.store import RankId

log = logging.getLogger(__name__)

_TRAIL_TIMEOUT_S = 1.5
_START_TIMEOUT_S = 3.0
_POLL_EVERY_S = 0.02
_TRIES = 3


class _RefusedError(Exception):
    def __init__(self, outcome: RestoreOutcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


class RankLoader:
    def __init__(
        self,
        context: StoreContext,
        rank_id: RankId,
        archive: RankArchive,
        state: RankState,
        stream: OrderedStream,
        identity: Callable[[], str],
    ) -> None:
        self.outcomes: Counter[RestoreOutcome] = Counter()
        self.started_cold: RestoreOutcome | None = None
        self._context = context
        self._rank_id = rank_id
        self._archive = archive
        self._state = state
        self._stream = stream
        self._identity = identity
        self._stale_generation: str | None = None

    def same_incarnation(self, head: Head, known_batch: KnownBatch | None = None) -> bool | None:
        """Judged without asking the engine, and None without evidence. A single mismatch means False."""
        if head.identity != self._identity() or head.generation == self._stale_generation:
            return False
        ours = None if head.seq is None else self._stream.sequence.digest_at(head.seq)
        if known_batch and known_batch[0] == head.seq:
            ours = known_batch[1]
        pairs = [(head.start_time, self._stream.restart_detector.start_time), (head.digest, ours)]
        evidence = [stored == own for stored, own in pairs if stored is not None and own is not None]
        return all(evidence) if evidence else None

    def mark_stale(self, generation: str | None) -> None:
        """Never load this generation: it predates a restart of the engine."""
        self._stale_generation = generation or self._stale_generation

    async def recover(self, needed: int | None, known_batch: KnownBatch | None) -> RestoreOutcome:
        """Try to load a copy that reaches batch `needed`. The caller holds the stream's lock."""
        is_start = not self._stream.status.joined
        try:
            await self._wait_for_evidence()
            outcome = await self._attempt(needed, known_batch)
        except StoreError:
            outcome = RestoreOutcome.STORE_DOWN
        except RecordError as error:
            outcome = RestoreOutcome(error.problem)
        except _RefusedError as error:
            outcome = error.outcome
        self.outcomes[outcome] += 1
        if outcome == RestoreOutcome.RESTORED or is_start:
            self.started_cold = (
                None
                if outcome
                in (RestoreOutcome.RESTORED, RestoreOutcome.NOTHING_STORED, RestoreOutcome.OTHER_INCARNATION)
                else outcome
            )
        if self.outcomes[outcome].bit_count() == 1:  # At powers of two, so as not to flood the log.
            facts = {**self._rank_id._asdict(), "outcome": outcome, "blocks": len(self._state.index.blocks)}
            log.info("looked for a rank's blocks in Redis", extra=facts)
        return outcome

    async def _wait_for_evidence(self) -> None:
        """Wait for the health probe's start time and the registry's identity, which the proof compares."""
        context, deadline = self._context, time.monotonic() + _START_TIMEOUT_S
        while not self._archive.error and time.monotonic() < deadline:
            awaits_registry = not (context.registry.has_merged or context.link.error_at(context.registry_key))
            if self._stream.restart_detector.is_probed and not awaits_registry:
                return
            await asyncio.sleep(_POLL_EVERY_S / 4)

    async def _attempt(self, needed: int | None, known_batch: KnownBatch | None) -> RestoreOutcome:
        for _ in range(_TRIES):
            head = await self._head_reaching(needed, known_batch)
            try:
                await self._load(head, known_batch)
            except RecordError as error:
                now_stored = (await self._archive.poll()).head
                if now_stored is None or now_stored.generation == head.generation:
                    self._context.report(error.problem, self._rank_id, head.generation)
                    raise
            else:
                return RestoreOutcome.RESTORED
        return RestoreOutcome.KEPT_CHANGING

    async def _head_reaching(self, needed: int | None, known_batch: KnownBatch | None) -> Head:
        """The stored copy trails the live stream, so wait a little for whoever writes it."""
        deadline = time.monotonic() + _TRAIL_TIMEOUT_S
        while True:
            view = await self._archive.poll()
            head, outcome = view.head, RestoreOutcome(view.problem or RestoreOutcome.NOTHING_STORED)
            if head is not None and head.seq is not None:
                same_incarnation = self.same_incarnation(head, known_batch)
                # Without other proof, the copy must include the known batch, so that the digests compare.
                goal = known_batch[0] if known_batch and same_incarnation is None else needed or 0
                if same_incarnation is not False and head.seq >= goal:
                    return head
                outcome = (
                    RestoreOutcome.OTHER_INCARNATION if same_incarnation is False else RestoreOutcome.TOO_OLD
                )
            is_held = view.lease is not None and view.lease.replica != self._archive.replica
            if needed is None or not (is_held or self._context.has_peers()) or time.monotonic() > deadline:
                raise _RefusedError(outcome)
            await asyncio.sleep(_POLL_EVERY_S)

    async def _load(self, head: Head, known_batch: KnownBatch | None) -> None:
        stream, slicer = self._stream, self._context.slicer
        replay_agrees = None
        if not self.same_incarnation(head, known_batch) and head.seq is not None and head.digest is not None:
            replay_agrees = await stream.replay_agrees(head.seq, head.digest)
        own = stream.sequence
        known_batches = [known_batch] if known_batch else []
        if own.last is not None and not stream.restart_detector.is_unverified:
            known_batches.append((own.last, own.digests[-1]))
        if replay_agrees is False or not known_batches:
            self._require_proof(head, [replay_agrees, self.same_incarnation(head)])

        restored, sequence = RankState(self._state.dialect), SequenceTracker()
        try:
            await slicer.run(rebuild(head, *await self._archive.read(head), restored, sequence))
            stored = [(sequence.digest_at(seq), digest) for seq, digest in known_batches]
            evidence = [found == digest for found, digest in stored if found is not None]
            # The engine may have restarted while we loaded, so ask again.
            if stream.restart_detector.pending_reset:
                raise _RefusedError(RestoreOutcome.KEPT_CHANGING)
            self._require_proof(head, [replay_agrees, self.same_incarnation(head), *evidence])
        except (RecordError, _RefusedError):
            await slicer.run(restored.reset(new_incarnation=True))
            raise
        stream.sequence = sequence
        stream.restart_detector.restored()
        await slicer.run(self._state.restore_from(restored))

    def _require_proof(self, head: Head, evidence: list[bool | None]) -> None:
        if False in evidence:
            self._stale_generation = head.generation
            raise _RefusedError(RestoreOutcome.OTHER_INCARNATION)
        if True not in evidence:
            raise _RefusedError(RestoreOutcome.UNPROVEN)
