"""Parsers for single values as people type them. Each raises ValueError with what it expected."""

import math
import re
from collections.abc import Callable, Collection
from difflib import get_close_matches
from fractions import Fraction

_ON = ("true", "yes", "on", "1")
_OFF = ("false", "no", "off", "0")
_NUMBER = r"\d*\.\d+|\d+"
_TIME_PART = rf"({_NUMBER}) ?([a-z]+) ?"
_MILLISECONDS = {
    "ms": 1,
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1000),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60_000),
    **dict.fromkeys(("h", "hour", "hours"), 3_600_000),
    **dict.fromkeys(("d", "day", "days"), 86_400_000),
}
_LABEL = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"(?:[a-z0-9.-]+/)?{_LABEL}"
_LABEL_VALUE = rf" ?(?:{_LABEL} ?)?"
_LABEL_TEST = rf" ?(?:==?|!=){_LABEL_VALUE}| ?[<>] ?\d+| (?:not)?in ?\({_LABEL_VALUE}(?:,{_LABEL_VALUE})*\)"
_SELECTOR_TERM = re.compile(rf"! ?{_LABEL_KEY}|{_LABEL_KEY}(?:{_LABEL_TEST})?", re.A)


class ConfigError(Exception):
    """A mistake in the settings. The message names the key, and never repeats a secret."""


def suggest(word: str, known: Collection[str]) -> str:
    close = get_close_matches(word.lower(), known, n=1, cutoff=0.6)
    return f"did you mean '{close[0]}'?" if close else f"expected one of: {', '.join(known)}"


def normal_name(text: str) -> str:
    return text.strip().lower().replace("-", "_").replace(" ", "_")


def one_of(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if normal_name(text) not in names:
            raise ValueError(f"unknown value '{text}'; {suggest(text, names)}")
        return normal_name(text)

    return parse


def switch(text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise ValueError(f"'{text}' is neither true nor false")
    return text.lower() in _ON


def port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) <= 65535):
        raise ValueError(f"'{text}' is not a port number (0 to 65535)")
    return int(text)


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise ValueError(f"'{text}' is not a whole number above 0")
    return int(text)


def count_or_zero(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"'{text}' is not a whole number")
    return int(text)


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d{1,18}", text, re.A):
        raise ValueError(f"'{text}' is not a whole number")
    return int(text)


def number_above_zero(text: str) -> float:
    if not (re.fullmatch(_NUMBER, text, re.A) and 1e-6 <= float(text) <= 1e6):
        raise ValueError(f"'{text}' is not a number above 0 and up to a million, such as 3 or 0.5")
    return float(text)


def weight(text: str) -> float:
    if not (re.fullmatch(rf"(?:{_NUMBER})(?:e-\d\d?)?", text, re.A) and float(text) <= 1e6):
        raise ValueError(
            f"'{text}' is not a weight, which is a number from 0 to a million, such as 3 or 0.05"
        )
    return float(text)


def seconds_or_zero(text: str) -> float:
    return 0.0 if _duration(text) == 0 else seconds(text)


def seconds(text: str) -> float:
    if not 0 < (value := _duration(text)) < math.inf:
        raise ValueError(f"'{text}' is not a time above 0, such as 5, 2.5s, 500ms, 2m or 1h30m")
    return value


def _duration(text: str) -> float:
    """In seconds, or NaN."""
    try:
        if not re.fullmatch(f"(?:{_TIME_PART})+", text.lower()):
            return float(text)
        parts = re.findall(_TIME_PART, text.lower())
        return sum(float(number) * _MILLISECONDS[unit] for number, unit in parts) / 1000
    except (KeyError, ValueError):
        return math.nan


def size(text: str) -> int:
    """In bytes. As in Kubernetes, M is a million and Mi is 2**20."""
    found = re.fullmatch(rf"(\d+) ?b?|({_NUMBER}) ?([kmgt])(i?)b?", text.lower(), re.A)
    if found and found[1]:
        value = int(found[1])
    elif found:
        value = int(Fraction(found[2]) * (1024 if found[4] else 1000) ** ("kmgt".index(found[3]) + 1))
    if not (found and value):
        raise ValueError(f"'{text}' is not a size above 0, such as 4096, 500kB or 64MiB")
    return value


def host(text: str) -> str:
    if "/" in text or " " in text or text.count(":") == 1:
        raise ValueError(f"'{text}' is not a host name or address; leave out any scheme and port")
    return text.strip("[]")


def origins(text: str) -> tuple[str, ...]:
    return tuple(map(_origin, text.replace(",", " ").split()))


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, and without a default port."""
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?/?", text.lower(), re.A)
    if not found:
        raise ValueError(f"'{text}' is not an origin such as https://chat.example.com, with no path or '*'")
    scheme, host_name, given_port = found.groups("")
    is_default = (scheme, given_port) in (("http", ":80"), ("https", ":443"))
    return f"{scheme}://{host_name}{'' if is_default else given_port}"


def listening_address(text: str) -> str:
    found = re.fullmatch(r"(?:tcp://)?(\*|[\w.-]+|\[[0-9a-f:.]+\]):(\d{1,5})/?", text, re.A | re.I)
    if not found or not 0 < int(found[2]) <= 65535:
        raise ValueError(f"'{text}' is not a ZMQ address, such as tcp://0.0.0.0:7500")
    # ZMQ listens on addresses and interfaces, but not on host names.
    return f"tcp://{'127.0.0.1' if found[1].lower() == 'localhost' else found[1]}:{found[2]}"


def name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", text):
        raise ValueError(
            f"'{text}' must be letters, digits, '.', '_' or '-', since it goes into URLs and keys"
        )
    return text


def namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        raise ValueError(f"'{text}' is not a Kubernetes namespace: lower-case letters, digits and '-'")
    return text


def object_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        advice = "give its namespace as --namespace" if "/" in text else "it has a-z, 0-9, '-' and '.'"
        raise ValueError(f"'{text}' is not the name of one Kubernetes object; {advice}")
    return text


def label_selector(text: str) -> str:
    # A comma inside brackets belongs to a set of values.
    for term in re.split(r",(?![^(]*\))", text):
        if not _SELECTOR_TERM.fullmatch(" ".join(term.split())):
            raise ValueError(f"'{text}' is not a label selector, such as app=vllm,role in (a,b)")
    return text


def secret(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a key must be printable ASCII, since it travels in an HTTP header")
    return text
