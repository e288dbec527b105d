"""Turns parsed JSON into checked parameters, forgiving spelling that leaves no doubt."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any

from kvrouter.simulator.workloads.parameters import NO_LIMIT, Rule, WorkloadError

_COMMENT_MARKS = ("_", "//", "#", "$")
# No separators, since 1,024 and 1.024 each mean two things.
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)


class Pairs(list[tuple[str, Any]]):
    """A JSON object as it was written, with any repeated keys."""

    def __repr__(self) -> str:
        return repr(dict(self))


@contextmanager
def inside(place: str) -> Iterator[None]:
    try:
        yield
    except WorkloadError as error:
        raise WorkloadError(f"{place}: {error}") from None


def known_name(word: Any, known: Collection[str], what: str) -> str:
    by_letters = {_letters(name): name for name in known}
    letters = _letters(str(word))
    if letters in by_letters:
        return by_letters[letters]
    close = get_close_matches(letters, by_letters, n=1)
    hint = f"did you mean '{by_letters[close[0]]}'?" if close else f"expected one of: {', '.join(known)}"
    raise WorkloadError(f"unknown {what} {word!r:.60}; {hint}")


def members(value: Any, known: Collection[str], required: Collection[str] = ()) -> dict[str, Any]:
    """An object's members under their proper names, without comments."""
    if not isinstance(value, Pairs):
        raise WorkloadError(f"expected an object in braces, not {value!r:.60}")
    found = {}
    for key, member in value:
        if not key.startswith(_COMMENT_MARKS):
            name = known_name(key, known, "key")
            if name in found:
                raise WorkloadError(f"{name} is given twice")
            found[name] = member
    for name in required:
        if name not in found:
            raise WorkloadError(f"{name} is missing")
    return found


def is_list(value: Any) -> bool:
    return isinstance(value, list) and not isinstance(value, Pairs)


def parameters(value: Any, rules: dict[str, Rule]) -> dict[str, Any]:
    return {name: coerced(member, rules[name]) for name, member in members(value, rules).items()}


def coerced(value: Any, rule: Rule) -> Any:
    """The value in the rule's type if it plainly means one. Otherwise it is left for the check to refuse."""
    if value is None and rule.is_limit:
        return NO_LIMIT
    if isinstance(value, str):
        word = value.strip().lower()
        if rule.kind is bool:
            return {"true": True, "false": False}.get(word, value)
        if rule.kind is str:
            return word if rule.choices else value
        if _PLAIN_NUMBER.fullmatch(word):
            value = float(word)
    if rule.kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if rule.kind is float and type(value) is int:
        with suppress(OverflowError):
            return float(value)
    return value


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
