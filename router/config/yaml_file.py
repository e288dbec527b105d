"""Parses the config file into text values, each with its line number for error messages."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from kvrouter.router.config.values import ConfigError

_MAX_BYTES = 4 * 2**20
_MAX_DEPTH = 6
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}"
    for name in ("str", "int", "float", "bool", "null", "timestamp", "merge", "value", "seq", "map")
}
_NEEDS_QUOTES = "put quotes around a value that starts with ! or *; a variable is written as ${NAME}"

Value = str | list["RawValue"] | dict[str, "RawValue"]


@dataclass(frozen=True)
class RawValue:
    """A setting before it is parsed, from a flag, a variable or the file."""

    value: Value
    where: str
    """The flag, the variable, or the file and line, for error messages."""
    written: str | None = None
    """The text before `${NAME}` was expanded, if it was. Errors quote this, as the value may be secret."""


class _Loader(yaml.SafeLoader):
    def scan_plain(self) -> yaml.ScalarToken:
        """Refuses invisible characters in unquoted text, where they would become part of a key or value."""
        token: yaml.ScalarToken = super().scan_plain()
        for each in token.value.replace("\n", ""):
            if not each.isprintable():
                name = f"U+{ord(each):04X} ({unicodedata.name(each, 'unnamed').lower()})"
                problem = f"remove the invisible character {name}, or type a space in its place"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than {_MAX_BYTES // 2**20} MiB")
    return raw


def parse_yaml(raw: bytes, path: Path) -> dict[str, RawValue]:
    """Scalars stay text: YAML would read the ports `53:10` as one number, and an API key `0123` as octal."""
    raw = b"\n".join(line.rstrip(b" \t\r") for line in raw.split(b"\n"))  # PyYAML refuses a trailing tab.
    try:
        root = yaml.compose(raw, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_error(error, path)) from None
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    content = "" if root is None else _convert(root, path, 0).value
    if content and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold 'key: value' lines, with a space after the colon")
    return content if isinstance(content, dict) else {}


def _syntax_error(error: yaml.MarkedYAMLError, path: Path) -> str:
    # The library's own message quotes the line, which may hold a secret.
    mark, problem = error.problem_mark, error.problem
    if mark is None or mark.buffer is None:
        return f"{path}: {problem}"
    if mark.buffer.startswith("\t", mark.pointer):
        problem = "YAML allows no tabs here; use spaces"
    elif mark.buffer.endswith("${", 0, mark.pointer + 1):
        problem = "inside [ ] or { }, put quotes around a value that holds ${NAME}"
    elif mark.buffer.startswith(("*", "!"), mark.pointer):
        problem = _NEEDS_QUOTES
    return f"{path}, line {mark.line + 1}: {problem}"


def _convert(node: yaml.Node, path: Path, depth: int) -> RawValue:
    where = f"{path}, line {node.start_mark.line + 1}"
    if depth > _MAX_DEPTH:
        raise ConfigError(f"{where}: nested too deeply")
    if node.tag not in _PLAIN_TAGS:  # Otherwise `!env KEY` would be read as the text KEY.
        raise ConfigError(f"{where}: {_NEEDS_QUOTES}")
    if isinstance(node, yaml.ScalarNode):
        return RawValue("" if node.tag.endswith(":null") else node.value, where)
    if isinstance(node, yaml.SequenceNode):
        return RawValue([_convert(item, path, depth + 1) for item in node.value], where)

    merged: dict[str, RawValue] = {}
    entries: dict[str, RawValue] = {}
    for key_node, value_node in node.value:
        key = _convert(key_node, path, depth + 1)
        value = _convert(value_node, path, depth + 1).value
        if not isinstance(key.value, str):
            raise ConfigError(f"{key.where}: a key must be plain text")
        if key.value in entries:
            raise ConfigError(f"{key.where}: '{key.value}' is given twice")
        if key.value == "<<" and isinstance(value, dict):
            merged = value
        else:
            entries[key.value] = RawValue(value, key.where)
    return RawValue(merged | entries, where)


@contextmanager
def errors_located_at(raw: RawValue, key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{raw.where}: {key}: {_hide_variable_values(str(error), raw)}") from None


def _hide_variable_values(message: str, raw: RawValue) -> str:
    """Puts `${NAME}` back in place of its value, which may be a secret."""
    if isinstance(raw.value, str):
        return message.replace(f"'{raw.value}'", f"'{raw.written}'") if raw.written else message
    for each in raw.value.values() if isinstance(raw.value, dict) else raw.value:
        message = _hide_variable_values(message, each)
    return message


def single_text(raw: RawValue, key: str) -> str:
    if not isinstance(raw.value, str):
        raise ConfigError(f"{raw.where}: {key} takes a single value")
    return raw.value.strip()
