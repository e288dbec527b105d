"""Reads a running router's admin API, for the commands that ask it."""

from typing import Any

import click
import httpx

from kvrouter.router.http.address import Address, is_loopback


def fetch(url: str, admin_key: str | None, route: str, field: str) -> dict[str, Any] | None:
    """The reply, which has that field, or None if the server has no such route."""
    try:
        address = Address.parse(url)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--url") from None
    headers = {"authorization": f"Bearer {admin_key}"} if admin_key else {}
    try:
        reply = httpx.get(
            f"{address.url}/admin/{route}",
            headers=headers,
            timeout=10,
            trust_env=not is_loopback(address.host),
            verify=not is_loopback(address.host),  # Its certificate names it as other hosts know it.
        )
    except httpx.TransportError as error:
        raise click.ClickException(f"no router answers at {address.url}: {error}") from None
    if reply.status_code == 400 and "serves HTTPS" in reply.text:
        raise click.ClickException(
            f"the router serves HTTPS; give --url https{address.url.removeprefix('http')}"
        )
    if reply.status_code in (401, 403):
        raise click.ClickException(
            f"{address.url} refused ({reply.status_code}); it needs the right --admin-key"
        )
    if reply.status_code != 200 or not reply.text.startswith(f'{{"{field}"'):
        return None
    found: dict[str, Any] = reply.json()
    return found


def printable(value: Any) -> Any:
    """Engines and pods supply some of the text, and a terminal would obey its control characters."""
    if isinstance(value, dict):
        return {printable(key): printable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [printable(each) for each in value]
    if isinstance(value, str):
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in value)
    return value
