"""Who may call which routes."""

import hmac
from urllib.parse import urlsplit

from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError
from kvrouter.router.http.address import is_loopback
from kvrouter.router.http.headers import ANTHROPIC_KEY
from kvrouter.router.pipeline.call import Call

_PROXY_HEADERS = (
    b"forwarded",
    b"via",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-proto",
    b"x-real-ip",
)


def check_client(call: Call, settings: Settings) -> None:
    if settings.api_key:
        if not hmac.compare_digest(call.header(ANTHROPIC_KEY, b""), settings.api_key.encode()):
            _check_bearer(call, settings.api_key, "API key")
        return
    # Only browsers send these. Other clients may know us by any name, such as that of a Service.
    is_from_page = call.header(b"origin") or call.header(b"sec-fetch-site", b"none") != b"none"
    if is_from_page and (_is_cross_site(call) or (is_loopback(settings.host) and not _names_loopback(call))):
        raise ApiError(
            403, "cross_origin", "Without --api-key, /v1 refuses requests from other sites' pages."
        )


def check_admin(call: Call, settings: Settings) -> None:
    if settings.admin_key:
        _check_bearer(call, settings.admin_key, "admin key")
        return
    if not is_loopback(settings.host):
        raise ApiError(403, "admin_key_required", "Off loopback, the admin API needs --admin-key to be set.")
    # A proxy opens loopback to all who can reach it. A bare nginx adds no header, but speaks HTTP/1.0.
    if not call.is_modern or any(call.header(name) is not None for name in _PROXY_HEADERS):
        message = "Through a proxy, or over HTTP/1.0, the admin API needs --admin-key to be set."
        raise ApiError(403, "admin_key_required", message)
    if _is_cross_site(call) or not _names_loopback(call):
        message = "Without --admin-key, the admin API refuses requests from other sites and host names."
        raise ApiError(403, "cross_origin", message)


def _is_cross_site(call: Call) -> bool:
    if site := call.header(b"sec-fetch-site"):  # The browser's own word, which holds behind any proxy.
        return site not in (b"none", b"same-origin")
    # Over plain HTTP, browsers send only the origin. An ingress may have changed the scheme and the host.
    origin = call.header(b"origin")
    hosts = call.header(b"host"), call.header(b"x-forwarded-host")
    return origin is not None and origin.partition(b"://")[2] not in hosts


def _names_loopback(call: Call) -> bool:
    """Any page open in the operator's browser can reach loopback, also under a name that it controls."""
    host = call.header(b"host", b"").decode("latin-1")
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _check_bearer(call: Call, key: str, name: str) -> None:
    scheme, _, token = call.header(b"authorization", b"").partition(b" ")
    if not (hmac.compare_digest(token.strip(), key.encode()) and scheme.lower() == b"bearer"):
        raise ApiError(401, "invalid_api_key", f"Send the {name} as 'Authorization: Bearer KEY'.")
