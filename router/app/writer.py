"""Writes to a client's socket with fewer system calls, or at a cheaper moment."""

import asyncio

from kvrouter.router.http.batch import Batch


class Writer:
    """Bytes go out in the order in which they were given, by whichever method."""

    __slots__ = ("_batch", "_kept", "_transport", "joins_next")

    def __init__(self, transport: asyncio.Transport, batch: Batch) -> None:
        self.joins_next = False
        """uvicorn writes a head and its body apart, which costs a system call and wakes the client twice."""
        self._transport = transport
        self._batch = batch
        self._kept = b""

    def write(self, data: bytes) -> None:
        self._kept += data
        if self.joins_next:
            self.joins_next = False
        else:
            self.flush()

    def write_in_batch(self, data: bytes) -> None:
        self._kept += data
        self._batch.add(self.flush)

    def flush(self) -> None:
        data, self._kept = self._kept, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)
