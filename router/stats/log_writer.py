"""Writes log lines from a thread, so that a stderr that is slow or unread never blocks the event loop."""

import atexit
import os
import select
import threading
import time
from collections import Counter, deque
from enum import StrEnum, auto
from functools import cache

MAX_ROUTINE_LINES = 10_000
_MAX_LINES = 12_000  # The rest is for warnings and errors.
_GATHER_S = 0.02  # Waking the thread for each line would cost more than making the line.
_EXIT_TIMEOUT_S = 2.0


class LogDrop(StrEnum):
    QUEUE_FULL = auto()
    WRITE_FAILED = auto()


class LogWriter:
    def __init__(self, descriptor: int) -> None:
        self.dropped = Counter(dict.fromkeys(LogDrop, 0))
        self._descriptor = descriptor
        self._ending = b""
        self._lines: deque[bytes] = deque()
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="log-writer", daemon=True)
        self._thread.start()

    def write(self, line: bytes, is_routine: bool = False) -> None:
        """`line` has no line break. Routine lines are the first to be dropped."""
        if len(self._lines) >= (MAX_ROUTINE_LINES if is_routine else _MAX_LINES):
            self.dropped[LogDrop.QUEUE_FULL] += 1
            return
        self._lines.append(line)
        if not self._wake.is_set():
            self._wake.set()

    def name_process(self, number: int) -> None:
        """Add the field `process` to every line, which must be a JSON object."""
        self._ending = b',"process":%d}' % number

    def close(self) -> None:
        """Waits briefly for the remaining lines to be written."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(_EXIT_TIMEOUT_S)

    def _run(self) -> None:
        while self._lines or not self._is_closing:
            self._wake.wait()
            time.sleep(_GATHER_S)
            self._wake.clear()
            lines = [self._lines.popleft() for _ in range(len(self._lines))]
            if self._ending:
                lines = [line[:-1] + self._ending for line in lines]
            self._send(b"\n".join([*lines, b""]))

    def _send(self, batch: bytes) -> None:
        rest = memoryview(batch)
        while rest:
            # A pipe takes this much in one piece, so that several processes' lines cannot get mixed.
            start = len(batch) - len(rest)
            end = batch.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or batch.index(b"\n", start) + 1
            try:
                rest = rest[os.write(self._descriptor, rest[: end - start]) :]
            except BlockingIOError:  # Another process that shares the pipe has made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:
                self.dropped[LogDrop.WRITE_FAILED] += bytes(rest).count(b"\n")
                return


@cache
def stderr_writer() -> LogWriter:
    writer = LogWriter(2)
    atexit.register(writer.close)
    return writer
