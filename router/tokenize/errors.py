"""Why a request has no tokens."""

import struct

MALFORMED = (TypeError, ValueError, AttributeError, LookupError, RecursionError, struct.error)
"""What reading a request raises if its fields are not of the expected types."""


class NoTokensError(Exception):
    """The argument is the reason to count."""
