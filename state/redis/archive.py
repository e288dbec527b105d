"""One rank's keys in Redis: its lease, its head, a checkpoint and the changes since."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from kvrouter.state.reasons import StoreProblem
from kvrouter.state.redis.link import Argument, RedisLink, StoreError
from kvrouter.state.redis.records import RecordError, damaged, decode_record, encode_record
from kvrouter.state.store import RankId

LEASE_MS = 5000
_RENEW_EVERY_S = 0.5
# Nobody deletes the keys of a worker that leaves the configuration while no router runs.
_RETENTION_MS = 7 * 24 * 3600 * 1000
_PAGE_BYTES = 256 * 1024
NO_HISTORY = 2**53


class Head(Struct, array_like=True, frozen=True):
    """Describes the stored copy. Each write replaces it atomically. Its field order is part of the format."""

    generation: str
    """Random, and new with each checkpoint."""
    identity: str
    """Names the worker: its URL, engine kind and model, and when it was added or last resynced."""
    start_time: float | None
    seq: int | None
    digest: int | None
    since: int | None
    """The first batch from which the copy's history is unbroken."""
    parts: int
    """The number of checkpoint records. `entries` counts the records of changes since."""
    part_bytes: int
    entries: int = 0
    entry_bytes: int = 0


@dataclass(frozen=True)
class Lease:
    id: str
    replica: str
    since: int
    """Where its holder's history starts."""
    writes: int


@dataclass(frozen=True)
class ArchiveView:
    """The lease and the head, as one poll found them."""

    lease: Lease | None = None
    head: Head | None = None
    problem: StoreProblem | None = None
    """Why there is no head although there is a record."""


class LeaseLostError(Exception):
    """Another replica has the lease, or the stored copy is not the one that we were extending."""


class KeysLostError(LeaseLostError):
    """What we had written is gone, and no other replica has taken its place."""


# In every script: KEYS are lease, head, checkpoint, changes and staging, and ARGV[1] is a lease id.
# A write returns 1 if it is done, 0 if it is fenced off, and -1 if a key has vanished.
_OWNS = "redis.call('HGET', KEYS[1], 'id') == ARGV[1]"
_FENCE = f"""
if not ({_OWNS}) then return redis.call('EXISTS', KEYS[1]) - 1 end
redis.call('HINCRBY', KEYS[1], 'writes', 1)
redis.call('PEXPIRE', KEYS[1], {LEASE_MS})
"""
_RETAIN = f"for i = 2, 4 do redis.call('PEXPIRE', KEYS[i], {_RETENTION_MS}) end"
_POLL = f"""
local function read(...)
  local reply = redis.pcall(...)
  if type(reply) == 'table' and reply.err then
    if not string.find(reply.err, 'WRONGTYPE') then error(reply) end
    return -1
  end
  return reply
end
local lease = read('HMGET', KEYS[1], 'id', 'replica', 'since', 'writes')
if lease ~= -1 and lease[1] == ARGV[1] then
  redis.call('PEXPIRE', KEYS[1], {LEASE_MS})
  {_RETAIN}
elseif lease == -1 or redis.call('PTTL', KEYS[1]) == -1 then
  redis.call('DEL', KEYS[1])
  lease = {{false}}
end
return {{lease, read('GET', KEYS[2]), read('LLEN', KEYS[3]), read('XLEN', KEYS[4])}}
"""
_ACQUIRE = f"""
local holder = redis.call('HGET', KEYS[1], 'id')
if holder and holder ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], 'id', ARGV[1], 'replica', ARGV[3], 'since', ARGV[4], 'writes', 0)
redis.call('PEXPIRE', KEYS[1], {LEASE_MS})
return 1
"""
_RELEASE = f"if {_OWNS} then redis.call('DEL', KEYS[1]) end"
_DISCARD = """
local holder = redis.call('HGET', KEYS[1], 'replica')
if not holder or holder == ARGV[2] then redis.call('UNLINK', unpack(KEYS)) end
"""
_STAGE = f"""{_FENCE}
if ARGV[2] == '0' then redis.call('UNLINK', KEYS[5]) end
local length = redis.call('RPUSH', KEYS[5], unpack(ARGV, 3))
redis.call('PEXPIRE', KEYS[5], {LEASE_MS})
return length == ARGV[2] + #ARGV - 2 and 1 or -1
"""
_COMMIT = f"""{_FENCE}
if redis.call('LLEN', KEYS[5]) ~= tonumber(ARGV[4]) then return -1 end
redis.call('HSET', KEYS[1], 'since', ARGV[2])
redis.call('UNLINK', KEYS[3], KEYS[4])
redis.call('RENAME', KEYS[5], KEYS[3])
redis.call('SET', KEYS[2], ARGV[3])
{_RETAIN}
return 1
"""
_APPEND = f"""{_FENCE}
if redis.pcall('GET', KEYS[2]) ~= ARGV[4] then return redis.call('EXISTS', KEYS[2]) - 1 end
redis.call('HSET', KEYS[1], 'since', ARGV[2])
if ARGV[6] then redis.call('XADD', KEYS[4], '0-' .. ARGV[5], 'c', ARGV[6]) end
redis.call('SET', KEYS[2], ARGV[3])
{_RETAIN}
return 1
"""
_HEAD_DECODER = msgspec.msgpack.Decoder(Head)


def part_place(generation: str, position: int) -> str:
    return f"{generation}/checkpoint/{position}"


def entry_place(generation: str, number: int) -> str:
    return f"{generation}/changes/{number}"


def history_start(since: int | None) -> int:
    return NO_HISTORY if since is None else min(since, NO_HISTORY)


class RankArchive:
    """Every method raises StoreError if Redis fails, and each write LeaseLostError if it is fenced off."""

    def __init__(self, link: RedisLink, prefix: str, rank_id: RankId, replica: str) -> None:
        self.lease_id: str | None = None
        self.replica = replica
        self._link = link
        names = ("lease", "head", "checkpoint", "changes", "staging")
        self._keys = [f"{prefix}{{{rank_id.worker}/{rank_id.rank}}}:{name}" for name in names]

    @property
    def error(self) -> str | None:
        return self._link.error_at(self._keys[0])

    async def _run(self, script: str, *arguments: Argument) -> Any:
        return await self._link.call("EVAL", script, 5, *self._keys, self.lease_id or "-", *arguments)

    async def _write(self, script: str, *arguments: Argument) -> None:
        outcome = await self._run(script, *arguments)
        if outcome != 1:
            raise KeysLostError if outcome == -1 and self.lease_id else LeaseLostError

    async def poll(self) -> ArchiveView:
        """Read the lease and the head. This also renews the lease if it is ours."""
        fields, record, parts, entries = await self._run(_POLL)
        lease = _lease_of(fields)
        if record is None:
            return ArchiveView(lease)
        try:
            head = decode_record(record if isinstance(record, bytes) else b"", "head", _HEAD_DECODER)
        except RecordError as error:
            return ArchiveView(lease, problem=error.problem)
        if (head.parts, head.entries) != (parts, entries):
            return ArchiveView(lease, problem=StoreProblem.DAMAGED_RECORD)
        return ArchiveView(lease, head)

    async def acquire(self, replacing: Lease | None, since: int | None) -> None:
        self.lease_id = secrets.token_hex(8)
        await self._write(_ACQUIRE, replacing.id if replacing else "", self.replica, history_start(since))

    async def release(self) -> None:
        lease_id, self.lease_id = self.lease_id, None
        if lease_id is not None:
            await self._link.call("EVAL", _RELEASE, 5, *self._keys, lease_id)

    @asynccontextmanager
    async def renewing_lease(self) -> AsyncIterator[None]:
        """Renew the lease during work that writes nothing, or other replicas would think us stalled."""

        async def renew() -> None:
            with suppress(StoreError):  # The next write will meet the same fault.
                while True:
                    await asyncio.sleep(_RENEW_EVERY_S)
                    await self._run(_FENCE)

        renewing = asyncio.create_task(renew())
        try:
            yield
        finally:
            renewing.cancel()

    async def replace(self, head: Head, parts: list[bytes]) -> None:
        """Readers see the old copy until the last part is in. The changes are then trimmed to none."""
        step = _page_length(head.parts, head.part_bytes)
        for start in range(0, len(parts), step):
            await self._write(_STAGE, start, *parts[start : start + step])
        await self._write(_COMMIT, history_start(head.since), encode_record(head, "head"), len(parts))

    async def extend(self, old: Head, new: Head, entry: bytes | None) -> None:
        change = () if entry is None else (new.entries, entry)
        await self._write(
            _APPEND, history_start(new.since), encode_record(new, "head"), encode_record(old, "head"), *change
        )

    async def discard(self) -> None:
        """Delete a copy that we cannot keep up to date, unless another replica has its lease."""
        await self._run(_DISCARD, self.replica)

    async def delete(self) -> None:
        await self._link.call("UNLINK", *self._keys)

    async def read(self, head: Head) -> tuple[list[bytes], list[bytes]]:
        """The parts and entries that `head` counts. If it is out of date, their checksums will not hold."""
        parts = [part async for part in self._pages("LRANGE", head.parts, head.part_bytes)]
        entries = [entry async for entry in self._pages("XRANGE", head.entries, head.entry_bytes)]
        if (len(parts), len(entries)) != (head.parts, head.entries):
            raise damaged()
        return parts, entries

    async def _pages(self, command: str, length: int, size: int) -> AsyncIterator[bytes]:
        step = _page_length(length, size)
        for start in range(0, length, step):
            stop = min(length, start + step)
            if command == "LRANGE":
                page = await self._link.call(command, self._keys[2], start, stop - 1)
            else:
                rows = await self._link.call(command, self._keys[3], f"0-{start + 1}", f"0-{stop}")
                page = [fields[-1] for _, fields in rows]
            for record in page:
                yield record


def _page_length(length: int, size: int) -> int:
    return max(1, min(500, _PAGE_BYTES * length // max(1, size)))


def _lease_of(fields: list[bytes | None]) -> Lease | None:
    if fields[0] is None:
        return None
    lease_id, replica, since, writes = ((field or b"").decode(errors="replace") for field in fields)
    return Lease(
        lease_id, replica, int(since) if since.isdecimal() else 0, int(writes) if writes.isdecimal() else 0
    )
