"""Reading a client's request, within our limits."""

import asyncio

from starlette.types import Receive, Scope

from events.pacing import Pacer
from router.api.access import header
from router.config.settings import Settings
from router.errors import ApiError
from router.proxy.body import Body, checks
from router.proxy.nesting import SLICE_BYTES

_MIB = 2**20


class ClientLeftError(Exception):
    pass


async def read_json(scope: Scope, receive: Receive, settings: Settings) -> Body:
    raw = await read_body(scope, receive, settings.max_body_bytes, settings.upload_timeout)
    steps = checks(raw, settings.max_json_depth)
    if len(raw) > SLICE_BYTES:
        await Pacer().run(
            steps
        )  # A thread would hold the interpreter, and the loop waits for it at each call.
    else:
        list(steps)
    return Body(raw, is_checked=True)


async def read_body(scope: Scope, receive: Receive, limit: int, seconds_per_mib: float) -> bytes:
    declared = int(header(scope, b"content-length").lstrip(b"0") or 0)
    size = 0
    parts: list[bytes] = []
    try:
        async with asyncio.timeout(seconds_per_mib) as deadline:
            while max(size, declared) <= limit:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientLeftError
                parts.append(message.get("body", b""))
                size += len(parts[-1])
                if size <= limit and not message.get("more_body"):
                    return b"".join(parts)
                if size % _MIB < len(parts[-1]):
                    deadline.reschedule(asyncio.get_running_loop().time() + seconds_per_mib)
    except TimeoutError:
        advice = f"The body came too slowly: each MiB of it may take {seconds_per_mib:g} s."
        raise ApiError(408, "upload_stalled", advice) from None
    raise ApiError(413, "body_too_large", f"The request body is over the limit of {limit} bytes.")
