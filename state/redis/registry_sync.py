"""Merges the registry with its Redis hash, both ways. An emptied Redis is refilled, and deletes nothing."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from kvrouter.events.time_slicer import wait_at_most
from kvrouter.state.reasons import StoreProblem
from kvrouter.state.redis.context import HintKind, StoreContext
from kvrouter.state.redis.link import StoreError
from kvrouter.state.redis.records import FORMAT
from kvrouter.state.registry import RegistryValue

_SYNC_EVERY_S = 0.5
_SAVE_TIMEOUT_S = 1.0
_REVISION = "revision"
# A revision keeps its first characters for as long as the hash exists, so new ones show an emptied Redis.
_EPOCH_CHARACTERS = 8

# ARGV: the revision that we know, a new one, then names with their records. An empty one prunes a deletion.
_SYNC = f"""
if redis.call('TYPE', KEYS[1]).ok ~= 'hash' then redis.call('DEL', KEYS[1]) end
local revision = redis.call('HGET', KEYS[1], '{_REVISION}')
if revision == ARGV[1] and #ARGV == 2 then return false end
-- A full Redis lets a script write on if its first write takes no memory. A drain must spread even then.
redis.call('PERSIST', KEYS[1])
for i = 3, #ARGV, 2 do
  local ok, old = pcall(cjson.decode, redis.call('HGET', KEYS[1], ARGV[i]) or '')
  local readable = ok and type(old) == 'table' and type(old.format) == 'number'
  if ARGV[i + 1] == '' then
    if readable and old.value == cjson.null then redis.call('HDEL', KEYS[1], ARGV[i]) end
  elseif not readable or old.format <= {FORMAT}
      and (tonumber(old.time) or 0) < cjson.decode(ARGV[i + 1]).time then
    redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
  end
end
if not revision or #ARGV > 2 then
  local epoch = string.sub(revision or ARGV[2], 1, {_EPOCH_CHARACTERS})
  redis.call('HSET', KEYS[1], '{_REVISION}', epoch .. ARGV[2])
end
return redis.call('HGETALL', KEYS[1])
"""


class _Versioned(Struct):
    format: int


class _Record(_Versioned):
    time: int
    value: Any


class RegistrySync:
    def __init__(self, context: StoreContext) -> None:
        self._context = context
        self._key = context.registry_key
        self._revision = b""
        self._stored: dict[str, RegistryValue] = {}
        self._skipped: dict[str, StoreProblem] = {}
        self._wake = asyncio.Event()
        self._turn = asyncio.Lock()

    def poll_now(self) -> None:
        self._wake.set()

    async def save(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_TIMEOUT_S):
                await self._sync()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            await self._sync()
            await wait_at_most(self._wake, _SYNC_EVERY_S)

    async def _sync(self) -> None:
        async with self._turn:
            writes = self._writes()
            arguments = (self._revision, secrets.token_hex(8), *writes)
            try:
                reply = await self._context.link.call("EVAL", _SYNC, 1, self._key, *arguments)
            except StoreError as error:
                self._context.failed(error)
                return
            if reply is not None:
                self._take(reply)
            if writes:
                self._context.hint((HintKind.REGISTRY_CHANGED, None, ""))
            elif self._writes():
                self.poll_now()

    def _writes(self) -> list[str | bytes]:
        writes: list[str | bytes] = []
        own = self._context.registry.settings
        for name, setting in own.items():
            is_news = name not in self._stored or self._stored[name].time < setting.time
            if is_news and self._skipped.get(name) != StoreProblem.NEWER_RECORD:
                writes += name, msgspec.json.encode(_Record(FORMAT, setting.time, setting.value))
        for name in self._stored.keys() - own.keys():
            writes += name, b""
        return writes

    def _take(self, flat: list[bytes]) -> None:
        records = {
            name.decode(errors="replace"): record for name, record in zip(flat[::2], flat[1::2], strict=True)
        }
        epoch, self._revision = self._revision[:_EPOCH_CHARACTERS], records.pop(_REVISION)
        if not self._revision.startswith(epoch):
            self._context.report(StoreProblem.EMPTIED)
        self._stored, skipped = {}, {}
        for name, raw in records.items():
            try:
                if msgspec.json.decode(raw, type=_Versioned).format > FORMAT:
                    skipped[name] = StoreProblem.NEWER_RECORD
                else:
                    record = msgspec.json.decode(raw, type=_Record)
                    self._stored[name] = RegistryValue(record.time, record.value)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                skipped[name] = StoreProblem.DAMAGED_RECORD
        for _, problem in skipped.items() - self._skipped.items():
            self._context.report(problem)
        self._skipped = skipped
        self._context.registry.merge(self._stored)
