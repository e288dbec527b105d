"""One request's sequences on their rank, from submission to release."""

import asyncio
from collections.abc import AsyncGenerator

from kvrouter.simulator.handoff.channel import TransferError
from kvrouter.simulator.handoff.connector import Connector, Leg
from kvrouter.simulator.http.body import Json


class Generation:
    """Runs one leg per sequence, and owns them until `close`."""

    def __init__(self, connector: Connector, legs: list[Leg]) -> None:
        self._connector = connector
        self._legs = legs
        self._rank = legs[0].request.rank

    @property
    def handoff(self) -> Json | None:
        """With several choices, this is the last one's only."""
        return self._legs[-1].reply_params

    async def tokens(self) -> AsyncGenerator[tuple[int, int], None]:
        """Run the sequences, and yield the choice index and position of each generated token."""
        await self._hand_off()
        sequences = [leg.request.sequence for leg in self._legs]
        progress = asyncio.Event()
        for sequence in sequences:
            self._rank.watch(sequence, progress)
        seen = [0] * len(sequences)
        while True:
            for index, sequence in enumerate(sequences):
                while seen[index] < sequence.generated:
                    if seen[index] + 1 == sequence.max_tokens:
                        self._legs[index].finish()
                    yield index, seen[index]
                    seen[index] += 1
            if seen == [sequence.max_tokens for sequence in sequences]:
                return
            await progress.wait()
            progress.clear()

    def close(self) -> None:
        for leg in self._legs:
            leg.close()

    async def _hand_off(self) -> None:
        try:
            for leg in self._legs:
                await leg.prepare()
            if len(self._legs) == 1:
                await self._legs[0].run()
            else:
                await self._run_together()
        except TransferError:
            self._connector.failed[self._rank.index] += 1
            raise

    async def _run_together(self) -> None:
        runs = [asyncio.create_task(leg.run()) for leg in self._legs]
        try:
            await asyncio.gather(*runs)
        finally:
            for run in runs:
                run.cancel()
