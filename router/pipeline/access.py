"""Who may call which routes."""

import hmac
from urllib.parse import urlsplit

from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError
from kvrouter.router.http.address import is_loopback
from kvrouter.router.http.headers import ANTHROPIC_KEY, Headers

_PROXY_HEADERS = (
    b"forwarded",
    b"via",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-proto",
    b"x-real-ip",
)


def offered_keys(raw_headers: Headers) -> list[bytes]:
    """Anthropic's clients send the key in a header of their own."""
    headers = dict(reversed(raw_headers))
    return [key for key in (headers.get(ANTHROPIC_KEY), _bearer_token(headers)) if key]


def wrong_key(name: str) -> ApiError:
    return ApiError(
        401, "invalid_api_key", f"The {name} is missing or wrong. Send it as 'Authorization: Bearer KEY'."
    )


def check_not_from_other_site(raw_headers: Headers, settings: Settings) -> None:
    """For a router that asks clients for no key."""
    headers = dict(reversed(raw_headers))
    if settings.cors_origin and headers.get(b"origin", b"").decode("latin-1") in settings.cors_origin:
        return
    # Only browsers send these. Other clients may know us by any name, such as that of a Service.
    is_from_page = headers.get(b"origin") or headers.get(b"sec-fetch-site", b"none") != b"none"
    if is_from_page and (
        _is_cross_site(headers) or (is_loopback(settings.host) and not _names_loopback(headers))
    ):
        message = "Without --api-key, /v1 refuses other sites' pages that --cors-origin does not name."
        raise ApiError(403, "cross_origin", message)


def check_admin(raw_headers: Headers, http_version: str, settings: Settings) -> None:
    headers = dict(reversed(raw_headers))
    if settings.admin_key:
        if not hmac.compare_digest(_bearer_token(headers), settings.admin_key.encode()):
            raise wrong_key("admin key")
        return
    if not is_loopback(settings.host):
        raise ApiError(403, "admin_key_required", "Off loopback, the admin API needs --admin-key to be set.")
    # A proxy opens loopback to all who can reach it. A bare nginx adds no header, but speaks HTTP/1.0.
    if http_version != "1.1" or any(name in headers for name in _PROXY_HEADERS):
        message = "Through a proxy, or over HTTP/1.0, the admin API needs --admin-key to be set."
        raise ApiError(403, "admin_key_required", message)
    if _is_cross_site(headers) or not _names_loopback(headers):
        message = "Without --admin-key, the admin API refuses requests from other sites and host names."
        raise ApiError(403, "cross_origin", message)


def _is_cross_site(headers: dict[bytes, bytes]) -> bool:
    if site := headers.get(b"sec-fetch-site"):  # Set by the browser, so no proxy changes it.
        return site not in (b"none", b"same-origin")
    # Over plain HTTP, browsers send only the origin. An ingress may have changed the scheme and the host.
    origin = headers.get(b"origin")
    hosts = headers.get(b"host"), headers.get(b"x-forwarded-host")
    return origin is not None and origin.partition(b"://")[2] not in hosts


def _names_loopback(headers: dict[bytes, bytes]) -> bool:
    """Any page open in the operator's browser can reach loopback, also under a name that it controls."""
    host = headers.get(b"host", b"").decode("latin-1")
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _bearer_token(headers: dict[bytes, bytes]) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""
