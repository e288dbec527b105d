"""A leg is one HTTP request to one rank. A split request has a prefill leg and a decode leg."""

import time
from collections.abc import Callable
from enum import StrEnum
from typing import Self

from kvrouter.router.errors import ApiError
from kvrouter.router.http.connection import Response
from kvrouter.router.http.errors import (
    DrainedError,
    LeaseLapsingError,
    MaybeUnreachableError,
    MovedError,
    NoReplyError,
    SilenceError,
    UnreachableError,
    UpstreamError,
)
from kvrouter.router.protocol.outputs import EngineError, error_despite_200
from kvrouter.router.protocol.stream import Chunk, StreamReader
from kvrouter.router.stats.spans import Span
from kvrouter.router.workers.progress import OpenReply, ProgressTracker
from kvrouter.router.workers.worker import Rank

_MAX_REPLY_BYTES = 512 * 2**20
_MAX_PREAMBLE_BYTES = 64 * 2**20


class Fault(StrEnum):
    """Why a leg failed. The values are metric labels."""

    UNREACHABLE = "unreachable"
    NO_REPLY = "no_reply"
    BROKEN = "broken_reply"
    HUNG = "hung"
    DRAINED = "drained"
    """The router moved the request off a worker that is about to go. Nothing is at fault."""
    SERVER_ERROR = "server_error"
    BUSY = "busy"
    NOT_FOUND = "not_found"
    """The worker lacks a model or a route that we thought it had."""
    BAD_REQUEST = "refused"
    """The request is at fault, not the worker."""


_FAULT_OF_ERROR = {
    UnreachableError: Fault.UNREACHABLE,
    MaybeUnreachableError: Fault.UNREACHABLE,
    NoReplyError: Fault.NO_REPLY,
    SilenceError: Fault.HUNG,
    MovedError: Fault.HUNG,
    LeaseLapsingError: Fault.HUNG,
    DrainedError: Fault.DRAINED,
}


class LegError(ApiError):
    """A leg's failure. The client gets it unless a retry succeeds."""

    def __init__(self, rank: Rank, fault: Fault, cause: str, status: int = 502) -> None:
        super().__init__(status, "worker_failed", f"Worker '{rank.worker.id}' failed: {cause.rstrip('.')}.")
        self.rank = rank
        self.fault = fault
        self.cause = cause
        self.kind: type[UpstreamError] | None = None
        """How the connection failed, if it did."""
        self.answer: tuple[Response, bytes] | None = None
        """The engine's own error reply and its body, which the client gets unchanged."""

    @classmethod
    def of(cls, rank: Rank, error: UpstreamError) -> "LegError":
        fault = _FAULT_OF_ERROR.get(type(error), Fault.BROKEN)
        failure = cls(rank, fault, str(error), 504 if fault is Fault.HUNG else 502)
        failure.kind = type(error)
        return failure

    @classmethod
    def reported(cls, rank: Rank, error: EngineError) -> "LegError":
        return cls(rank, _fault_of_status(error.status), error.message, error.status)


def _fault_of_status(status: int) -> Fault:
    if status in (429, 503):
        return Fault.BUSY
    if status == 404:
        return Fault.NOT_FOUND
    return Fault.SERVER_ERROR if status >= 500 and status != 501 else Fault.BAD_REQUEST


class Leg:
    """Owns its response until `close`, or until the end of `with leg:`. Closing twice is safe."""

    __slots__ = (
        "_progress",
        "_reply",
        "_span",
        "first",
        "first_chunk",
        "is_stream",
        "rank",
        "reader",
        "response",
    )

    def __init__(self, rank: Rank, reply: OpenReply, span: Span | None) -> None:
        self.rank = rank
        self.response = reply.response
        self.is_stream = False
        self.first = b""
        """The whole reply, or a stream's events up to and including its first output."""
        self.reader: StreamReader  # Only a stream has a reader and a first chunk.
        self.first_chunk: Chunk
        """`first`, with what the reader found in it."""
        self._reply = reply
        self._span = span
        self._progress = rank.progress

    @classmethod
    def unwatched(cls, rank: Rank, response: Response) -> "Leg":
        """For a reply that says nothing of whether the rank's scheduler makes progress."""
        reply = OpenReply(response, time.monotonic(), 0.0, lambda: False)
        leg = cls(rank, reply, None)
        leg._progress = ProgressTracker()
        leg._progress.opened(reply)
        return leg

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error.fault if isinstance(error, LegError) else None)

    async def begin(self, uses_our_key: bool) -> None:
        """Wait for the first output. If anything else comes, close the leg and raise LegError."""
        try:
            await self._read_first()
            self._check_reply(uses_our_key)
        except BaseException:
            with self:
                raise
        self._progress.output_began(self._reply, time.monotonic())

    async def _read_first(self) -> None:
        response = self.response
        try:
            await response.wait_for_head()
            if response.status == 200 and response.header(b"content-type").startswith(b"text/event-stream"):
                self.is_stream = True
                self.first = await self._first_events()
            else:
                self.first = await response.read_all(_MAX_REPLY_BYTES)
        except UpstreamError as error:
            raise LegError.of(self.rank, error) from error

    def _check_reply(self, uses_our_key: bool) -> None:
        response = self.response
        if response.status in (401, 403) and uses_our_key:
            raise LegError(
                self.rank, Fault.SERVER_ERROR, f"it answered {response.status} to the router's key"
            )
        if response.status != 200:
            refusal = LegError(self.rank, _fault_of_status(response.status), f"it answered {response.status}")
            refusal.answer = response, self.first
            raise refusal
        # The plain text of a silent recording is empty.
        if not (self.first or response.header(b"content-type").startswith(b"text/plain")):
            raise LegError(self.rank, Fault.BROKEN, "its reply is empty")
        if not self.is_stream and (failure := error_despite_200(self.first)):
            raise LegError.reported(self.rank, failure)

    async def _first_events(self) -> bytes:
        reader = self.reader = StreamReader()
        chunk = self.first_chunk = Chunk()
        while len(chunk.data) < _MAX_PREAMBLE_BYTES and (data := await self.response.read()):
            chunk.extend(reader.feed(data))
            if reader.has_output:
                return chunk.data
            if reader.error:
                raise LegError.reported(self.rank, reader.error)
        raise UpstreamError("its stream ended before any output")

    async def more(self) -> bytes:
        """The stream's next whole events, or b"" at the end of the reply. For a leg that is not relayed.

        Raises LegError if the stream breaks or has an error event.
        """
        try:
            while self.is_stream and not self.reader.error and (data := await self.response.read()):
                chunk = self.reader.feed(data)
                if chunk.events:
                    self.note_output(time.monotonic())
                    return chunk.data
        except UpstreamError as error:
            raise LegError.of(self.rank, error) from None
        if self.is_stream and self.reader.error:
            raise LegError.reported(self.rank, self.reader.error)
        return b""

    def note_output(self, now: float) -> None:
        """Tells the stall detector that this reply, and so its rank, is making progress."""
        self._reply.heard_at = self._progress.progress_at = now

    def note_resumed(self, now: float) -> None:
        """A slow client made us stop reading, so the pause must not count as the engine's stall."""
        self._reply.heard_at = now

    def on_move(self, move: Callable[[UpstreamError], None] | None) -> None:
        """`move` is called again and again while the rank is hung, or its requests are to leave it."""
        self._reply.move = move

    def close(self, fault: Fault | None = None) -> None:
        self._reply.move = None
        self._progress.closed(self._reply)
        self.response.close()
        if self._span:
            self._span.end(fault)
