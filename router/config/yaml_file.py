"""Reads the config file into text values that remember their line."""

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

Value = str | list["Given"] | dict[str, "Given"]


@dataclass(frozen=True)
class Given:
    """A value, and where it was written."""

    value: Value
    where: str
    written: str | None = None
    """The text before its variables were filled in, if it has any."""


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than {_MAX_BYTES // 2**20} MiB")
    return raw


def parse_yaml(raw: bytes, path: Path) -> dict[str, Given]:
    """Scalars stay text: YAML would read the ports `53:10` as a number, and a key `0123` as octal."""
    text = _decode(raw, path)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_error(error, text, path)) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not a YAML text file") from None
    content = "" if root is None else _convert(root, path, 0).value
    if content and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold 'key: value' lines, with a space after the colon")
    return content if isinstance(content, dict) else {}


def _decode(raw: bytes, path: Path) -> str:
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    # Text copied from a web page brings non-breaking spaces, and YAML refuses a tab at a line's end.
    return "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines())


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    # The library's own message quotes the line, which may hold a key.
    mark = error.problem_mark
    if mark is None:
        return f"{path}: {error.problem}"
    problem = error.problem
    if text[mark.index :].startswith("\t"):
        problem = "YAML allows no tabs here; use spaces"
    elif text[: mark.index + 1].endswith("${"):
        problem = "inside [ ] or { }, put quotes around a value that holds ${NAME}"
    elif text[mark.index :].startswith(("*", "!")):
        problem = _NEEDS_QUOTES
    return f"{path}, line {mark.line + 1}: {problem}"


def _convert(node: yaml.Node, path: Path, depth: int) -> Given:
    where = f"{path}, line {node.start_mark.line + 1}"
    if depth > _MAX_DEPTH:
        raise ConfigError(f"{where}: nested too deeply")
    if node.tag not in _PLAIN_TAGS:  # Or `!env KEY` would be read as the text KEY.
        raise ConfigError(f"{where}: {_NEEDS_QUOTES}")
    if isinstance(node, yaml.ScalarNode):
        return Given("" if node.tag.endswith(":null") else node.value, where)
    if isinstance(node, yaml.SequenceNode):
        return Given([_convert(item, path, depth + 1) for item in node.value], where)

    merged: dict[str, Given] = {}
    entries: dict[str, Given] = {}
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
            entries[key.value] = Given(value, key.where)
    return Given(merged | entries, where)
