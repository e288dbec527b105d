"""Which headers pass between a client and an engine."""

Headers = list[tuple[bytes, bytes]]

REQUEST_ID = b"x-request-id"
_AUTHORIZATION = b"authorization"
ANTHROPIC_KEY = b"x-api-key"
JSON_TYPE = b"application/json"

_HOP_BY_HOP = frozenset(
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
# Engines, their sidecars and other routers take a host or a rank from these, so clients may not set them.
_ROUTING_PREFIXES = (
    b"x-data-parallel-",
    b"x-dp-rank",
    b"x-encoder-host",
    b"x-gateway-destination-",
    b"x-override-",
    b"x-prefill-",
    b"x-prefiller-",
    b"x-smg-target-",
    b"x-worker-instance-",
)
# Dropping accept-encoding keeps the reply uncompressed, so that the router can read it.
# Dropping origin keeps an engine from adding CORS headers, which by default admit every site.
_NOT_FOR_ENGINES = _HOP_BY_HOP | {
    b"accept-encoding",
    b"content-encoding",
    b"content-type",
    b"expect",
    b"host",
    b"origin",
}
_NOT_WITH_WORKER_KEY = _NOT_FOR_ENGINES | {_AUTHORIZATION, ANTHROPIC_KEY}
_NOT_FOR_CLIENTS = _HOP_BY_HOP | {b"date", b"server"}


def bearer(key: str | None) -> Headers:
    return [(_AUTHORIZATION, b"Bearer " + key.encode())] if key else []


def for_engine(headers: Headers, credentials: Headers | None, content_type: bytes = JSON_TYPE) -> Headers:
    """With `credentials` None, the client's own authorization passes through."""
    dropped = _NOT_FOR_ENGINES if credentials is None else _NOT_WITH_WORKER_KEY
    for name, value in headers:
        if name == b"connection" and value != b"keep-alive":  # It may name more hop-by-hop headers.
            dropped |= {each.strip() for each in value.lower().split(b",")}
    kept = [each for each in headers if each[0] not in dropped and not each[0].startswith(_ROUTING_PREFIXES)]
    return [*kept, (b"content-type", content_type), *(credentials or ())]


def for_client(headers: Headers) -> Headers:
    return [each for each in headers if each[0] not in _NOT_FOR_CLIENTS]
