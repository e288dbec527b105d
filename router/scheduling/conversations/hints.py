"""Reads the name that a client gives to its conversation."""

from xxhash import xxh3_64_intdigest

from kvrouter.router.http.headers import Headers
from kvrouter.router.protocol.body import Body

_HEADERS = frozenset(
    (b"x-claude-code-session-id", b"session-id", b"thread-id", b"x-session-id", b"x-smg-routing-key")
)


def session_of(headers: Headers, body: Body) -> int:
    """A hash of the name, so that the client's text is neither kept nor shared. 0 if there is none."""
    named = next((value for name, value in headers if name in _HEADERS), None)
    if not named and (key := body.text("prompt_cache_key")):
        named = key.encode(errors="replace")
    return session_hash(named) if named else 0


def session_hash(name: bytes) -> int:
    return xxh3_64_intdigest(name)
