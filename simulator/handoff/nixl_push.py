"""NIXL push: decode registers its blocks with prefill, which fills them.

The legs match by `transfer_id`, or before vLLM 0.36 by request id.
"""

from kvrouter.simulator.handoff.channel import Link
from kvrouter.simulator.handoff.connector import CoreRequest, FatalLeg, Leg
from kvrouter.simulator.handoff.nixl_pull import describe_blocks
from kvrouter.simulator.handoff.rendezvous import ReceivingLeg, RendezvousConnector, release
from kvrouter.simulator.http.body import Json

_REQUIRED = ("remote_engine_id", "remote_host", "remote_port", "tp_size", "remote_request_id")


class NixlPush(RendezvousConnector):
    @property
    def hold_seconds(self) -> float:
        return self.config.kv_lease

    def spec_keys(self) -> dict[str, object]:
        return {"connector": "nixl_push"}

    async def start(self) -> None:
        await self.channel.listen("push", self.serve_decode_by_engine_id)

    @property
    def needs_transfer_id(self) -> bool:
        return self.config.release >= (0, 36)

    def name_of(self, request: CoreRequest) -> str:
        # The request id begins with the route's own prefix, so legs on different routes never meet.
        name = request.params["transfer_id"] if self.needs_transfer_id else request.request_id
        return f"{name}/{request.index}"

    def leg(self, request: CoreRequest) -> Leg:
        if self.needs_transfer_id and not request.params.get("transfer_id"):
            return Leg(self, request)  # Prefill keeps nothing, and decode computes the prompt.
        if request.params.get("do_remote_prefill"):
            if missing := [key for key in _REQUIRED if key not in request.params]:
                return FatalLeg(self, request, f"KeyError: {missing[0]!r}")
            return _PushDecodeLeg(self, request)
        if request.params.get("do_remote_decode") and not self.faults.no_handoff_params:
            return _PushPrefillLeg(self, request)
        return Leg(self, request)

    async def decline(self, params: Json, request_id: str) -> None:
        if params.get("do_remote_prefill") and all(key in params for key in _REQUIRED):
            name = params.get("transfer_id") if self.needs_transfer_id else _lease_owner(params)
            await release(lambda: self.register(params, f"{name}/0"))

    async def register(self, params: Json, name: str) -> Link:
        return await self.channel.dial(
            params["remote_host"], params["remote_port"], "push", params["remote_engine_id"], name
        )


def _lease_owner(params: Json) -> str:
    """The request that `remote_request_id` names, provided that it has the prefill engine's suffix."""
    return str(params["remote_request_id"]).rpartition("-")[0]


class _PushPrefillLeg(Leg):
    _connector: NixlPush

    async def run(self) -> None:
        await self._prefill(keep_blocks=True)
        self.reply_params = describe_blocks(self._connector, self.request, "push")
        self._connector_owns_blocks = True
        self._connector.hold(self._connector.name_of(self.request), self.request)


class _PushDecodeLeg(ReceivingLeg):
    _connector: NixlPush

    async def dial(self) -> Link:
        return await self._connector.register(self.request.params, self._connector.name_of(self.request))

    def _abort_frees_blocks(self) -> bool:
        # Before it has registered, decode can name the blocks only by the id in prefill's reply.
        return (
            self in self._connector.reservations
            or _lease_owner(self.request.params) == self.request.request_id
        )
