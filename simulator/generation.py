"""One request's sequences on their rank, from submission to release."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from simulator.core.sequence import Sequence
from simulator.core.timing import transfer_seconds
from simulator.nixl import Claim, RemoteBlocks, TransferError
from simulator.process import Process
from simulator.rank import Rank


class Generation:
    """Owns its sequences' blocks and claims until `close`, apart from those that it has leased out."""

    def __init__(
        self, process: Process, rank: Rank, sequences: list[Sequence], remote: RemoteBlocks | None
    ) -> None:
        self._rank = rank
        self._sequences = sequences
        self._connector = process.connector
        self._remote = remote
        self._time_scale = process.config.time_scale
        self._progress = asyncio.Event()
        self._claims: dict[Sequence, Claim] = {}
        self._leased = False

    async def tokens(self) -> AsyncIterator[tuple[int, int]]:
        """Run the sequences, and yield the choice index and position of each generated token."""
        try:
            await self._submit()
            seen = [0] * len(self._sequences)
            while seen != [sequence.max_tokens for sequence in self._sequences]:
                await self._progress.wait()
                self._progress.clear()
                for index, sequence in enumerate(self._sequences):
                    if sequence in self._claims and sequence.blocks:
                        await self._fetch(sequence)
                    while seen[index] < sequence.generated:
                        yield index, seen[index]
                        seen[index] += 1
        except TransferError:
            self._connector.failed[self._rank.index] += 1
            raise

    def hand_off(self, request_id: str) -> dict[str, Any] | None:
        """Lease out the blocks that were kept for a decode engine. The result names one lease only."""
        if not self._sequences[0].keeps_blocks:
            return None
        self._leased = True
        leases = [self._connector.lease(self._rank, sequence, request_id) for sequence in self._sequences]
        return leases[-1]

    def close(self) -> None:
        for claim in self._claims.values():
            self._connector.finish(claim)
        self._claims.clear()
        if not self._leased:
            for sequence in self._sequences:
                self._rank.remove(sequence)

    async def _submit(self) -> None:
        if self._remote:
            for sequence in self._sequences:
                sequence.awaits_remote_kv = True
                self._claims[sequence] = await self._connector.claim(self._remote)
        for sequence in self._sequences:
            self._rank.submit(sequence, self._progress)

    async def _fetch(self, sequence: Sequence) -> None:
        await asyncio.sleep(transfer_seconds(sequence.uncomputed) * self._time_scale)
        intact = await self._claims[sequence].read(sequence)
        self._connector.finish(self._claims.pop(sequence))
        self._rank.receive(sequence, intact=intact)
