"""Who may call which routes."""

import hmac
from urllib.parse import urlsplit

from starlette.types import Scope

from router.config.settings import Settings
from router.errors import ApiError
from router.proxy.address import is_loopback
from router.proxy.headers import ANTHROPIC_KEY


def header(scope: Scope, name: bytes) -> bytes:
    for key, value in scope["headers"]:
        if key == name:
            return bytes(value)
    return b""


def check_client(scope: Scope, settings: Settings) -> None:
    if settings.api_key and not hmac.compare_digest(header(scope, ANTHROPIC_KEY), settings.api_key.encode()):
        _check_bearer(scope, settings.api_key, "API key")


def check_admin(scope: Scope, settings: Settings) -> None:
    if settings.admin_key:
        _check_bearer(scope, settings.admin_key, "admin key")
        return
    if not is_loopback(settings.host):
        raise ApiError(403, "admin_key_required", "Off loopback, the admin API needs --admin-key to be set.")
    # Any page open in the operator's browser can reach loopback, also under a name that it controls.
    host, origin = header(scope, b"host").decode("latin-1"), header(scope, b"origin").decode("latin-1")
    is_cross_site = header(scope, b"sec-fetch-site") not in (b"", b"none", b"same-origin")
    if is_cross_site or origin not in ("", f"http://{host}") or not _names_loopback(host):
        message = "Without --admin-key, the admin API refuses requests from other sites and host names."
        raise ApiError(403, "cross_origin", message)


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _check_bearer(scope: Scope, key: str, name: str) -> None:
    scheme, _, token = header(scope, b"authorization").partition(b" ")
    if not (hmac.compare_digest(token.strip(), key.encode()) and scheme.lower() == b"bearer"):
        raise ApiError(401, "invalid_api_key", f"Send the {name} as 'Authorization: Bearer KEY'.")
