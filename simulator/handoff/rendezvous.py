"""The base of the connectors whose legs find each other by a shared key, in either order of arrival.

Decode opens a link with the key and sends `reserved` once it has room. Prefill answers with `_KvReady`
when it has the KV. Decode ends with `taken` or `release`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from kvrouter.simulator.handoff.channel import Link, TransferError
from kvrouter.simulator.handoff.connector import Connector, CoreRequest, Leg, checksum, forever, reported_hit

_MAX_RENDEZVOUS = 65536


class _KvReady(TypedDict):
    checksum: int | None
    cached_tokens: int | None
    cached_by_tier: dict[str, int]
    stopped: bool


@dataclass(slots=True, eq=False)
class Rendezvous:
    """What the prefill engine knows of one key. `final_message` is `taken`, `release` or `lost`."""

    key: str
    held: CoreRequest | None = None
    peer: Link | None = None
    reserved: bool = False
    final_message: str | None = None
    expiry: asyncio.TimerHandle | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class RendezvousConnector(Connector):
    @cached_property
    def _by_key(self) -> dict[str, Rendezvous]:
        return {}

    @property
    def hold_seconds(self) -> float:
        return self.config.peer_timeout

    @property
    def stranded(self) -> int:
        return super().stranded + sum(rendezvous.held is not None for rendezvous in self._by_key.values())

    async def wait_halted(self) -> None:
        await super().wait_halted()
        for rendezvous in list(self._by_key.values()):
            self.end(rendezvous)

    def rendezvous(self, rank: int, name: str) -> Rendezvous:
        key = f"{rank}/{name}"
        if key not in self._by_key:
            if len(self._by_key) >= _MAX_RENDEZVOUS:
                self._expire(next(iter(self._by_key.values())))
            self._by_key[key] = Rendezvous(key)
        return self._by_key[key]

    def hold(self, name: str, request: CoreRequest) -> None:
        """Take over a finished sequence's blocks, in place of any earlier ones of that name."""
        rendezvous = self.rendezvous(request.rank.index, name)
        self._free(rendezvous)
        rendezvous.held = request
        self._advance(rendezvous)

    def end(self, rendezvous: Rendezvous) -> None:
        self._free(rendezvous)
        if rendezvous.expiry:
            rendezvous.expiry.cancel()
        if self._by_key.get(rendezvous.key) is rendezvous:
            del self._by_key[rendezvous.key]

    async def serve_decode(self, link: Link, rank: int, name: str) -> None:
        """Read one decode leg's messages, until its last one or the loss of its link."""
        rendezvous = self.rendezvous(rank, name)
        if rendezvous.peer:
            link.send(f"another decode leg is waiting for {name}")
            return
        link.send("welcome")
        rendezvous.peer, rendezvous.final_message = link, None
        self._advance(rendezvous)
        while (message := await link.receive()) == "reserved":
            rendezvous.reserved = True
            self._advance(rendezvous)
        rendezvous.peer, rendezvous.reserved, rendezvous.final_message = None, False, message or "lost"
        self._advance(rendezvous)

    async def serve_decode_by_engine_id(self, link: Link, greeting: list[Any]) -> None:
        engine_id, name = greeting
        if engine_id in self.engine_ids:
            await self.serve_decode(link, self.engine_ids.index(engine_id), name)
        else:
            link.send(f"remote engine_id {engine_id} not found")

    def _advance(self, rendezvous: Rendezvous) -> None:
        """After any change: free the blocks, start their expiry, or tell decode that they are ready."""
        if self._by_key.get(rendezvous.key) is not rendezvous:
            return
        rendezvous.changed.set()
        if rendezvous.expiry:
            rendezvous.expiry.cancel()
        if rendezvous.held and rendezvous.final_message in ("taken", "release"):
            self.end(rendezvous)
        elif rendezvous.peer is None:
            rendezvous.expiry = asyncio.get_running_loop().call_later(
                self.hold_seconds, self._expire, rendezvous
            )
        elif rendezvous.held and rendezvous.reserved:
            sequence = rendezvous.held.sequence
            content = None if sequence.corrupt else checksum(sequence)
            rendezvous.peer.send(
                _KvReady(
                    checksum=content,
                    cached_tokens=sequence.cached_tokens,
                    cached_by_tier=sequence.cached_by_tier,
                    stopped=sequence.stops_at_once,
                )
            )

    def _expire(self, rendezvous: Rendezvous) -> None:
        if rendezvous.held:
            self.expired[rendezvous.held.rank.index] += 1
        self.end(rendezvous)

    def _free(self, rendezvous: Rendezvous) -> None:
        if rendezvous.held:
            rendezvous.held.rank.remove(rendezvous.held.sequence)
            rendezvous.held = None


class ReceivingLeg(Leg):
    """A decode leg that reserves its blocks, and waits for the prefill engine to fill them."""

    def __init__(self, connector: Connector, request: CoreRequest) -> None:
        super().__init__(connector, request)
        self._link: Link | None = None
        self._has_dialled = False

    async def dial(self) -> Link:
        raise NotImplementedError

    async def prepare(self) -> None:
        try:
            self._link = await self.dial()
        except TransferError:
            self._has_dialled = True
            raise
        self._has_dialled = True

    async def run(self) -> None:
        assert self._link
        sequence = self.request.sequence
        await self._reserve()
        self._link.send("reserved")
        async with self._connector.waiting_for("the prefill engine's KV"):
            ready: _KvReady = await self._link.receive() or await self._on_peer_lost()
        await self._wait_for_transfer(sequence.uncomputed)
        self._link.send("taken")
        self._link.close()
        self.cached_by_tier = ready["cached_by_tier"]
        self._apply_prefill_result(ready["cached_tokens"], stopped=ready["stopped"])
        self._receive_kv(intact=ready["checksum"] == checksum(sequence))

    def close(self) -> None:
        if self._link:
            if self._abort_frees_blocks():
                self._link.send("release")
            self._link.close()
        elif not self._has_dialled and self._abort_frees_blocks():
            self._connector.spawn(release(self.dial))
        super().close()

    def _abort_frees_blocks(self) -> bool:
        """Whether an abort at this point lets the prefill engine free its blocks."""
        return True

    async def _on_peer_lost(self) -> _KvReady:
        # Nothing tells a vLLM decode engine that its peer has died.
        await forever()

    def _apply_prefill_result(self, cached_tokens: int | None, *, stopped: bool) -> None:
        self.cached_tokens = reported_hit(self.request.params, len(self.request.sequence.tokens))


async def release(dial: Callable[[], Awaitable[Link]]) -> None:
    with suppress(TransferError):
        link = await dial()
        link.send("release")
        link.close()
