"""The `tenants` list of the config file. Keys are kept only as digests, and no error repeats one."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvrouter.router.config import values
from kvrouter.router.config.values import ConfigError, normal_name, suggest
from kvrouter.router.config.yaml_file import RawValue, errors_located_at, read_file, single_text
from kvrouter.router.errors import ApiError

MAX_TENANTS = 1024
DEFAULT_NAME = "default"
"""The tenant of `--api-key`, and of every client of a router that has no keys."""
_DIGEST_PREFIX = "sha256:"


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    keys: frozenset[bytes] = field(default=frozenset(), repr=False)
    """SHA-256 digests."""
    key_files: tuple[Path, ...] = ()
    share: float = 1.0
    max_priority: int | None = 0
    max_concurrent: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    models: frozenset[str] | None = None
    """None allows them all."""
    cache: str = "private"
    key_errors: tuple[str, ...] = ()
    """Why some key files gave no keys. That stops a start, but in a reload it revokes the files' old keys."""

    @property
    def has_limits(self) -> bool:
        return bool(self.max_concurrent or self.requests_per_minute or self.tokens_per_minute)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def check_model(self, model: str) -> None:
        """The error is the same whether or not the model exists."""
        if not self.may_use(model):
            allowed = ", ".join(sorted(self.models or ())) or "none"
            message = f"The tenant '{self.name}' may use only these models: {allowed}."
            raise ApiError(403, "model_not_allowed", message, "model")


_SCALARS: dict[str, Callable[[str], object]] = {
    "name": values.name,
    "share": values.number_above_zero,
    "max_priority": values.whole_number,
    "max_concurrent": values.count,
    "requests_per_minute": values.count,
    "tokens_per_minute": values.count,
    "cache": values.one_of("private", "shared"),
}
_FIELDS = (*_SCALARS, "keys", "models")


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def parse_tenants(raw: RawValue, folder: Path, api_key: str | None) -> tuple[Tenant, ...]:
    """A key file's path starts from `folder`."""
    if not isinstance(raw.value, list):
        raise ConfigError(f"{raw.where}: tenants takes a list, with a dash before each name; none is '[]'")
    if len(raw.value) > MAX_TENANTS:
        raise ConfigError(f"{raw.where}: there can be at most {MAX_TENANTS} tenants")
    tenants = []
    name_owners = {DEFAULT_NAME: "api_key"} if api_key else {}
    key_owners = {digest_of(api_key.encode()): "api_key"} if api_key else {}
    for each in raw.value:
        tenant = _tenant(each, folder)
        if owner := name_owners.get(tenant.name):
            raise ConfigError(f"{each.where}: the tenant name '{tenant.name}' is already used by {owner}")
        if shared := tenant.keys & key_owners.keys():
            owner = key_owners[min(shared)]
            raise ConfigError(f"{each.where}: a key of tenant '{tenant.name}' is already used by {owner}")
        name_owners[tenant.name] = each.where
        key_owners |= dict.fromkeys(tenant.keys, f"tenant '{tenant.name}'")
        tenants.append(tenant)
    return tuple(tenants)


def _tenant(raw: RawValue, folder: Path) -> Tenant:
    if not isinstance(raw.value, dict):
        raise ConfigError(f"{raw.where}: a tenant needs a name and keys, as in '- name: search'")
    given: dict[str, Any] = {}
    for written, each in raw.value.items():
        key = normal_name(written)
        if key not in _FIELDS:  # It is not quoted, since a badly indented key ends up here.
            raise ConfigError(f"{each.where}: unknown field of a tenant; {suggest(key, _FIELDS)}")
        if key in given:
            raise ConfigError(f"{each.where}: '{key}' is given twice")
        if key == "keys":
            given["keys"], given["key_files"], given["key_errors"] = _keys(each, folder)
        elif key == "models":
            given[key] = frozenset(_filled(item, key) for item in _items(each))
        else:
            with errors_located_at(each, key):
                given[key] = _SCALARS[key](_filled(each, key))
    for key in ("name", "keys"):
        if key not in given:
            raise ConfigError(f"{raw.where}: this tenant has no '{key}'")
    return Tenant(**given)


def _keys(raw: RawValue, folder: Path) -> tuple[frozenset[bytes], tuple[Path, ...], tuple[str, ...]]:
    digests, files, errors = [], [], []
    for each in _items(raw):
        with errors_located_at(each, "keys"):
            if isinstance(each.value, str) and not each.value.strip().lower().startswith("file:"):
                digests.append(_digest(_filled(each, "a key")))
            elif isinstance(each.value, dict) and list(each.value) == ["file"]:
                files.append(folder / Path(_filled(each.value["file"], "file")).expanduser())
                try:
                    digests += _digests_in(files[-1])
                except (ConfigError, ValueError) as error:
                    errors.append(f"{each.where}: keys: {error}")
            else:
                raise ValueError(
                    "a key is its text, sha256:HEX with no space, or {file: PATH} with no quotes around it"
                )
    return frozenset(digests), tuple(files), tuple(errors)


def _digests_in(path: Path) -> list[bytes]:
    """A file may hold several keys, so that one can be replaced without a gap."""
    try:
        lines = [line.strip() for line in read_file(path).decode("utf-8-sig").splitlines()]
        return [_digest(line) for line in lines if line and not line.startswith("#")]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _digest(key: str) -> bytes:
    if not key.lower().startswith(_DIGEST_PREFIX):
        return digest_of(values.secret(key).encode())
    if not re.fullmatch(r"[0-9a-fA-F]{64}", digits := key[len(_DIGEST_PREFIX) :].strip()):
        raise ValueError(f"{_DIGEST_PREFIX} must be followed by 64 hexadecimal digits")
    if (digest := bytes.fromhex(digits)) in (digest_of(b""), digest_of(b"\n")):
        raise ValueError("this is the digest of an empty key")
    return digest


def _items(raw: RawValue) -> list[RawValue]:
    return raw.value if isinstance(raw.value, list) else [raw]


def _filled(raw: RawValue, key: str) -> str:
    if not (text := single_text(raw, key)):
        raise ConfigError(f"{raw.where}: {key} is empty; give it a value or leave it out")
    return text
