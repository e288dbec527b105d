"""NIXL pull: the prefill engine leases a prompt's blocks, and the decode engine claims and reads them.

The side channel is the simulator's own, one connection per claim and one line per message:
decode names the lease, prefill answers `claimed`; decode then sends `release`, or `read CHECKSUM`
and is told `intact` or `stale`.
"""

import asyncio
import uuid
import zlib
from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from simulator.config import EngineConfig, is_loopback
from simulator.core.sequence import Sequence
from simulator.rank import Rank

_ANSWER_SECONDS = 10.0
# A renewal reaches 20 s ahead where the lease is 30 s.
_RENEWED_SHARE = 2 / 3


class TransferError(Exception):
    """The prefill engine could not be read at all."""


class RemoteBlocks(msgspec.Struct):
    """The part of a prefill reply's `kv_transfer_params` that a decode engine needs."""

    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: Annotated[int, msgspec.Meta(gt=0, lt=65536)]
    remote_block_ids: list[list[int]]
    remote_prefill_cached_tokens: int | None = None


@dataclass(slots=True)
class _Lease:
    rank: Rank
    sequence: Sequence
    expiry: asyncio.TimerHandle


class Claim:
    """A decode engine's hold on one lease, which does not run out while the claim is open."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer

    async def ask(self, line: bytes) -> bytes:
        _write_line(self.writer, line)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answer = await self._reader.readline()
        except (OSError, ValueError) as error:
            raise TransferError from error
        if not answer:
            raise TransferError
        return answer.strip()

    async def read(self, sequence: Sequence) -> bool:
        """Use up the lease, and say whether its blocks held this sequence's prompt."""
        intact = await self.ask(b"read " + _checksum(sequence)) == b"intact"
        self.writer.close()
        return intact

    def release(self) -> None:
        _write_line(self.writer, b"release")
        self.writer.close()


class Connector:
    def __init__(self, config: EngineConfig) -> None:
        self.port = 0
        self.expired: Counter[int] = Counter()
        self.failed: Counter[int] = Counter()
        self.late_notifications: Counter[int] = Counter()
        self._config = config
        identity = uuid.uuid4()
        suffixes = [f"_dp{rank}" for rank in range(config.ranks)] if config.ranks > 1 else [""]
        self._engine_ids = [f"{identity}{suffix}" for suffix in suffixes]
        # Each lease holds a block of its own, so the pools bound this table.
        self._leases: dict[str, _Lease] = {}
        self._connections: dict[asyncio.StreamWriter, asyncio.Task[Any] | None] = {}
        self._server: asyncio.Server | None = None

    async def start(self, port: int) -> None:
        host = "127.0.0.1" if self._config.host == "localhost" else self._config.host
        self._server = await asyncio.start_server(self._serve, host, port, backlog=2048)
        self.port = self._server.sockets[0].getsockname()[1]

    def halt(self) -> None:
        """Drop every connection without a word, so that no lease elsewhere is released."""
        if self._server:
            self._server.close()
            self._server = None
        for writer in self._connections:
            writer.transport.abort()

    async def halted(self) -> None:
        """Call once no request is left that could lease anything."""
        for name in list(self._leases):
            self._end(name)
        if handlers := [handler for handler in self._connections.values() if handler]:
            await asyncio.wait(handlers)

    def lease(self, rank: Rank, sequence: Sequence, request_id: str) -> dict[str, Any]:
        """Take over a finished sequence's blocks, and return the `kv_transfer_params` that name them."""
        name = f"{request_id}-{uuid.uuid4().hex[:8]}"
        self._leases[name] = _Lease(rank, sequence, self._expire_in(self._config.kv_lease, name))
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[block.id for block in sequence.blocks]],
            "remote_engine_id": self._engine_ids[rank.index],
            "remote_request_id": name,
            "remote_host": self._config.host,
            "remote_port": self.port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": sequence.computed,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": sequence.cached_tokens,
        }

    async def claim(self, remote: RemoteBlocks) -> Claim:
        """Claim a lease. The caller must pass the claim to `finish`."""
        if not is_loopback(remote.remote_host):
            raise TransferError
        try:
            reader, writer = await asyncio.open_connection(remote.remote_host, remote.remote_port)
        except OSError as error:
            raise TransferError from error
        self._connections[writer] = None
        claim = Claim(reader, writer)
        try:
            name = msgspec.json.encode([remote.remote_engine_id, remote.remote_request_id])
            if await claim.ask(name) != b"claimed":
                raise TransferError
        except BaseException:
            self.finish(claim)
            raise
        return claim

    def finish(self, claim: Claim) -> None:
        claim.release()
        self._connections.pop(claim.writer, None)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections[writer] = asyncio.current_task()
        try:
            with suppress(OSError, ValueError, msgspec.DecodeError):
                engine_id, name = msgspec.json.decode(await reader.readline(), type=tuple[str, str])
                if self._server and engine_id in self._engine_ids:
                    _write_line(writer, b"claimed")
                    await self._serve_claim(self._engine_ids.index(engine_id), name, reader, writer)
        finally:
            del self._connections[writer]
            writer.close()

    async def _serve_claim(
        self, rank: int, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if lease := self._leases.get(name):
            lease.expiry.cancel()
        order = b""
        with suppress(OSError, ValueError):
            order = (await reader.readline()).strip()
        lease = self._leases.get(name)
        if order.startswith(b"read "):
            intact = lease and not lease.sequence.corrupt and order[5:] == _checksum(lease.sequence)
            _write_line(writer, b"intact" if intact else b"stale")
        if lease is None:
            self.late_notifications[rank] += bool(order)
        elif order:
            self._end(name)
        else:
            # The decode engine died, and its last renewal has yet to run out.
            lease.expiry.cancel()
            lease.expiry = self._expire_in(self._config.kv_lease * _RENEWED_SHARE, name)

    def _expire_in(self, seconds: float, name: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._expire, name)

    def _expire(self, name: str) -> None:
        self.expired[self._leases[name].rank.index] += 1
        self._end(name)

    def _end(self, name: str) -> None:
        lease = self._leases.pop(name)
        lease.expiry.cancel()
        lease.rank.remove(lease.sequence)


def _write_line(writer: asyncio.StreamWriter, line: bytes) -> None:
    # uvloop raises on a closed transport, where asyncio drops the bytes.
    if not writer.is_closing():
        writer.write(line + b"\n")


def _checksum(sequence: Sequence) -> bytes:
    return b"%d" % zlib.crc32(array("I", sequence.prompt.tokens))
