"""Lets the pages of the origins named in --cors-origin call the clients' routes, and no others."""

from collections.abc import Collection, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

_EXPOSED_HEADERS = (
    *("x-request-id", "x-kvrouter-prefill", "x-kvrouter-decode", "x-kvrouter-cached-tokens", "retry-after"),
    *(
        f"x-ratelimit-{figure}-{unit}"
        for figure in ("limit", "remaining", "reset")
        for unit in ("requests", "tokens")
    ),
    "*",  # For all others, such as an engine's own.
)


def with_cors(app: ASGIApp, origins: Collection[str], routes: Sequence[BaseRoute]) -> ASGIApp:
    if not origins:
        return app
    for_pages = CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        expose_headers=_EXPOSED_HEADERS,
    )

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_from_page = b"origin" in dict(scope["headers"])
        is_shared = is_from_page and any(route.matches(scope)[0] is not Match.NONE for route in routes)
        await (for_pages if is_shared else app)(scope, receive, send)

    return choose
