"""SGLang's bootstrap: both legs name a room, and prefill starts only once decode has reserved memory."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

from kvrouter.simulator.api.body import Body
from kvrouter.simulator.api.errors import ApiError
from kvrouter.simulator.handoff.channel import Link, TransferError
from kvrouter.simulator.handoff.connector import Job, Leg
from kvrouter.simulator.handoff.meetings import Meeting, MeetingConnector, ReceivingLeg

_REMEMBERED_ROOMS = 65536


class SglangBootstrap(MeetingConnector):
    @cached_property
    def _used_rooms(self) -> dict[int, None]:
        return {}

    async def start(self) -> None:
        if self.config.role == "prefill":
            await self.channel.listen("bootstrap", self._attend_room)

    def check(self, body: Body) -> None:
        if (body.n or 1) > 1 and not self._lacks_peer(body):
            raise ApiError(
                "Parallel sampling (n > 1) is not supported under PD disaggregation; "
                "send n separate requests instead."
            )

    def rank_for(self, body: Body) -> int | None:
        room = _room(body, 0)
        return room % self.config.ranks if room is not None and self.config.role == "prefill" else None

    def leg(self, job: Job) -> Leg:
        if self._lacks_peer(job.body):
            if job.sequence.max_tokens == 1:
                return Leg(self, job)
            reason = (
                "A prefill request without a bootstrap host has no decode to continue it, so max_new_tokens "
                f"must be 0 or 1; got max_new_tokens={job.sequence.max_tokens}."
            )
            return _RefusedLeg(self, job, reason)
        room = _room(job.body, job.index)
        if room is None:
            reason = "Invalid request: Disaggregated request received without bootstrap room id."
            return _RefusedLeg(self, job, f"{reason} req.rid={job.request_id!r}")
        return (_PrefillLeg if self.config.role == "prefill" else _DecodeLeg)(self, job, room)

    def use_room(self, room: int) -> None:
        if room in self._used_rooms:
            raise TransferError(f"Duplicate or cancelled bootstrap room {room}")
        self._used_rooms[room] = None
        if len(self._used_rooms) > _REMEMBERED_ROOMS:
            del self._used_rooms[next(iter(self._used_rooms))]

    def _lacks_peer(self, body: Body) -> bool:
        return self.config.role == "prefill" and body.bootstrap_host is None

    async def _attend_room(self, link: Link, greeting: list[Any]) -> None:
        room, named_rank = greeting
        await self.attend(link, room % self.config.ranks if named_rank is None else named_rank, str(room))


def _entry(given: Any, index: int) -> Any:
    """A bootstrap field is one value for all prompts, or a list with one for each."""
    if isinstance(given, list):
        return given[index] if index < len(given) else None
    return given


def _room(body: Body, index: int) -> int | None:
    given = body.bootstrap_room
    room: int | None = given + index if isinstance(given, int) else _entry(given, index)
    return room


class _RefusedLeg(Leg):
    """The scheduler refuses these, so a stream carries the 400 in an event."""

    def __init__(self, connector: SglangBootstrap, job: Job, reason: str) -> None:
        super().__init__(connector, job)
        self._reason = reason

    async def run(self) -> None:
        await self.job.rank.wait_out_pause()
        raise TransferError(self._reason, 400)


class _PrefillLeg(Leg):
    _connector: SglangBootstrap

    def __init__(self, connector: SglangBootstrap, job: Job, room: int) -> None:
        super().__init__(connector, job)
        self._room = room
        self._meeting: Meeting | None = None
        job.sequence.max_tokens = 1

    async def run(self) -> None:
        connector, rank = self._connector, self.job.rank
        self._check_rank()
        connector.use_room(self._room)
        meeting = self._meeting = connector.meeting(rank.index, str(self._room))
        rank.bootstrapping.add(self.job.sequence)
        async with connector.waiting_for(f"a decode leg in bootstrap room {self._room}"):
            await _changed(meeting, lambda: meeting.reserved or meeting.parting)
        rank.bootstrapping.discard(self.job.sequence)
        if meeting.reserved:
            await self._compute(keep_blocks=True)
        if meeting.reserved:
            connector.hold(str(self._room), self.job)
            await _changed(meeting, lambda: meeting.parting)
        if meeting.parting != "taken":
            raise TransferError(f"Prefill transfer failed for bootstrap room {self._room}: decode left")

    def close(self) -> None:
        self.job.rank.bootstrapping.discard(self.job.sequence)
        if self._meeting:
            # A decode leg in the room is not told, and waits on.
            self._connector.end(self._meeting)
        super().close()

    def _check_rank(self) -> None:
        rank, implied = self.job.rank.index, self._room % self._connector.config.ranks
        if rank != implied and self.job.body.disagg_prefill_dp_rank is None:
            raise TransferError(
                f"follow_bootstrap_room conflict: dispatched to dp_rank {rank} "
                f"but bootstrap_room {self._room} implies dp_rank {implied}."
            )


async def _changed(meeting: Meeting, condition: Callable[[], object]) -> None:
    while not condition():
        await meeting.changed.wait()
        meeting.changed.clear()


class _DecodeLeg(ReceivingLeg):
    _connector: SglangBootstrap

    def __init__(self, connector: SglangBootstrap, job: Job, room: int) -> None:
        super().__init__(connector, job)
        self._room = room

    async def dial(self) -> Link:
        body, index = self.job.body, self.job.index
        self._connector.use_room(self._room)
        host, port = _entry(body.bootstrap_host, index), _entry(body.bootstrap_port, index)
        try:
            return await self._connector.channel.dial(
                host, port, "bootstrap", self._room, body.disagg_prefill_dp_rank
            )
        except TransferError as error:
            raise TransferError(f"Decode handshake failed for bootstrap room {self._room}: {error}") from None

    async def _lose_peer(self) -> NoReturn:
        raise TransferError(f"Decode transfer failed for bootstrap room {self._room}: prefill is gone")

    def _adopt(self, cached_tokens: int | None, *, stopped: bool) -> None:
        self.cached_tokens = cached_tokens
        # The first token is prefill's.
        if stopped:
            self.job.sequence.stop_at_once()
