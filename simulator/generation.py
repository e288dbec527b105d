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
        self, process: Process, rank: Rank, sequences: list[Sequence], remote: RemoteBlocks | None, name: str
    ) -> None:
        self._rank = rank
        self._sequences = sequences
        self._connector = process.connector
        self._remote = remote
        self._time_scale = process.config.time_scale
        self._progress = asyncio.Event()
        self._claims: dict[Sequence, Claim] = {}
        self._leased: set[Sequence] = set()
        self._name = name
        # With several choices, this names the last lease only.
        self.handoff: dict[str, Any] | None = None

    async def tokens(self) -> AsyncIterator[tuple[int, int]]:
        """Run the sequences, and yield the choice index and position of each generated token."""
        try:
            await self._submit()
            seen = [0] * len(self._sequences)
            while seen != [sequence.max_tokens for sequence in self._sequences]:
                await self._progress.wait()
                self._progress.clear()
                for index, sequence in enumerate(self._sequences):
                    while seen[index] < sequence.generated:
                        yield index, seen[index]
                        seen[index] += 1
                    await self._move_kv(sequence)
        except TransferError:
            self._connector.failed[self._rank.index] += 1
            raise

    def close(self) -> None:
        for claim in self._claims.values():
            self._connector.finish(claim)
        self._claims.clear()
        for sequence in self._sequences:
            if sequence not in self._leased:
                self._rank.remove(sequence)

    async def _submit(self) -> None:
        if self._remote:
            for sequence in self._sequences:
                sequence.awaits_remote_kv = True
                self._claims[sequence] = await self._connector.claim(self._remote)
        for sequence in self._sequences:
            self._rank.submit(sequence, self._progress)

    async def _move_kv(self, sequence: Sequence) -> None:
        if sequence in self._claims and sequence.blocks:
            await self._fetch(sequence)
        elif sequence.keeps_blocks and sequence.finished and sequence not in self._leased:
            self._leased.add(sequence)
            self.handoff = self._connector.lease(self._rank, sequence, self._name)

    async def _fetch(self, sequence: Sequence) -> None:
        await asyncio.sleep(transfer_seconds(sequence.uncomputed) * self._time_scale)
        intact = await self._claims[sequence].read(sequence)
        self._connector.finish(self._claims.pop(sequence))
        self._rank.receive(sequence, intact=intact)
