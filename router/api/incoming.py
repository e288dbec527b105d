"""Reading a client's request."""

import asyncio

from starlette.types import Receive, Scope

from router.api.access import header
from router.errors import ApiError

_UPLOAD_STALL_S = 60.0


class ClientLeftError(Exception):
    pass


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    declared = header(scope, b"content-length")
    size = 0
    parts: list[bytes] = []
    while max(size, int(declared or 0)) <= limit:
        try:
            async with asyncio.timeout(_UPLOAD_STALL_S):
                message = await receive()
        except TimeoutError:
            raise ApiError(
                408, "upload_stalled", f"No more of the body came for {_UPLOAD_STALL_S:g} s."
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size <= limit and not message.get("more_body"):
            return b"".join(parts)
    raise ApiError(413, "body_too_large", f"The request body is over the limit of {limit} bytes.")
