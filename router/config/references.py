"""Expands `${NAME}` in the config file. This follows parsing, so a variable cannot inject YAML."""

import re
from collections.abc import Mapping

from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.yaml_file import RawValue

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^${}]*))?\})?", re.A)
# The variable syntax of shells, Kubernetes, Windows, templates and LiteLLM. It is refused, because
# `api_key: $KEY` would otherwise make the literal text `$KEY` the secret.
_FOREIGN_REFERENCE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\(\w+\)|%[A-Z_][A-Z0-9_]*%|\{\{.*\}\}|os\.environ/\w+")


def expand_variables(raw: RawValue, key: str, environ: Mapping[str, str]) -> RawValue:
    """Errors name the variable and quote no value, since any value may be a secret."""
    if isinstance(raw.value, list):
        return RawValue([expand_variables(item, key, environ) for item in raw.value], raw.where)
    if isinstance(raw.value, dict):
        entries = {
            _expand(name, f"{each.where}: {key}", environ): expand_variables(each, key, environ)
            for name, each in raw.value.items()
        }
        if len(entries) < len(raw.value):
            raise ConfigError(f"{raw.where}: {key}: two keys are equal once their variables are filled in")
        return RawValue(entries, raw.where)
    text = _expand(raw.value, f"{raw.where}: {key}", environ)
    return raw if text == raw.value else RawValue(text, raw.where, written=raw.value)


def _expand(text: str, where: str, environ: Mapping[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        name, default = found["name"], found["default"]
        if found[0] == "$${":
            return "${"
        if name is None:
            raise ConfigError(f"{where}: write ${{NAME}} or ${{NAME:-default}}, or $${{ for a literal ${{")
        value = environ.get(name, "").strip() or default
        if value is None:
            raise ConfigError(f"{where}: the variable {name} is {'empty' if name in environ else 'not set'}")
        return value

    if _FOREIGN_REFERENCE.fullmatch(text.strip()):
        raise ConfigError(f"{where}: this looks like a variable, which must be written as ${{NAME}}")
    return _REFERENCE.sub(value_of, text)
