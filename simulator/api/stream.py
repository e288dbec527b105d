"""Server-sent events, and the faults that end, cut or stall them."""

import math
from typing import Any

import msgspec

from kvrouter.simulator.faults import Faults
from kvrouter.simulator.http.server import Exchange


class StepError(Exception):
    """The engine core failed while the reply was being streamed."""


class EventStream:
    def __init__(self, exchange: Exchange, faults: Faults, *, named: bool) -> None:
        self._exchange = exchange
        self._break_after = faults.break_after_chunks
        self._stall_after = faults.stall_after_chunks
        self._error_after = faults.error_after_chunks
        self._end_after = faults.end_after_chunks
        self._bytes_left = faults.breaks_after_bytes.pop(0) if faults.breaks_after_bytes else math.inf
        self._named = named
        self._begun = False
        self._sent = 0

    async def begin(self) -> None:
        if not self._begun:
            self._begun = True
            await self._exchange.begin_stream()
            await self._inject_faults()

    async def send(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            name = f"event: {event['type']}\n".encode() if self._named else b""
            await self._write(name + b"data: " + msgspec.json.encode(event))

    async def send_done(self) -> None:
        if not self._named:
            await self._write(b"data: [DONE]")

    async def _write(self, event: bytes) -> None:
        await self.begin()
        event += b"\n\n"
        if len(event) >= self._bytes_left:
            await self._exchange.write(event[: int(self._bytes_left)])
            await self._exchange.cut()
        await self._exchange.write(event)
        self._bytes_left -= len(event)
        self._sent += 1
        await self._inject_faults()

    async def _inject_faults(self) -> None:
        if self._sent == self._break_after:
            await self._exchange.cut()
        if self._sent == self._stall_after:
            await self._exchange.hang()
        if self._sent == self._error_after:
            raise StepError
        if self._sent == self._end_after:
            await self._exchange.end_stream()
            await self._exchange.hang()
