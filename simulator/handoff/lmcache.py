"""LMCache: prefill pushes chunks into decode's buffer and notifies the router. Decode reads by content."""

import asyncio
import hashlib
from array import array
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import msgspec
import zmq

from kvrouter.simulator.handoff.channel import Link, TransferError
from kvrouter.simulator.handoff.connector import Connector, CoreRequest, FatalLeg, Leg, reported_hit
from kvrouter.simulator.http.body import Json

CHUNK_TOKENS = 256
_PORT_KEYS = ("receiver_init_port", "receiver_alloc_port")


def _chunk_keys(request: CoreRequest, length: int) -> list[str]:
    """One key for each chunk of the first `length` tokens, the partly filled last one included."""
    # LMCache's keys ignore the salt, and hold the request's tags.
    prompt = replace(request.sequence.prompt, salt=None)
    tags = [each for each in request.params.items() if each[0].startswith("lmcache.tag.")]
    keys, digest = [], hashlib.sha256(ascii(tags).encode())
    for start in range(0, length, CHUNK_TOKENS):
        end = min(start + CHUNK_TOKENS, length)
        digest.update(array("I", prompt.tokens[start:end]).tobytes())
        digest.update(ascii(prompt.extra_keys(start, end)).encode())
        keys.append(digest.hexdigest()[:16])
    return keys


class LMCache(Connector):
    _notices: "zmq.Socket[bytes] | None" = None

    @cached_property
    def _buffers(self) -> list[Counter[str]]:
        """For each TP rank, how many times each chunk has been sent and not yet read."""
        return [Counter() for _ in range(self.config.tp_size)]

    @cached_property
    def _unwritten(self) -> set[str]:
        """Chunks that a stalled transfer has allocated. A lookup finds them like any other."""
        return set()

    @property
    def stranded(self) -> int:
        return max(buffer.total() for buffer in self._buffers)

    def spec_keys(self) -> dict[str, object]:
        keys: dict[str, object] = {"connector": "lmcache"}
        if self.config.role == "decode":
            for use in ("init", "alloc"):
                ports = [self.channel.ports[f"{use}{tp_rank}"] for tp_rank in range(self.config.tp_size)]
                keys[f"{use}_port"] = ":".join(map(str, ports))
        return keys

    async def start(self) -> None:
        self.log("LMCache ERROR: PrometheusLogger instance already created with different metadata.")
        if self.config.role == "decode":
            for tp_rank, buffer in enumerate(self._buffers):
                await self.channel.listen(f"init{tp_rank}", self._welcome)
                await self.channel.listen(f"alloc{tp_rank}", partial(self._store, buffer))
        elif endpoint := self.config.lmcache_notify:
            self._notices = zmq.Context.instance().socket(zmq.PUSH)
            self._notices.setsockopt(zmq.LINGER, 0)
            self._notices.setsockopt(zmq.IPV6, "[" in endpoint)
            self._notices.connect(endpoint)

    def halt(self) -> None:
        super().halt()
        if self._notices:
            self._notices.close()

    def leg(self, request: CoreRequest) -> Leg:
        if "disagg_spec" in request.params and (error := self._error_for(request.params["disagg_spec"])):
            return FatalLeg(self, request, error)
        if "disagg_spec" not in request.params and self.config.role == "prefill":
            return FatalLeg(self, request, "AttributeError: a sender's request has no transfer_spec")
        return (
            _LMCachePrefillLeg(self, request)
            if self.config.role == "prefill"
            else _LMCacheDecodeLeg(self, request)
        )

    def send_chunks(self, request: CoreRequest) -> None:
        """Start the transfer, which goes on after the reply."""
        spec, prompt = request.params["disagg_spec"], request.sequence.prompt
        keys = _chunk_keys(request, len(prompt.tokens))
        for tp_rank in range(self.config.tp_size):
            self.spawn(self._send_shard(spec, tp_rank, keys, len(prompt.tokens)))

    def read_chunks(self, request: CoreRequest) -> tuple[int, bool]:
        """Take a prompt's leading chunks out of the buffer. Returns their tokens, and if all were written."""
        prompt = request.sequence.prompt
        # After `ret_first_tok`, the prompt ends in a token that the prefill engine made.
        lengths = (len(prompt.tokens), len(prompt.tokens) - 1)
        found = [(self._leading_chunks(_chunk_keys(request, length)), length) for length in lengths]
        tokens, keys = max((min(len(keys) * CHUNK_TOKENS, length), keys) for keys, length in found)
        for buffer in self._buffers:
            for key in keys:
                buffer[key] -= 1
                if not buffer[key]:
                    del buffer[key]
        is_intact = self._unwritten.isdisjoint(keys)
        self._unwritten.difference_update(keys)
        return tokens, is_intact

    def _leading_chunks(self, keys: list[str]) -> list[str]:
        return list(takewhile(lambda key: all(key in buffer for buffer in self._buffers), keys))

    def _error_for(self, spec: Any) -> str | None:
        """What the real engine would raise on a `disagg_spec`."""
        if not isinstance(spec, dict):
            return "TypeError: disagg_spec is not a mapping"
        if missing := [key for key in ("req_id", "receiver_host", *_PORT_KEYS) if key not in spec]:
            return f"KeyError: {missing[0]!r}"
        for key in _PORT_KEYS:
            if not isinstance(spec[key], list):
                return f"TypeError: {key} is not a list"
            if len(spec[key]) < self.config.tp_size:
                return f"IndexError: {key} has no port for each TP rank"
        return None

    async def _send_shard(self, spec: Json, tp_rank: int, keys: list[str], tokens: int) -> None:
        await asyncio.sleep(self.config.profile.transfer_seconds(tokens) * self.config.time_scale)
        if self.faults.drop_notices:
            return
        host, (init_port, alloc_port) = spec["receiver_host"], (spec[key][tp_rank] for key in _PORT_KEYS)
        # A failed transfer is silent, and so is a notice that finds its queue full.
        with suppress(TransferError, zmq.Again):
            (await self.channel.dial(host, init_port, f"init{tp_rank}")).close()
            with closing(await self.channel.dial(host, alloc_port, f"alloc{tp_rank}")) as link:
                stored = await link.ask(keys)
            if stored and self._notices:
                notice = {"type": "ProxyNotif", "req_id": spec["req_id"]}
                self._notices.send(msgspec.msgpack.encode(notice), zmq.NOBLOCK)

    async def _welcome(self, link: Link, greeting: list[Any]) -> None:
        link.send("welcome")

    async def _store(self, buffer: Counter[str], link: Link, greeting: list[Any]) -> None:
        link.send("welcome")
        if keys := await link.receive():
            accepted = not self.faults.drop_notices and len(buffer) + len(keys) <= self.config.num_blocks
            if accepted:
                buffer.update(keys)
            elif not self.faults.drop_notices:
                allocated = [key for key in keys if key not in buffer][: self.config.num_blocks - len(buffer)]
                buffer.update(allocated)
                self._unwritten.update(allocated)
            link.send(accepted)


class _LMCacheLeg(Leg):
    _connector: LMCache

    def close(self) -> None:
        if "ret_first_tok" in self.request.params and not self.request.sequence.generated:
            self._connector.crash("IndexError: a request with ret_first_tok ended before its first token")
        super().close()


class _LMCachePrefillLeg(_LMCacheLeg):
    async def run(self) -> None:
        sequence, params = self.request.sequence, self.request.params
        if self._connector.faults.kvcached_layout:
            self._connector.log("ValueError: tensor is non-contiguous for reasons other than permutation")
            raise TransferError("the KV could not be copied")
        await super().run()
        await self._wait_until(lambda: sequence.generated)
        if "ret_first_tok" in params:
            self.reply_params = {"first_tok": sequence.tokens[len(sequence.prompt.tokens)]}
        self._connector.send_chunks(self.request)


class _LMCacheDecodeLeg(_LMCacheLeg):
    async def run(self) -> None:
        sequence = self.request.sequence
        await self._reserve()
        connector = self._connector
        tokens, is_intact = (
            (0, True) if connector.faults.ignore_transfers else connector.read_chunks(self.request)
        )
        connector.log(
            f"LMCache INFO: Reqid: {self.request.request_id}, Total tokens {len(sequence.tokens)}, "
            f"LMCache hit tokens: {tokens}"
        )
        if tokens > sequence.computed:
            await self._wait_for_transfer(0)
            self.cached_tokens = reported_hit(self.request.params, min(tokens, len(sequence.tokens) - 1))
        self._receive_kv(intact=is_intact, tokens=tokens)
