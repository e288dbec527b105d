"""The ways in which an exchange with an engine fails."""

import msgspec

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
"""What decoding raises on bytes that are not of the expected form."""


class UpstreamError(Exception):
    """An exchange with an engine failed."""


class UnreachableError(UpstreamError):
    """No connection was made, so the engine saw nothing."""


class MaybeUnreachableError(UnreachableError):
    """The host may be gone. Or its engine is only paused with a full backlog, or DNS has failed for now."""


class OutOfSocketsError(UpstreamError):
    """This process or host has none left, which says nothing about the engine."""


class SenderLostError(UpstreamError):
    """The engine is waiting for KV from a prefill worker that has gone."""


class NoReplyError(UpstreamError):
    """The connection ended before any byte of a reply. The engine may or may not have acted."""


class SilenceError(UpstreamError):
    """We gave up on an engine that had stopped making progress."""


class MovedError(UpstreamError):
    """We took the request away from a hung engine, since another can serve it."""


class LeaseLapsingError(UpstreamError):
    """A decode engine has been silent for so long that prefill may free the KV before it is read."""
