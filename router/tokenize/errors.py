"""Why a request has no tokens."""

import struct

from kvrouter.router.engines.prompts.chat import ConversionTooLargeError
from kvrouter.router.tokenize.counters import TokenizeReason

MALFORMED = (TypeError, ValueError, AttributeError, LookupError, RecursionError, struct.error)
"""What reading a request raises if its fields are not of the expected types."""


class NoTokensError(Exception):
    def __init__(self, reason: TokenizeReason) -> None:
        super().__init__(reason)
        self.reason = reason


def reason_for(error: Exception) -> TokenizeReason:
    if isinstance(error, NoTokensError):
        return error.reason
    is_too_large = isinstance(error, ConversionTooLargeError)
    return TokenizeReason.TOO_LARGE if is_too_large else TokenizeReason.UNREADABLE_REQUEST
