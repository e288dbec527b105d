"""Inflates a compressed request body in small steps, so that its size can be checked as it grows."""

import zlib
from collections.abc import Iterator

from kvrouter.router.errors import ApiError

_ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# zlib copies the input that a step leaves over, so it is given little at a time.
_INPUT_BYTES = 16 * 1024
_OUTPUT_BYTES = 128 * 1024


class Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields after each step, even one without output. Raises ApiError if the data is damaged."""
        for at in range(0, len(data), _INPUT_BYTES):
            rest = data[at : at + _INPUT_BYTES]
            while rest:
                if self._member.eof:  # A gzip file may have several members.
                    self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
                member = self._member
                try:
                    yield member.decompress(rest, _OUTPUT_BYTES)
                except zlib.error as error:
                    raise _damaged(str(error).rpartition(": ")[2]) from None
                rest = member.unused_data if member.eof else member.unconsumed_tail

    def finish(self) -> None:
        if not self._member.eof:
            raise _damaged("it is cut short")


def inflater_for(content_encoding: bytes) -> Inflater | None:
    """None if the body is not compressed. Raises ApiError for an encoding that we do not take."""
    names = [name for name in content_encoding.lower().replace(b",", b" ").split() if name != b"identity"]
    if not names:
        return None
    if len(names) > 1 or names[0] not in _ENCODINGS:
        given = content_encoding[:100].decode("latin-1")
        message = f"The Content-Encoding '{given}' is not supported. Use gzip, deflate or none."
        raise ApiError(415, "unsupported_encoding", message)
    return Inflater()


def _damaged(cause: str) -> ApiError:
    return ApiError(400, "invalid_encoding", f"The request body does not fit its Content-Encoding: {cause}.")
