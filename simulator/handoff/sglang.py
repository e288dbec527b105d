"""SGLang's bootstrap: both legs name a room, and prefill starts only once decode has reserved memory."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

from kvrouter.simulator.handoff.channel import Link, TransferError
from kvrouter.simulator.handoff.connector import CoreRequest, Leg
from kvrouter.simulator.handoff.rendezvous import ReceivingLeg, Rendezvous, RendezvousConnector
from kvrouter.simulator.http.body import Body
from kvrouter.simulator.http.errors import ApiError

_REMEMBERED_ROOMS = 65536


class SglangBootstrap(RendezvousConnector):
    @cached_property
    def _used_rooms(self) -> dict[int, None]:
        return {}

    async def start(self) -> None:
        if self.config.role == "prefill":
            await self.channel.listen("bootstrap", self._serve_room)

    def check(self, body: Body) -> None:
        if (body.n or 1) > 1 and not self._lacks_peer(body):
            raise ApiError(
                "Parallel sampling (n > 1) is not supported under PD disaggregation; "
                "send n separate requests instead."
            )

    def rank_for(self, body: Body) -> int | None:
        room = _room(body, 0)
        return room % self.config.ranks if room is not None and self.config.role == "prefill" else None

    def leg(self, request: CoreRequest) -> Leg:
        if self._lacks_peer(request.body):
            if request.sequence.max_tokens == 1:
                return Leg(self, request)
            reason = (
                "A prefill request without a bootstrap host has no decode to continue it, so max_new_tokens "
                f"must be 0 or 1; got max_new_tokens={request.sequence.max_tokens}."
            )
            return _RefusedLeg(self, request, reason)
        room = _room(request.body, request.index)
        if room is None:
            reason = "Invalid request: Disaggregated request received without bootstrap room id."
            return _RefusedLeg(self, request, f"{reason} req.rid={request.request_id!r}")
        return (_SglangPrefillLeg if self.config.role == "prefill" else _SglangDecodeLeg)(self, request, room)

    def use_room(self, room: int) -> None:
        if room in self._used_rooms:
            raise TransferError(f"Duplicate or cancelled bootstrap room {room}")
        self._used_rooms[room] = None
        if len(self._used_rooms) > _REMEMBERED_ROOMS:
            del self._used_rooms[next(iter(self._used_rooms))]

    def _lacks_peer(self, body: Body) -> bool:
        return self.config.role == "prefill" and body.bootstrap_host is None

    async def _serve_room(self, link: Link, greeting: list[Any]) -> None:
        room, named_rank = greeting
        await self.serve_decode(
            link, room % self.config.ranks if named_rank is None else named_rank, str(room)
        )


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

    def __init__(self, connector: SglangBootstrap, request: CoreRequest, reason: str) -> None:
        super().__init__(connector, request)
        self._reason = reason

    async def run(self) -> None:
        await self.request.rank.wait_until_resumed()
        raise TransferError(self._reason, 400)


class _SglangPrefillLeg(Leg):
    _connector: SglangBootstrap

    def __init__(self, connector: SglangBootstrap, request: CoreRequest, room: int) -> None:
        super().__init__(connector, request)
        self._room = room
        self._rendezvous: Rendezvous | None = None
        request.sequence.max_tokens = 1

    async def run(self) -> None:
        connector, rank = self._connector, self.request.rank
        self._check_rank()
        connector.use_room(self._room)
        rendezvous = self._rendezvous = connector.rendezvous(rank.index, str(self._room))
        rank.bootstrapping.add(self.request.sequence)
        async with connector.waiting_for(f"a decode leg in bootstrap room {self._room}"):
            await _wait_for(rendezvous, lambda: rendezvous.reserved or rendezvous.final_message)
        rank.bootstrapping.discard(self.request.sequence)
        if rendezvous.reserved:
            await self._prefill(keep_blocks=True)
        if rendezvous.reserved:
            connector.hold(str(self._room), self.request)
            await _wait_for(rendezvous, lambda: rendezvous.final_message)
        if rendezvous.final_message != "taken":
            raise TransferError(f"Prefill transfer failed for bootstrap room {self._room}: decode left")

    def close(self) -> None:
        self.request.rank.bootstrapping.discard(self.request.sequence)
        if self._rendezvous:
            # A decode leg in the room is not told, and waits on.
            self._connector.end(self._rendezvous)
        super().close()

    def _check_rank(self) -> None:
        rank, implied = self.request.rank.index, self._room % self._connector.config.ranks
        if rank != implied and self.request.body.disagg_prefill_dp_rank is None:
            raise TransferError(
                f"follow_bootstrap_room conflict: dispatched to dp_rank {rank} "
                f"but bootstrap_room {self._room} implies dp_rank {implied}."
            )


async def _wait_for(rendezvous: Rendezvous, condition: Callable[[], object]) -> None:
    while not condition():
        await rendezvous.changed.wait()
        rendezvous.changed.clear()


class _SglangDecodeLeg(ReceivingLeg):
    _connector: SglangBootstrap

    def __init__(self, connector: SglangBootstrap, request: CoreRequest, room: int) -> None:
        super().__init__(connector, request)
        self._room = room

    async def dial(self) -> Link:
        body, index = self.request.body, self.request.index
        self._connector.use_room(self._room)
        host, port = _entry(body.bootstrap_host, index), _entry(body.bootstrap_port, index)
        try:
            return await self._connector.channel.dial(
                host, port, "bootstrap", self._room, body.disagg_prefill_dp_rank
            )
        except TransferError as error:
            raise TransferError(f"Decode handshake failed for bootstrap room {self._room}: {error}") from None

    async def _on_peer_lost(self) -> NoReturn:
        raise TransferError(f"Decode transfer failed for bootstrap room {self._room}: prefill is gone")

    def _apply_prefill_result(self, cached_tokens: int | None, *, stopped: bool) -> None:
        self.cached_tokens = cached_tokens
        # The prefill engine sampled the first token, which may have ended the sequence.
        if stopped:
            self.request.sequence.stop_at_once()
