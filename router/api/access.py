"""Who may call which routes."""

import hmac
from urllib.parse import urlsplit

from router.config.settings import Settings
from router.errors import ApiError
from router.proxy.address import is_loopback
from router.proxy.headers import ANTHROPIC_KEY
from router.server.call import Call


def check_client(call: Call, settings: Settings) -> None:
    if settings.api_key and not hmac.compare_digest(
        call.header(ANTHROPIC_KEY, b""), settings.api_key.encode()
    ):
        _check_bearer(call, settings.api_key, "API key")


def check_admin(call: Call, settings: Settings) -> None:
    if settings.admin_key:
        _check_bearer(call, settings.admin_key, "admin key")
        return
    if not is_loopback(settings.host):
        raise ApiError(403, "admin_key_required", "Off loopback, the admin API needs --admin-key to be set.")
    # Any page open in the operator's browser can reach loopback, also under a name that it controls.
    host, origin = call.header(b"host", b"").decode("latin-1"), call.header(b"origin", b"").decode("latin-1")
    is_cross_site = call.header(b"sec-fetch-site", b"") not in (b"", b"none", b"same-origin")
    if is_cross_site or origin not in ("", f"http://{host}") or not _names_loopback(host):
        message = "Without --admin-key, the admin API refuses requests from other sites and host names."
        raise ApiError(403, "cross_origin", message)


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _check_bearer(call: Call, key: str, name: str) -> None:
    scheme, _, token = call.header(b"authorization", b"").partition(b" ")
    if not (hmac.compare_digest(token.strip(), key.encode()) and scheme.lower() == b"bearer"):
        raise ApiError(401, "invalid_api_key", f"Send the {name} as 'Authorization: Bearer KEY'.")
