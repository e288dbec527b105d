"""Stored responses in Redis, for all replicas. One script does what `MemoryResponses` does in a process."""

import hashlib
import math
import time
from typing import Any

from kvrouter.state.redis.link import Argument, RedisLink, StoreFullError
from kvrouter.state.responses import MAX_DROPS_PER_CALL, OVERHEAD_BYTES, Chain, NewResponse, StoreOutcome

# Responses are evicted once Redis has used this share of its maxmemory, so that the index has room to grow.
_MEMORY_SHARE = 0.75
# A response passes through Redis's buffers before any script can make room for it.
_LARGEST_SHARE = 1 / 8
_LONGEST_LIFETIME_MS = 10**13  # Lua's JSON keeps only 14 digits of an expiry time.

_CONSTANTS = f"local OVERHEAD, MAX_DROPS, SHARE = {OVERHEAD_BYTES}, {MAX_DROPS_PER_CALL}, {_MEMORY_SHARE}"
_ACTIONS = """
local data, order, sizes = KEYS[1], KEYS[2], KEYS[3]
local action, name = ARGV[1], ARGV[5]
local now, lifetime, limit = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local call = redis.call
-- Redis may have evicted one of the keys, and the others are of no use without it.
local present = call('EXISTS', data, order, sizes)
if present == 1 or present == 2 then call('UNLINK', data, order, sizes) end

local function read(field)
  local value = call('HGET', data, field)
  return value and cjson.decode(value)
end
local function write(field, value) call('HSET', data, field, cjson.encode(value)) end
local function total() return tonumber(call('HGET', data, 'size') or 0) end
local function tenant_of(name) return string.match(name, '^[^:]*') end
local function place(name, expiry) return string.format('%s:%015.0f:%s', tenant_of(name), expiry, name) end
local function name_at(place) return string.match(place, '^[^:]*:%d+:(.*)') end

local function charge(name, bytes)
  local size = string.format('%d', bytes)
  call('HINCRBY', data, 'size', size)
  local tenant = tenant_of(name)
  if tonumber(call('ZINCRBY', sizes, size, tenant)) <= 0 then call('ZREM', sizes, tenant) end
end

local function begin_life(name, response)
  response.expiry = now + lifetime
  write('response:' .. name, response)
  call('ZADD', order, 0, place(name, response.expiry))
  for _, key in ipairs(KEYS) do call('PEXPIRE', key, ARGV[3]) end
end

local function drop(name)
  local response = read('response:' .. name)
  if not response then return end
  local freed, key = OVERHEAD + call('HSTRLEN', data, 'json:' .. name), response.turn
  call('HDEL', data, 'response:' .. name, 'json:' .. name)
  call('ZREM', order, place(name, response.expiry))
  while key ~= '' do
    local turn = read('turn:' .. key)
    turn.users = turn.users - 1
    if turn.users > 0 then write('turn:' .. key, turn) break end
    call('HDEL', data, 'turn:' .. key, 'input:' .. key, 'output:' .. key)
    freed, key = freed + turn.size, turn.parent
  end
  charge(name, -freed)
end

local function room()
  local memory = call('INFO', 'memory')
  local most = tonumber(string.match(memory, 'maxmemory:(%d+)'))
  local used = tonumber(string.match(memory, 'used_memory:(%d+)'))
  return most > 0 and math.min(limit, total() + SHARE * most - used) or limit, most
end

local function evict_down_to(size)
  local count = 0
  while count < MAX_DROPS and total() > math.max(0, size) do
    local tenant = call('ZREVRANGE', sizes, 0, 0)[1]
    drop(name_at(call('ZRANGEBYLEX', order, '[' .. tenant .. ':', '+', 'LIMIT', 0, 1)[1]))
    count = count + 1
  end
  return count
end

if action == 'put' then
  local key, turns, chain_size, parent, input, output, json = unpack(ARGV, 6)
  local size, allowed = OVERHEAD + #input + #output, room()
  if chain_size + #json > allowed then return {'redis_full', 0} end
  if parent ~= '' then
    local before = read('turn:' .. parent)
    if not before then return {'history_gone', 0} end
    before.users = before.users + 1
    write('turn:' .. parent, before)
  end
  drop(name)
  call('HSET', data, 'input:' .. key, input, 'output:' .. key, output, 'json:' .. name, json)
  write('turn:' .. key, {parent = parent, users = 1, size = size})
  charge(name, size + OVERHEAD + #json)
  begin_life(name, {turn = key, turns = tonumber(turns), size = tonumber(chain_size)})
  return {'stored', evict_down_to(allowed)}
elseif action == 'items' then
  local found, key = {}, name
  while key ~= '' do
    local turn = read('turn:' .. key)
    if not turn then return false end
    found[#found + 1] = call('HGET', data, 'output:' .. key)
    found[#found + 1] = call('HGET', data, 'input:' .. key)
    key = turn.parent
  end
  return found
elseif action == 'sweep' then
  local left, allowed, most = MAX_DROPS, room()
  local evictions = evict_down_to(allowed)
  for _, tenant in ipairs(call('ZRANGE', sizes, 0, -1)) do
    local last = string.format('(%s:%015.0f', tenant, now)
    for _, each in ipairs(call('ZRANGEBYLEX', order, '[' .. tenant .. ':', last, 'LIMIT', 0, left)) do
      drop(name_at(each))
      left = left - 1
    end
  end
  return {total(), most, evictions}
end

local response = read('response:' .. name)
if not response or response.expiry <= now then return false end
if action == 'get' then
  return call('HGET', data, 'json:' .. name)
elseif action == 'delete' then
  drop(name)
elseif action == 'renew' then
  call('ZREM', order, place(name, response.expiry))
  begin_life(name, response)
end
return {response.turn, response.turns, response.size}
"""
_SCRIPT = (_CONSTANTS + _ACTIONS).encode()


class RedisResponses:
    """Its calls raise StoreError if Redis fails."""

    def __init__(self, link: RedisLink, prefix: str, lifetime_s: float, limit: int) -> None:
        """It owns the link, on which a long history holds up no lease or booking."""
        self.size = self.evictions = 0
        self._link = link
        self._keys = [f"{prefix}{{responses}}:{name}" for name in ("data", "order", "sizes")]
        self._lifetime_ms = min(math.ceil(lifetime_s * 1000), _LONGEST_LIFETIME_MS)
        self._limit = limit
        self._max_memory = 0

    async def put(self, new: NewResponse) -> StoreOutcome:
        size = new.chain.size + len(new.json)
        if size > self._limit // 2 or 0 < self._max_memory * _LARGEST_SHARE < size:
            return StoreOutcome.TOO_LARGE
        fields = *new.chain, new.parent, new.input, new.output, new.json
        try:
            outcome, evictions = await self._run("put", _name(new.tenant, new.id), *fields)
        except StoreFullError:
            return StoreOutcome.REDIS_FULL
        self.evictions += evictions
        # A call evicts only so many, and one large response can take the room of many thousands.
        while evictions == MAX_DROPS_PER_CALL:
            evictions = await self._sweep()
        return StoreOutcome(outcome.decode())

    async def get(self, tenant: str, response_id: str) -> bytes | None:
        return await self._run("get", _name(tenant, response_id)) or None

    async def chain(self, tenant: str, response_id: str, renews: bool) -> Chain | None:
        found = await self._run("renew" if renews else "chain", _name(tenant, response_id))
        return Chain(found[0].decode(), found[1], found[2]) if found else None

    async def items(self, chain: Chain) -> list[bytes] | None:
        found = await self._run("items", chain.turn)
        return found[::-1] if found else None

    async def delete(self, tenant: str, response_id: str) -> bool:
        return bool(await self._run("delete", _name(tenant, response_id)))

    async def sweep(self) -> None:
        await self._sweep()

    async def close(self) -> None:
        await self._link.close()

    async def _sweep(self) -> int:
        self.size, self._max_memory, evictions = await self._run("sweep")
        self.evictions += evictions
        return int(evictions)

    async def _run(self, action: str, *arguments: Argument) -> Any:
        common = action, time.time_ns() // 10**6, self._lifetime_ms, self._limit
        return await self._link.call("EVAL", _SCRIPT, len(self._keys), *self._keys, *common, *arguments)


def _name(tenant: str, response_id: str) -> str:
    """A tenant's name has no colon. The id is hashed, since a client can choose it."""
    return f"{tenant}:{hashlib.sha256(response_id.encode(errors='replace')).hexdigest()[:32]}"
