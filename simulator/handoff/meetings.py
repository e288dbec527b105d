"""The common ground of hand-offs whose legs find each other by a key, whichever of them comes first.

Decode opens a link with the key and sends `reserved` once it has room. Prefill answers with an `_Offer`
when it has the KV. Decode ends with `taken` or `release`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from kvrouter.simulator.handoff.channel import Link, TransferError
from kvrouter.simulator.handoff.connector import Connector, Job, Leg, checksum, forever, reported_hit

_MAX_MEETINGS = 65536


class _Offer(TypedDict):
    checksum: int | None
    cached_tokens: int | None
    cached_by_tier: dict[str, int]
    stopped: bool


@dataclass(slots=True, eq=False)
class Meeting:
    """What the prefill engine knows of one key. `parting` is decode's last word, or `lost`."""

    key: str
    held: Job | None = None
    peer: Link | None = None
    reserved: bool = False
    parting: str | None = None
    expiry: asyncio.TimerHandle | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class MeetingConnector(Connector):
    @cached_property
    def _meetings(self) -> dict[str, Meeting]:
        return {}

    @property
    def hold_seconds(self) -> float:
        return self.config.peer_timeout

    @property
    def stranded(self) -> int:
        return super().stranded + sum(meeting.held is not None for meeting in self._meetings.values())

    async def halted(self) -> None:
        await super().halted()
        for meeting in list(self._meetings.values()):
            self.end(meeting)

    def meeting(self, rank: int, name: str) -> Meeting:
        key = f"{rank}/{name}"
        if key not in self._meetings:
            if len(self._meetings) >= _MAX_MEETINGS:
                self._expire(next(iter(self._meetings.values())))
            self._meetings[key] = Meeting(key)
        return self._meetings[key]

    def hold(self, name: str, job: Job) -> None:
        """Take over a finished sequence's blocks, in place of any earlier ones of that name."""
        meeting = self.meeting(job.rank.index, name)
        self._free(meeting)
        meeting.held = job
        self._settle(meeting)

    def end(self, meeting: Meeting) -> None:
        self._free(meeting)
        if meeting.expiry:
            meeting.expiry.cancel()
        if self._meetings.get(meeting.key) is meeting:
            del self._meetings[meeting.key]

    async def attend(self, link: Link, rank: int, name: str) -> None:
        """Follow one decode leg until it parts."""
        meeting = self.meeting(rank, name)
        if meeting.peer:
            link.send(f"another decode leg is waiting for {name}")
            return
        link.send("welcome")
        meeting.peer, meeting.parting = link, None
        self._settle(meeting)
        while (word := await link.receive()) == "reserved":
            meeting.reserved = True
            self._settle(meeting)
        meeting.peer, meeting.reserved, meeting.parting = None, False, word or "lost"
        self._settle(meeting)

    async def attend_engine(self, link: Link, greeting: list[Any]) -> None:
        engine_id, name = greeting
        if engine_id in self.engine_ids:
            await self.attend(link, self.engine_ids.index(engine_id), name)
        else:
            link.send(f"remote engine_id {engine_id} not found")

    def _settle(self, meeting: Meeting) -> None:
        if self._meetings.get(meeting.key) is not meeting:
            return
        meeting.changed.set()
        if meeting.expiry:
            meeting.expiry.cancel()
        if meeting.held and meeting.parting in ("taken", "release"):
            self.end(meeting)
        elif meeting.peer is None:
            meeting.expiry = asyncio.get_running_loop().call_later(self.hold_seconds, self._expire, meeting)
        elif meeting.held and meeting.reserved:
            sequence = meeting.held.sequence
            content = None if sequence.corrupt else checksum(sequence)
            meeting.peer.send(
                _Offer(
                    checksum=content,
                    cached_tokens=sequence.cached_tokens,
                    cached_by_tier=sequence.cached_by_tier,
                    stopped=sequence.stops_at_once,
                )
            )

    def _expire(self, meeting: Meeting) -> None:
        if meeting.held:
            self.expired[meeting.held.rank.index] += 1
        self.end(meeting)

    def _free(self, meeting: Meeting) -> None:
        if meeting.held:
            meeting.held.rank.remove(meeting.held.sequence)
            meeting.held = None


class ReceivingLeg(Leg):
    """A decode leg that reserves its blocks, and waits for the prefill engine to fill them."""

    def __init__(self, connector: Connector, job: Job) -> None:
        super().__init__(connector, job)
        self._link: Link | None = None
        self._dialled = False

    async def dial(self) -> Link:
        raise NotImplementedError

    async def prepare(self) -> None:
        try:
            self._link = await self.dial()
        except TransferError:
            self._dialled = True
            raise
        self._dialled = True

    async def run(self) -> None:
        assert self._link
        sequence = self.job.sequence
        await self._reserve()
        self._link.send("reserved")
        async with self._connector.waiting_for("the prefill engine's KV"):
            offer: _Offer = await self._link.receive() or await self._lose_peer()
        await self._load(sequence.uncomputed)
        self._link.send("taken")
        self._link.close()
        self.cached_by_tier = offer["cached_by_tier"]
        self._adopt(offer["cached_tokens"], stopped=offer["stopped"])
        self._land(intact=offer["checksum"] == checksum(sequence))

    def close(self) -> None:
        if self._link:
            if self._releases():
                self._link.send("release")
            self._link.close()
        elif not self._dialled and self._releases():
            self._connector.spawn(release(self.dial))
        super().close()

    def _releases(self) -> bool:
        """Whether an abort at this point lets the prefill engine free its blocks."""
        return True

    async def _lose_peer(self) -> _Offer:
        # Nothing tells a vLLM decode engine that its peer has died.
        await forever()

    def _adopt(self, cached_tokens: int | None, *, stopped: bool) -> None:
        self.cached_tokens = reported_hit(self.job.params, len(self.job.sequence.tokens))


async def release(dial: Callable[[], Awaitable[Link]]) -> None:
    with suppress(TransferError):
        link = await dial()
        link.send("release")
        link.close()
