"""Serves the page and its assets. They hold no data, so they need no key; the page asks the admin API."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse, RedirectResponse

# The host's own table of types is not used, since browsers refuse a module that it calls plain text.
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser itself refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_PAGE = (files(__package__) / "page.html").read_bytes()
_ASSETS = {
    file.name: (file.read_bytes(), media_type)
    for file in (files(__package__) / "static").iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}

dashboard = APIRouter(tags=["dashboard"])


@dashboard.get("/dashboard", response_class=HTMLResponse)
async def show_page() -> Response:
    """The live page for operators."""
    return HTMLResponse(_PAGE, headers=_HEADERS)


@dashboard.get("/dashboard/", include_in_schema=False)
async def drop_slash() -> Response:
    """The framework's own redirect is absolute, which would lose a proxy's path prefix."""
    return RedirectResponse("../dashboard")


@dashboard.get("/dashboard/{name}", include_in_schema=False)
async def send_asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    content, media_type = _ASSETS[name]
    return Response(content, headers=_HEADERS, media_type=media_type)
