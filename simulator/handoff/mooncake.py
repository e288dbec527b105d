"""Mooncake: the legs share a `transfer_id`, and decode finds prefill through its bootstrap server."""

from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import httpx

from kvrouter.simulator.config import is_loopback, split_endpoint
from kvrouter.simulator.handoff.channel import Link, TransferError
from kvrouter.simulator.handoff.connector import CoreRequest, FatalLeg, Leg, forever
from kvrouter.simulator.handoff.rendezvous import ReceivingLeg, RendezvousConnector, release
from kvrouter.simulator.http.body import Json
from kvrouter.simulator.http.server import Exchange, HttpServer

_REQUIRED = ("remote_engine_id", "remote_bootstrap_addr", "transfer_id")
_QUERY_SECONDS = 10.0
_MAX_KNOWN_ENGINES = 4096
_BAD_QUERY = (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError, AttributeError)


class Mooncake(RendezvousConnector):
    """The prefill role is a `kv_producer`, and the decode role a `kv_consumer`."""

    @cached_property
    def _bootstrap(self) -> HttpServer:
        return HttpServer(self._answer_query, self.config.keep_alive)

    @cached_property
    def _addresses(self) -> dict[str, tuple[str, int]]:
        return {}

    def spec_keys(self) -> dict[str, object]:
        port = self.channel.ports.get("bootstrap")
        return {"connector": "mooncake", **({"bootstrap_port": port} if port else {})}

    async def start(self) -> None:
        if self.config.role == "prefill":
            ports = self.channel.ports
            await self.channel.listen("mooncake", self.serve_decode_by_engine_id)
            ports["bootstrap"] = await self._bootstrap.start(self.config.host, ports.get("bootstrap", 0))

    def halt(self) -> None:
        super().halt()
        self._bootstrap.halt()

    async def wait_halted(self) -> None:
        await self._bootstrap.wait_halted()
        await super().wait_halted()

    def leg(self, request: CoreRequest) -> Leg:
        params, is_producer = request.params, self.config.role == "prefill"
        if params.get("do_remote_prefill"):
            if is_producer:
                return FatalLeg(self, request, "AssertionError: do_remote_prefill reached a kv_producer")
            complete = all(key in params for key in _REQUIRED)
            return _MooncakeDecodeLeg(self, request) if complete else _NeverFetchedLeg(self, request)
        if params.get("do_remote_decode"):
            if not is_producer:
                return FatalLeg(self, request, "AssertionError: do_remote_decode reached a kv_consumer")
            keeps_blocks = not request.sequence.stops_at_once and not self.faults.no_handoff_params
            if keeps_blocks and params.get("transfer_id"):
                return _MooncakePrefillLeg(self, request)
        return Leg(self, request)

    async def decline(self, params: Json, request_id: str) -> None:
        if params.get("do_remote_prefill") and all(key in params for key in _REQUIRED):
            await release(lambda: self.request_blocks(params))

    async def request_blocks(self, params: Json) -> Link:
        engine_id = str(params["remote_engine_id"])
        if engine_id not in self._addresses:
            found = await _query(str(params["remote_bootstrap_addr"]))
            if len(self._addresses) > _MAX_KNOWN_ENGINES:
                self._addresses.clear()
            self._addresses.update(found)
        if engine_id not in self._addresses:
            raise TransferError(f"remote engine_id {engine_id} not found from the bootstrap server")
        host, port = self._addresses[engine_id]
        return await self.channel.dial(host, port, "mooncake", engine_id, str(params["transfer_id"]))

    async def _answer_query(self, exchange: Exchange) -> None:
        if (exchange.method, exchange.path) != ("GET", "/query"):
            await exchange.reply_json({"detail": "Not Found"}, 404)
            return
        address = f"tcp://{self.config.bracketed_host}:{self.channel.ports['mooncake']}"
        workers = {str(tp_rank): {"0": address} for tp_rank in range(self.config.tp_size)}
        entries = [{"engine_id": engine_id, "worker_addr": workers} for engine_id in self.engine_ids]
        await exchange.reply_json({str(rank): entry for rank, entry in enumerate(entries)})


async def _query(address: str) -> dict[str, tuple[str, int]]:
    """Each engine id's side channel."""
    try:
        parts = urlsplit(address)
        if parts.scheme != "http" or not parts.port or not is_loopback(parts.hostname or ""):
            raise TransferError(f"the bootstrap address must be http://LOOPBACK:PORT, not {address!r}")
        # There is no TLS here, and loading certificates would block the loop.
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=_QUERY_SECONDS) as http:
            ranks: dict[str, Any] = (await http.get(f"{address}/query")).raise_for_status().json()
        return {rank["engine_id"]: split_endpoint(rank["worker_addr"]["0"]["0"]) for rank in ranks.values()}
    except _BAD_QUERY as error:
        raise TransferError(f"failed to query the bootstrap server {address}") from error


class _MooncakePrefillLeg(Leg):
    _connector: Mooncake

    async def run(self) -> None:
        await self._prefill(keep_blocks=True)
        self._connector_owns_blocks = True
        self._connector.hold(str(self.request.params["transfer_id"]), self.request)


class _MooncakeDecodeLeg(ReceivingLeg):
    _connector: Mooncake

    async def dial(self) -> Link:
        return await self._connector.request_blocks(self.request.params)


class _NeverFetchedLeg(Leg):
    """With a key missing, the engine still reserves blocks but never asks for their KV."""

    async def run(self) -> None:
        await self._reserve()
        async with self._connector.waiting_for("KV that was never asked for"):
            await forever()
