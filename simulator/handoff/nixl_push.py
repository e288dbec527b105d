"""NIXL push: decode registers its blocks with prefill, which fills them.

The legs match by `transfer_id`, or before vLLM 0.36 by request id.
"""

from kvrouter.simulator.handoff.channel import Link
from kvrouter.simulator.handoff.connector import FatalLeg, Job, Json, Leg
from kvrouter.simulator.handoff.meetings import MeetingConnector, ReceivingLeg, release
from kvrouter.simulator.handoff.nixl_pull import describe_blocks

_REQUIRED = ("remote_engine_id", "remote_host", "remote_port", "tp_size", "remote_request_id")


class NixlPush(MeetingConnector):
    @property
    def hold_seconds(self) -> float:
        return self.config.kv_lease

    def spec_keys(self) -> dict[str, object]:
        return {"connector": "nixl_push"}

    async def start(self) -> None:
        await self.channel.listen("push", self.attend_engine)

    @property
    def needs_transfer_id(self) -> bool:
        return self.config.release >= (0, 36)

    def name_of(self, job: Job) -> str:
        # The request id begins with the route's own prefix, so legs on different routes never meet.
        return f"{job.params['transfer_id'] if self.needs_transfer_id else job.request_id}/{job.index}"

    def leg(self, job: Job) -> Leg:
        if self.needs_transfer_id and not job.params.get("transfer_id"):
            return Leg(self, job)  # Prefill keeps nothing, and decode computes the prompt.
        if job.params.get("do_remote_prefill"):
            if missing := [key for key in _REQUIRED if key not in job.params]:
                return FatalLeg(self, job, f"KeyError: {missing[0]!r}")
            return _DecodeLeg(self, job)
        if job.params.get("do_remote_decode") and not self.faults.no_handoff_params:
            return _PrefillLeg(self, job)
        return Leg(self, job)

    async def decline(self, params: Json, request_id: str) -> None:
        if params.get("do_remote_prefill") and all(key in params for key in _REQUIRED):
            name = params.get("transfer_id") if self.needs_transfer_id else _leased_to(params)
            await release(lambda: self.register(params, f"{name}/0"))

    async def register(self, params: Json, name: str) -> Link:
        return await self.channel.dial(
            params["remote_host"], params["remote_port"], "push", params["remote_engine_id"], name
        )


def _leased_to(params: Json) -> str:
    """The request that `remote_request_id` names, provided that it has the prefill engine's suffix."""
    return str(params["remote_request_id"]).rpartition("-")[0]


class _PrefillLeg(Leg):
    _connector: NixlPush

    async def run(self) -> None:
        await self._compute(keep_blocks=True)
        self.reply_params = describe_blocks(self._connector, self.job, "push")
        self._handed_over = True
        self._connector.hold(self._connector.name_of(self.job), self.job)


class _DecodeLeg(ReceivingLeg):
    _connector: NixlPush

    async def dial(self) -> Link:
        return await self._connector.register(self.job.params, self._connector.name_of(self.job))

    def _releases(self) -> bool:
        # Before it has registered, decode can name the blocks only by the id in prefill's reply.
        return self in self._connector.reservations or _leased_to(self.job.params) == self.job.request_id
