"""Builds the settings. For each key, a flag beats a variable, which beats the file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvrouter.router.config.references import resolve
from kvrouter.router.config.settings import ANY_MODEL, SCALARS, Origin, Settings
from kvrouter.router.config.values import ConfigError, normal_name, suggest
from kvrouter.router.config.worker_spec import MAX_WORKERS, Role, WorkerSpec, parse_spec, split_specs
from kvrouter.router.config.yaml_file import Given, parse_yaml, read_file

PREFIX = "KVROUTER_"
KEYS = (*(role.value for role in Role), "tokenizer", *SCALARS)
_FILE_KEYS = (*KEYS, "workers")
_OTHER_VARIABLES = ("config", "url")


def load_settings(flags: Mapping[str, str | Sequence[str] | None], environ: Mapping[str, str]) -> Settings:
    given = _from_variables(environ) | _from_flags(flags)
    if "config" not in given:
        return _build({}, given)
    path = Path(_text(given.pop("config"), "config")).expanduser()
    return _with_file(path, read_file(path), given, dict(environ))


def reload_settings(origin: Origin, content: bytes) -> Settings:
    """What a start with the same flags and variables would make of the file's new content."""
    return _with_file(origin.path, content, origin.overrides, origin.environ)


def changed_keys(old: Settings, new: Settings) -> list[str]:
    """Other than those of workers."""
    changed = [key for key in SCALARS if getattr(old, key) != getattr(new, key)]
    return changed if old.tokenizers == new.tokenizers else [*changed, "tokenizer"]


def _with_file(path: Path, content: bytes, overrides: dict[str, Given], environ: dict[str, str]) -> Settings:
    from_file = _from_file(path, content)
    lists_workers = any(_is_stated(from_file[key]) for key in (*Role, "workers") if key in from_file)
    in_use = {key: resolve(each, key, environ) for key, each in from_file.items() if key not in overrides}
    settings = _build(
        {key: _filled(each, key) if key in SCALARS else each for key, each in in_use.items()}, overrides
    )
    return replace(settings, origin=Origin(path, content, overrides, environ, lists_workers))


def _is_stated(given: Given) -> bool:
    """`[]` says that there are none. A key or a dash with nothing after it says nothing."""
    if isinstance(given.value, list):
        return not given.value or any(map(_is_stated, given.value))
    return bool(given.value)


def _build(from_file: dict[str, Given], given: dict[str, Given]) -> Settings:
    listed = _workers(from_file.pop("workers"), "workers", None) if "workers" in from_file else []
    # A role named by a flag or variable replaces that role's workers in the file, however they are listed.
    workers = [spec for spec in listed if spec.role not in given]
    given = from_file | given

    settings: dict[str, Any] = {}
    for key, each in given.items():
        if key in SCALARS:
            with _blame(each, key):
                settings[key] = SCALARS[key].metadata["parse"](_text(each, key))
        elif key == "tokenizer":
            settings["tokenizers"] = _tokenizers(each)
        else:
            workers += _workers(each, key, Role(key))
    _check_distinct(workers)
    loaded = Settings(workers=tuple(workers), **settings)
    if loaded.port and loaded.admin_port == loaded.port:
        raise ConfigError(f"{given['admin_port'].where}: admin_port must differ from port")
    return loaded


def stray_variables(environ: Mapping[str, str]) -> list[str]:
    """A warning for each of our variables that sets nothing. They are not errors: others use the prefix."""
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


def _from_flags(flags: Mapping[str, str | Sequence[str] | None]) -> dict[str, Given]:
    given = {}
    for key, value in flags.items():
        flag = "--" + key.replace("_", "-")
        if isinstance(value, str):
            given[key] = _filled(Given(value, flag), key)
        elif value:
            given[key] = Given([_filled(Given(item, flag), key) for item in value], flag)
    return given


def _from_variables(environ: Mapping[str, str]) -> dict[str, Given]:
    given = {}
    for key in (*KEYS, "config"):
        name = PREFIX + key.upper()
        value = environ.get(name, "").strip()
        if value and not _is_service_link(name, value):
            given[key] = Given(value, name)
    return given


def _from_file(path: Path, content: bytes) -> dict[str, Given]:
    given = {}
    for written, each in parse_yaml(content, path).items():
        key = normal_name(written).lstrip("_")
        if key not in _FILE_KEYS:
            raise ConfigError(f"{each.where}: unknown key '{written}'; {suggest(key, _FILE_KEYS)}")
        if key in given:
            raise ConfigError(f"{each.where}: '{key}' is given twice")
        given[key] = each
    return given


def _filled(given: Given, key: str) -> Given:
    # `--api-key "$KEY"` with KEY unset must not leave the door open.
    if isinstance(given.value, str) and not given.value.strip():
        raise ConfigError(f"{given.where}: {key} is empty; give it a value or leave it out")
    return given


@contextmanager
def _blame(given: Given, key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{given.where}: {key}: {_as_written(str(error), given)}") from None


def _as_written(message: str, given: Given) -> str:
    """Show the reference to a variable in place of its value."""
    if isinstance(given.value, str):
        return message.replace(f"'{given.value}'", f"'{given.written}'") if given.written else message
    for each in given.value.values() if isinstance(given.value, dict) else given.value:
        message = _as_written(message, each)
    return message


def _text(given: Given, key: str) -> str:
    if not isinstance(given.value, str):
        raise ConfigError(f"{given.where}: {key} takes a single value")
    return given.value.strip()


def _tokenizers(given: Given) -> dict[str, str]:
    by_model = given.value if isinstance(given.value, dict) else {ANY_MODEL: given}
    tokenizers = {}
    for model, each in by_model.items():
        source = _text(_filled(each, "tokenizer"), "tokenizer")
        if source.startswith(("/", ".", "~")):
            source = str(Path(source).expanduser())
            if not Path(source).exists():
                raise ConfigError(f"{each.where}: tokenizer: {each.written or source} does not exist")
        tokenizers[model] = source
    return tokenizers


def _workers(given: Given, key: str, role: Role | None) -> list[WorkerSpec]:
    if isinstance(given.value, list):
        return [spec for item in given.value for spec in _workers(item, key, role)]
    with _blame(given, key):
        if isinstance(given.value, str):
            specs = split_specs(given.value)
        elif len(set(map(normal_name, given.value))) < len(given.value):
            raise ValueError("a key is given twice for one worker, in different spellings")
        else:
            specs = [{name: _spec_value(each, name) for name, each in given.value.items()}]
        return [parse_spec(keys, role, given.where) for keys in specs]


def _spec_value(given: Given, key: str) -> str:
    if isinstance(given.value, list) and key.endswith("port"):
        return ":".join(_text(item, key) for item in given.value)
    return _text(given, key)


def _check_distinct(workers: list[WorkerSpec]) -> None:
    if len(workers) > MAX_WORKERS:
        raise ConfigError(f"{workers[MAX_WORKERS].defined_in}: a fleet holds at most {MAX_WORKERS} workers")
    seen: dict[str, WorkerSpec] = {}
    for spec in workers:
        for label in (f"url {spec.address.url}", f"name {spec.id}"):
            if label in seen:
                raise ConfigError(f"{spec.defined_in}: {label} is already used by {seen[label].defined_in}")
            seen[label] = spec
