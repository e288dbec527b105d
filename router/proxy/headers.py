"""Which headers pass between a client and an engine."""

from router.proxy.connection import Headers

REQUEST_ID = b"x-request-id"
RANK = b"x-data-parallel-rank"
_AUTHORIZATION = b"authorization"

_OWN_TO_EACH_HOP = frozenset(
    {
        b"connection",
        b"content-length",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
        REQUEST_ID,
    }
)
# Without accept-encoding the reply stays readable, which the hand-off and the event framing need.
_NOT_FOR_ENGINES = _OWN_TO_EACH_HOP | {b"accept-encoding", b"content-type", b"expect", b"host", RANK}
_NOT_FOR_CLIENTS = _OWN_TO_EACH_HOP | {b"date", b"server"}


def bearer(key: str | None) -> Headers:
    return [(_AUTHORIZATION, b"Bearer " + key.encode())] if key else []


def for_engine(headers: Headers, credentials: Headers | None) -> Headers:
    """With `credentials` None, the client's own authorization passes through."""
    dropped = _NOT_FOR_ENGINES if credentials is None else _NOT_FOR_ENGINES | {_AUTHORIZATION}
    for name, value in headers:
        if name == b"connection":
            dropped |= {each.strip() for each in value.lower().split(b",")}
    # SGLang can be set to take hand-off hosts from x-override-* headers.
    kept = [each for each in headers if each[0] not in dropped and not each[0].startswith(b"x-override-")]
    return [*kept, (b"content-type", b"application/json"), *(credentials or ())]


def for_client(headers: Headers) -> Headers:
    return [each for each in headers if each[0] not in _NOT_FOR_CLIENTS]
