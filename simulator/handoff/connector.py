"""The base classes of every KV connector. Used as they are, they give an unsplit engine."""

import asyncio
import uuid
import zlib
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.faults import Faults
from kvrouter.simulator.handoff.channel import SideChannel, TransferError
from kvrouter.simulator.http.body import Body, Json
from kvrouter.simulator.rank import Rank


@dataclass(frozen=True, slots=True)
class CoreRequest:
    """One sequence of an HTTP request, as the engine core gets it. `index` is its choice's index."""

    body: Body
    request_id: str
    rank: Rank
    sequence: Sequence
    index: int

    @property
    def params(self) -> Json:
        return self.body.kv_transfer_params or {}


class Connector:
    """An engine's hand-off state, from one start to the next stop."""

    def __init__(
        self, config: EngineConfig, faults: Faults, ports: dict[str, int], crash: Callable[[str], None]
    ) -> None:
        self.config = config
        self.faults = faults
        self.channel = SideChannel(config.host, ports)
        self.expired: Counter[int] = Counter()
        self.failed: Counter[int] = Counter()
        self.late_notifications: Counter[int] = Counter()
        self.reservations: set[Leg] = set()
        identity = uuid.uuid4()
        suffixes = [f"_dp{rank}" for rank in range(config.ranks)] if config.ranks > 1 else [""]
        self.engine_ids = [f"{identity}{suffix}" for suffix in suffixes]
        self._crash = crash
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def stranded(self) -> int:
        """How many leases, reservations and unread chunks are held for a peer."""
        return len(self.reservations)

    def spec_keys(self) -> dict[str, object]:
        """What a router must be told besides the engine's URL."""
        return {}

    async def start(self) -> None:
        """Open the listeners."""

    def check(self, body: Body) -> None:
        """Refuse a request that the protocol rules out."""

    def rank_for(self, body: Body) -> int | None:
        """The rank of a request that is not pinned, if the protocol decides it."""
        return None

    def leg(self, request: CoreRequest) -> "Leg":
        return Leg(self, request)

    async def decline(self, params: Json, request_id: str) -> None:
        """Tell the prefill engine that the blocks of a refused request will not be read."""

    def crash(self, reason: str) -> None:
        """End the engine, as an exception in a real scheduler does."""
        if self.channel.alive:
            self._crash(reason)

    def log(self, line: str) -> None:
        if self.config.log_file:
            with self.config.log_file.open("a", encoding="utf-8") as file:
                print(line, file=file)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run work that outlives its request, but not the engine."""
        if not self.channel.alive:
            work.close()
            return
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def halt(self) -> None:
        self.channel.halt()
        for task in self._tasks:
            task.cancel()

    async def wait_halted(self) -> None:
        """Call this only after every request has ended, since a request can start more tasks."""
        await self.channel.wait_halted()
        if self._tasks:
            await asyncio.wait(self._tasks)

    @asynccontextmanager
    async def waiting_for(self, what: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.config.peer_timeout):
                yield
        except TimeoutError:
            raise TransferError(f"timed out waiting for {what}") from None


class Leg:
    """One sequence's part in a hand-off. It frees the sequence's blocks, unless the connector took them."""

    def __init__(self, connector: Connector, request: CoreRequest) -> None:
        self.request = request
        self.reply_params: Json | None = None
        # If set, usage reports these in place of this engine's own cache hit.
        self.cached_tokens: int | None = None
        self.cached_by_tier: dict[str, int] | None = None
        self._connector = connector
        self._connector_owns_blocks = False
        self._progress = asyncio.Event()

    async def prepare(self) -> None:
        """Runs for every leg of the request before any of them is queued."""

    async def run(self) -> None:
        """Queue the sequence, and return once its tokens may go to the client."""
        self.request.rank.submit(self.request.sequence, self._progress)

    def finish(self) -> None:
        """The sequence's last token is about to go to the client."""

    def close(self) -> None:
        self._connector.reservations.discard(self)
        if not self._connector_owns_blocks:
            self.request.rank.remove(self.request.sequence)

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._progress.wait()
            self._progress.clear()

    async def _prefill(self, *, keep_blocks: bool) -> None:
        sequence = self.request.sequence
        sequence.keeps_blocks = keep_blocks
        self.request.rank.submit(sequence, self._progress)
        await self._wait_until(lambda: sequence.finished)

    async def _reserve(self) -> None:
        """Queue the sequence, and wait until it has room for its remote KV."""
        sequence = self.request.sequence
        sequence.awaits_remote_kv = True
        self.request.rank.submit(sequence, self._progress)
        await self._wait_until(lambda: sequence.blocks)
        self._connector.reservations.add(self)

    async def _wait_for_transfer(self, tokens: int) -> None:
        """Sleep for the time that the KV of this many tokens takes to arrive."""
        config = self._connector.config
        await asyncio.sleep(config.profile.transfer_seconds(tokens) * config.time_scale)
        await self.request.rank.wait_until_resumed()
        if self._connector.faults.fail_transfers:
            raise TransferError("injected failure")

    def _receive_kv(self, *, intact: bool, tokens: int | None = None) -> None:
        faults, sequence = self._connector.faults, self.request.sequence
        config = self._connector.config
        # vLLM takes no KV of tokens whose routed experts it must return.
        start = self.request.body.routed_experts_prompt_start
        needs_rows = config.routed_experts and start < len(sequence.prompt.tokens)
        # An SGLang decode engine cannot compute a prompt.
        if (faults.ignore_transfers or needs_rows) and config.kind == "vllm":
            tokens, self.cached_tokens = 0, reported_hit(self.request.params, sequence.computed)
        self._connector.reservations.discard(self)
        self.request.rank.receive(sequence, intact=intact and not faults.corrupt_transfers, tokens=tokens)


class FatalLeg(Leg):
    """A request on which the real engine's scheduler raises."""

    def __init__(self, connector: Connector, request: CoreRequest, reason: str) -> None:
        super().__init__(connector, request)
        self._reason = reason

    async def run(self) -> None:
        await self.request.rank.wait_until_resumed()
        self._connector.crash(self._reason)
        await forever()


async def forever() -> NoReturn:
    while True:
        await asyncio.Event().wait()


def checksum(sequence: Sequence) -> int:
    """Stands in for a prompt's KV."""
    return zlib.crc32(array("I", sequence.prompt.tokens))


def reported_hit(params: Json, otherwise: int) -> int:
    """vLLM's usage repeats the prefill engine's hit if it is given one, whatever the connector."""
    hit = params.get("remote_prefill_cached_tokens")
    return hit if params.get("do_remote_prefill") and isinstance(hit, int) else otherwise
