"""The ways in which an HTTP request to an engine fails."""

import msgspec

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
"""What msgspec raises on bytes that are not JSON of the expected type."""


class UpstreamError(Exception):
    """A request to an engine failed."""


class UnreachableError(UpstreamError):
    """No connection was made, so the engine saw nothing."""


class MaybeUnreachableError(UnreachableError):
    """Connecting timed out, or DNS failed. A paused engine with a full backlog also times out."""


class OutOfSocketsError(UpstreamError):
    """The router is out of file descriptors or ports. The engine is not at fault."""


class SenderLostError(UpstreamError):
    """The engine is waiting for KV from a prefill worker that has gone."""


class NoReplyError(UpstreamError):
    """The connection ended before any byte of a reply. The engine may or may not have acted."""


class SilenceError(UpstreamError):
    """The router gave up on an engine that had stopped making progress."""


class MovedError(UpstreamError):
    """The router cut a request to a hung engine early, because another worker can serve it."""


class DrainedError(UpstreamError):
    """The router moved a request off a sound worker that is about to go."""


class LeaseLapsingError(UpstreamError):
    """A decode engine has been silent for so long that prefill may free the KV before it is read."""
