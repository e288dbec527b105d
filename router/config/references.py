"""Fills `${NAME}` in the config file from the environment, after parsing, so that a value stays one value."""

import re
from collections.abc import Mapping

from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.yaml_file import Given

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^${}]*))?\})?", re.A)
# As shells, Kubernetes, Windows, templates and LiteLLM write it. Taken as text, it would be a guessable key.
_FOREIGN_REFERENCE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\(\w+\)|%[A-Z_][A-Z0-9_]*%|\{\{.*\}\}|os\.environ/\w+")


def resolve(given: Given, key: str, environ: Mapping[str, str]) -> Given:
    """Its errors name a variable, and quote nothing else, since any value may be a secret."""
    if isinstance(given.value, list):
        return Given([resolve(item, key, environ) for item in given.value], given.where)
    if isinstance(given.value, dict):
        entries = {
            _fill(name, f"{each.where}: {key}", environ): resolve(each, key, environ)
            for name, each in given.value.items()
        }
        if len(entries) < len(given.value):
            raise ConfigError(f"{given.where}: {key}: two keys are equal once their variables are filled in")
        return Given(entries, given.where)
    text = _fill(given.value, f"{given.where}: {key}", environ)
    return given if text == given.value else Given(text, given.where, written=given.value)


def _fill(text: str, place: str, environ: Mapping[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        name, default = found["name"], found["default"]
        if found[0] == "$${":
            return "${"
        if name is None:
            raise ConfigError(f"{place}: write ${{NAME}} or ${{NAME:-default}}, or $${{ for a literal ${{")
        value = environ.get(name, "").strip() or default
        if value is None:
            raise ConfigError(f"{place}: the variable {name} is {'empty' if name in environ else 'not set'}")
        return value

    if _FOREIGN_REFERENCE.fullmatch(text.strip()):
        raise ConfigError(f"{place}: this looks like a variable, which must be written as ${{NAME}}")
    return _REFERENCE.sub(value_of, text)
