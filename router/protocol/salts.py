"""Keeps a tenant's requests in a prefix cache of their own.

Engines share cached blocks only between requests with equal salts. Every name that a client could use to
pick a cache entry is replaced with a digest of that name and the tenant's salt, so no client chooses what
an engine sees. The tenant's salt therefore need not be secret.
"""

import hashlib
import re
from typing import Any

import msgspec

from kvrouter.router.errors import ApiError
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body

SALT_FIELD = "cache_salt"
# SGLang's second salt. Its events do not show it, so it goes into the first as well.
_EXTRA_KEY = "extra_key"
_DIGEST_CHARACTERS = 32
_MAX_SALTS = 4096
# vLLM serves a media part from its cache by the part's `uuid` alone, whatever the request's salt.
_MEDIA_ID = "uuid"
_ESCAPED_LETTER_OF_MEDIA_ID = re.compile(rb"\\u00(?:75|69|64)")
_FIELDS_WITH_MEDIA = (
    *("messages", "input", "query", "queries", "documents", "items"),
    *("text_1", "text_2", "data_1", "data_2"),
)


def salt_body(api: Api, body: Body, tenant_salt: str | None) -> None:
    """Edits the body in place. Raises ApiError if the client's own salt or media ids cannot be read.

    A tenant without a salt uses the shared cache, but must be kept out of the private ones all the same.
    """
    if api.takes_form:
        return
    changes = _salts(body, tenant_salt) if api.runs_model else {}
    # Tokenizing a prompt caches its images too.
    if b'"uuid"' in body.raw or _ESCAPED_LETTER_OF_MEDIA_ID.search(body.raw):
        changes |= _with_own_media_ids(body, tenant_salt)
    body.amend(changes)


def _salts(body: Body, tenant_salt: str | None) -> dict[str, object]:
    own, extra = _own_salt(body, SALT_FIELD), _own_salt(body, _EXTRA_KEY)
    salts: dict[str, object] = {}
    if extra:
        salts[_EXTRA_KEY] = _derived(extra, tenant_salt, _EXTRA_KEY)
    if tenant_salt or own or extra:
        salts[SALT_FIELD] = _derived(own, tenant_salt, _digest(extra) if extra else None)
    return salts


def _own_salt(body: Body, name: str) -> str | list[str] | None:
    """SGLang takes a list, with a salt for each prompt of a batch."""
    if name not in body or body.is_null(name):
        return None
    salt = body.get(name)
    is_list = isinstance(salt, list) and len(salt) <= _MAX_SALTS and all(type(each) is str for each in salt)
    if not (is_list or isinstance(salt, str)):
        raise ApiError(400, "invalid_salt", f"{name} must be a string, or one for each prompt.", name)
    return salt or None


def _derived(own: str | list[str] | None, *context: str | None) -> str | list[str]:
    if isinstance(own, list):
        return [_digest([each or None, *context]) for each in own]
    return _digest([own, *context])


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:_DIGEST_CHARACTERS]


def _with_own_media_ids(body: Body, tenant_salt: str | None) -> dict[str, object]:
    changes: dict[str, object] = {}
    for name in _FIELDS_WITH_MEDIA:
        if name in body and not body.is_null(name):
            if (value := body.get(name)) is None:
                message = f"The router cannot read {name}, so it cannot keep its media private."
                raise ApiError(400, "invalid_json", message, name)
            if (renamed := _renamed(value, tenant_salt)) != value:
                changes[name] = renamed
    return changes


def _renamed(value: Any, tenant_salt: str | None) -> Any:
    """Follows only the fields that hold parts, so a tool call's arguments stay as they are."""
    if isinstance(value, list):
        return [_renamed(each, tenant_salt) for each in value]
    if not isinstance(value, dict):
        return value
    changes = {name: _renamed(value[name], tenant_salt) for name in ("content", "output") if name in value}
    if value.get(_MEDIA_ID) is not None:
        changes[_MEDIA_ID] = _digest([value[_MEDIA_ID], tenant_salt])
    return value | changes
