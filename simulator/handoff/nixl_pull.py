"""NIXL pull: the prefill engine leases a prompt's blocks, and the decode engine claims and reads them.

Decode claims a lease by opening a link with its name. It then sends its prompt's checksum to read the blocks,
or `release` to give them up.
"""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import msgspec

from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.handoff.channel import Link, TransferError
from kvrouter.simulator.handoff.connector import Connector, CoreRequest, Leg, checksum, reported_hit
from kvrouter.simulator.http.body import Json
from kvrouter.simulator.rank import Rank

# vLLM renews a 30 s lease for 20 s at a time.
_RENEWED_SHARE = 2 / 3
_DECODE_PIN_SECONDS = 480.0


class _RemoteBlocks(msgspec.Struct):
    """The part of a prefill reply's `kv_transfer_params` that a decode engine needs."""

    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: Annotated[int, msgspec.Meta(gt=0, lt=65536)]
    remote_block_ids: list[list[int]]


@dataclass(slots=True)
class _Lease:
    rank: Rank
    sequence: Sequence
    expiry: asyncio.TimerHandle


def describe_blocks(connector: Connector, request: CoreRequest, mode: str) -> Json:
    """The `kv_transfer_params` of a NIXL prefill reply."""
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [[block.id for block in request.sequence.blocks]],
        "remote_engine_id": connector.engine_ids[request.rank.index],
        "remote_request_id": f"{request.request_id}-{uuid.uuid4().hex[:8]}",
        "remote_host": connector.config.host,
        "remote_port": connector.channel.ports[mode],
        "tp_size": connector.config.tp_size,
        "dcp_size": 1,
        "pp_size": 1,
        "remote_num_tokens": request.sequence.computed,
        **({"remote_blocks_expiry_time": None} if mode == "pull" else {}),
        "transfer_mode": mode,
        "remote_prefill_cached_tokens": request.sequence.cached_tokens,
    }


def _remote_blocks(params: Json) -> _RemoteBlocks | None:
    """Incomplete parameters are ignored, and the engine computes the prompt itself."""
    if params.get("do_remote_prefill"):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(params, _RemoteBlocks)
    return None


class NixlPull(Connector):
    @cached_property
    def _leases(self) -> dict[str, _Lease]:
        # Each lease holds a block of its own, so the pools bound this table.
        return {}

    @property
    def stranded(self) -> int:
        return super().stranded + len(self._leases)

    async def start(self) -> None:
        await self.channel.listen("pull", self._serve_claim)

    async def wait_halted(self) -> None:
        await super().wait_halted()
        for name in list(self._leases):
            self._end(name)

    def leg(self, request: CoreRequest) -> Leg:
        if remote := _remote_blocks(request.params):
            return _PullDecodeLeg(self, request, remote)
        if request.params.get("do_remote_decode") and not self.faults.no_handoff_params:
            return _PullPrefillLeg(self, request)
        return Leg(self, request)

    async def decline(self, params: Json, request_id: str) -> None:
        if remote := _remote_blocks(params):
            with suppress(TransferError):
                claim = await self.claim(remote)
                claim.send("release")
                claim.close()

    def lease(self, request: CoreRequest, seconds: float) -> Json:
        """Take over a finished sequence's blocks, and return the `kv_transfer_params` that name them."""
        params = describe_blocks(self, request, "pull")
        name = params["remote_request_id"]
        self._leases[name] = _Lease(request.rank, request.sequence, self._expire_in(seconds, name))
        return params

    async def claim(self, remote: _RemoteBlocks) -> Link:
        """The lease does not run out while this link is open."""
        return await self.channel.dial(
            remote.remote_host, remote.remote_port, "pull", remote.remote_engine_id, remote.remote_request_id
        )

    async def _serve_claim(self, link: Link, greeting: list[Any]) -> None:
        engine_id, name = greeting
        if engine_id not in self.engine_ids:
            return
        link.send("welcome")
        if lease := self._leases.get(name):
            lease.expiry.cancel()
        message = await link.receive()
        lease = self._leases.get(name)
        if isinstance(message, int):
            link.send(bool(lease and not lease.sequence.corrupt and message == checksum(lease.sequence)))
        if lease is None:
            self.late_notifications[self.engine_ids.index(engine_id)] += message is not None
        elif message is not None:
            self._end(name)
        else:
            # The decode engine died, and its last renewal has yet to run out.
            lease.expiry.cancel()
            lease.expiry = self._expire_in(self.config.kv_lease * _RENEWED_SHARE, name)

    def _expire_in(self, seconds: float, name: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._expire, name)

    def _expire(self, name: str) -> None:
        self.expired[self._leases[name].rank.index] += 1
        self._end(name)

    def _end(self, name: str) -> None:
        lease = self._leases.pop(name)
        lease.expiry.cancel()
        lease.rank.remove(lease.sequence)


class _PullPrefillLeg(Leg):
    _connector: NixlPull

    async def run(self) -> None:
        await self._prefill(keep_blocks=True)
        self._connector_owns_blocks = True
        self.reply_params = self._connector.lease(self.request, self._connector.config.kv_lease)


class _PullDecodeLeg(Leg):
    _connector: NixlPull

    def __init__(self, connector: NixlPull, request: CoreRequest, remote: _RemoteBlocks) -> None:
        super().__init__(connector, request)
        self.cached_tokens = reported_hit(request.params, len(request.sequence.tokens))
        self._remote = remote
        self._claim: Link | None = None
        request.sequence.keeps_blocks = connector.config.bidirectional_kv_xfer

    async def prepare(self) -> None:
        self._claim = await self._connector.claim(self._remote)

    async def run(self) -> None:
        assert self._claim
        await self._reserve()
        await self._wait_for_transfer(self.request.sequence.uncomputed)
        intact = await self._claim.ask(checksum(self.request.sequence))
        self._claim.close()
        self._receive_kv(intact=intact)

    def finish(self) -> None:
        """With `bidirectional_kv_xfer`, the blocks wait for the next turn's prefill to read them."""
        sequence = self.request.sequence
        if sequence.keeps_blocks and sequence.finished and not self._connector_owns_blocks:
            self._connector_owns_blocks = True
            params = self._connector.lease(self.request, _DECODE_PIN_SECONDS)
            del params["remote_prefill_cached_tokens"]
            self.reply_params = params | {"do_remote_prefill": False, "do_remote_decode": True}

    def close(self) -> None:
        self.finish()
        if self._claim:
            self._claim.send("release")
            self._claim.close()
        else:
            self._connector.spawn(self._connector.decline(self.request.params, self.request.request_id))
        super().close()
