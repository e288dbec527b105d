"""Builds the settings. For each key, a flag beats a variable, which beats the file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvrouter.router.config.aliases import parse_aliases
from kvrouter.router.config.references import expand_variables
from kvrouter.router.config.settings import ANY_MODEL, SCALARS, Origin, Settings
from kvrouter.router.config.tenants import parse_tenants
from kvrouter.router.config.values import ConfigError, normal_name, suggest
from kvrouter.router.config.worker_spec import MAX_WORKERS, Role, WorkerSpec, parse_spec, split_specs
from kvrouter.router.config.yaml_file import RawValue, errors_located_at, parse_yaml, read_file, single_text

PREFIX = "KVROUTER_"
KEYS = (*(role.value for role in Role), "tokenizer", *SCALARS)
_FILE_KEYS = (*KEYS, "workers", "tenants", "aliases")
_MAX_PROCESSES = 64
_OTHER_VARIABLES = ("config", "url")


def load_settings(flags: Mapping[str, str | Sequence[str] | None], environ: Mapping[str, str]) -> Settings:
    raw = _from_variables(environ) | _from_flags(flags)
    if "config" not in raw:
        return _build({}, raw)
    path = Path(single_text(raw.pop("config"), "config")).expanduser()
    settings = _with_file(path, read_file(path), raw, dict(environ))
    if settings.key_error:
        raise ConfigError(settings.key_error)
    return settings


def reload_settings(origin: Origin, content: bytes) -> Settings:
    """The settings from the file's new content, with the flags and variables of the start."""
    return _with_file(origin.path, content, origin.overrides, origin.environ)


def changed_keys(old: Settings, new: Settings) -> list[str]:
    """The settings that differ, apart from the lists of workers."""
    changed = [key for key in SCALARS if getattr(old, key) != getattr(new, key)]
    return changed if old.tokenizers == new.tokenizers else [*changed, "tokenizer"]


def _with_file(
    path: Path, content: bytes, overrides: dict[str, RawValue], environ: dict[str, str]
) -> Settings:
    from_file = _from_file(path, content)
    lists_workers = any(_lists_workers(from_file[key]) for key in (*Role, "workers") if key in from_file)
    in_use = {
        key: expand_variables(each, key, environ) for key, each in from_file.items() if key not in overrides
    }
    tenants = in_use.pop("tenants", None)
    settings = _build(
        {key: _not_empty(each, key) if key in SCALARS else each for key, each in in_use.items()}, overrides
    )
    return replace(
        settings,
        tenants=parse_tenants(tenants, path.parent, settings.api_key) if tenants else None,
        origin=Origin(path, content, overrides, environ, lists_workers),
    )


def _lists_workers(raw: RawValue) -> bool:
    """An explicit `[]` counts as a list. A key or a dash with nothing after it does not."""
    if isinstance(raw.value, list):
        return not raw.value or any(map(_lists_workers, raw.value))
    return bool(raw.value)


def _build(from_file: dict[str, RawValue], raw: dict[str, RawValue]) -> Settings:
    listed = _workers(from_file.pop("workers"), "workers", None) if "workers" in from_file else []
    # A role named by a flag or variable replaces that role's workers in the file, however they are listed.
    workers = [spec for spec in listed if spec.role not in raw]
    raw = from_file | raw

    settings: dict[str, Any] = {}
    for key, each in raw.items():
        if key in SCALARS:
            about = SCALARS[key].metadata
            items = each.value if about["repeats"] and isinstance(each.value, list) else [each]
            with errors_located_at(each, key):
                settings[key] = about["parse"](" ".join(single_text(item, key) for item in items))
        elif key == "aliases":
            settings[key] = parse_aliases(each)
        elif key == "tokenizer":
            settings["tokenizers"] = _tokenizers(each)
        else:
            workers += _workers(each, key, Role(key))
    _check_distinct(workers)
    loaded = Settings(workers=tuple(workers), **settings)
    if loaded.port and loaded.admin_port == loaded.port:
        raise ConfigError(f"{raw['admin_port'].where}: admin_port must differ from port")
    if loaded.tls_key and not loaded.tls_cert:
        raise ConfigError(f"{raw['tls_key'].where}: tls_key needs tls_cert")
    if loaded.response_store == "redis" and not loaded.redis:
        raise ConfigError(f"{raw['response_store'].where}: response_store is redis, but no redis is given")
    if loaded.processes > 1:
        _check_processes(loaded, raw["processes"].where)
    return loaded


def _check_processes(settings: Settings, where: str) -> None:
    if settings.processes > _MAX_PROCESSES:
        raise ConfigError(f"{where}: a router has at most {_MAX_PROCESSES} processes")
    if not settings.redis:
        cause = "several processes share their load through Redis"
        raise ConfigError(f"{where}: {cause}, so give --redis; one on this host will do")


def stray_variables(environ: Mapping[str, str]) -> list[str]:
    """A warning for each KVROUTER_* variable that sets nothing. Other programs may use the prefix too."""
    known = [PREFIX + key.upper() for key in (*KEYS, *_OTHER_VARIABLES)]
    empty_keys = [name for name in known if name.endswith("_KEY") and not environ.get(name, "unset").strip()]
    return [f"{name} is empty, so no such key is set" for name in empty_keys] + [
        f"{name} is not a setting; {suggest(name.removeprefix(PREFIX), KEYS)}"
        for name, value in environ.items()
        if name.startswith(PREFIX) and name not in known and not _is_service_link(name, value)
    ]


def _is_service_link(name: str, value: str) -> bool:
    """Kubernetes sets these in every pod for a Service whose name starts with kvrouter."""
    is_url = name.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://"))
    return is_url or bool(re.search(r"_SERVICE_(HOST$|PORT)|_PORT_\d+_(TCP|UDP|SCTP)", name))


def _from_flags(flags: Mapping[str, str | Sequence[str] | None]) -> dict[str, RawValue]:
    raw = {}
    for key, value in flags.items():
        flag = "--" + key.replace("_", "-")
        if isinstance(value, str):
            raw[key] = _not_empty(RawValue(value, flag), key)
        elif value:
            raw[key] = RawValue([_not_empty(RawValue(item, flag), key) for item in value], flag)
    return raw


def _from_variables(environ: Mapping[str, str]) -> dict[str, RawValue]:
    raw = {}
    for key in (*KEYS, "config"):
        name = PREFIX + key.upper()
        value = environ.get(name, "").strip()
        if value and not _is_service_link(name, value):
            raw[key] = RawValue(value, name)
    return raw


def _from_file(path: Path, content: bytes) -> dict[str, RawValue]:
    raw = {}
    for written, each in parse_yaml(content, path).items():
        key = normal_name(written).lstrip("_")
        if key not in _FILE_KEYS:
            raise ConfigError(f"{each.where}: unknown key '{written}'; {suggest(key, _FILE_KEYS)}")
        if key in raw:
            raise ConfigError(f"{each.where}: '{key}' is given twice")
        raw[key] = each
    return raw


def _not_empty(raw: RawValue, key: str) -> RawValue:
    # `--api-key "$KEY"` with KEY unset must not turn authentication off.
    if isinstance(raw.value, str) and not raw.value.strip():
        raise ConfigError(f"{raw.where}: {key} is empty; give it a value or leave it out")
    return raw


def _tokenizers(raw: RawValue) -> dict[str, str]:
    by_model = raw.value if isinstance(raw.value, dict) else {ANY_MODEL: raw}
    tokenizers = {}
    for model, each in by_model.items():
        source = single_text(_not_empty(each, "tokenizer"), "tokenizer")
        if source.startswith(("/", ".", "~")):
            source = str(Path(source).expanduser())
            if not Path(source).exists():
                raise ConfigError(f"{each.where}: tokenizer: {each.written or source} does not exist")
        tokenizers[model] = source
    return tokenizers


def _workers(raw: RawValue, key: str, role: Role | None) -> list[WorkerSpec]:
    if isinstance(raw.value, list):
        return [spec for item in raw.value for spec in _workers(item, key, role)]
    with errors_located_at(raw, key):
        if isinstance(raw.value, str):
            specs = split_specs(raw.value)
        elif len(set(map(normal_name, raw.value))) < len(raw.value):
            raise ValueError("a key is given twice for one worker, in different spellings")
        else:
            specs = [{name: _spec_value(each, name) for name, each in raw.value.items()}]
        return [parse_spec(keys, role, raw.where) for keys in specs]


def _spec_value(raw: RawValue, key: str) -> str:
    if isinstance(raw.value, list) and key.endswith("port"):
        return ":".join(single_text(item, key) for item in raw.value)
    return single_text(raw, key)


def _check_distinct(workers: list[WorkerSpec]) -> None:
    if len(workers) > MAX_WORKERS:
        raise ConfigError(f"{workers[MAX_WORKERS].defined_in}: a fleet holds at most {MAX_WORKERS} workers")
    seen: dict[str, WorkerSpec] = {}
    for spec in workers:
        for label in (f"url {spec.address.url}", f"name {spec.id}"):
            if label in seen:
                raise ConfigError(f"{spec.defined_in}: {label} is already used by {seen[label].defined_in}")
            seen[label] = spec
