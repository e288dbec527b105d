"""One worker as the operator names it: `URL[,key=value]...`, or the same keys in a mapping."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any
from urllib.parse import urlsplit

from kvrouter.router.config import values
from kvrouter.router.config.plugins import CONNECTOR_PACKAGE, module_of
from kvrouter.router.http.address import Address

EVENTS_OFF = "off"
BIND_PREFIX = "bind:"
MAX_WORKERS = 4096


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    WORKER = "worker"


@dataclass(frozen=True)
class WorkerSpec:
    address: Address
    role: Role
    name: str | None = None
    events: str | None = None
    replay: str | None = None
    connector: str | None = None
    bootstrap_port: int | None = None
    init_port: tuple[int, ...] = ()
    alloc_port: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    """The hosts of a multi-node server's other nodes, in order."""
    weight: float | None = None
    """Its part of the conversations, against 1 for the other workers."""
    group_hosts: tuple[str, ...] = ()
    """The hosts of the other pods in its LeaderWorkerSet group: its nodes, or separate servers."""
    ipv4_host: str | None = None
    """The IPv4 address of a dual-stack pod whose primary address is IPv6."""
    pod_uid: str | None = None
    may_be_unsplit: bool = False
    """It was given as decode, but is an unsplit worker if its engine shows that."""
    defined_in: str | None = field(default=None, compare=False)
    """The flag, variable, file or pod that owns this worker. None if it came through the admin API."""

    @property
    def id(self) -> str:
        return self.name or re.sub(r"[^\w.]+", "-", self.address.url.partition("//")[2], flags=re.A).strip(
            "-"
        )

    @property
    def as_given(self) -> "WorkerSpec":
        """As it was before its engine settled its role."""
        return replace(self, role=Role.DECODE) if self.may_be_unsplit and self.role is Role.WORKER else self

    @property
    def claims(self) -> tuple[str, Address]:
        """The id and the address, each of which must be unique in the fleet."""
        return self.id, self.address


def parse_role(text: str) -> Role:
    return Role(values.one_of(*Role)(text))


def split_specs(text: str) -> list[dict[str, str]]:
    """Splits a text into each worker's keys. A URL after a comma, semicolon or space starts a new worker."""
    specs: list[dict[str, str]] = []
    for item in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text))):
        key, equals, value = item.partition("=")
        if specs and (item.lower() in tuple(Role) or item.lower().partition(":")[0] in _PARSERS):
            raise ValueError(f"'{item}' is neither a URL nor key=value")
        if not equals or "/" in key:
            specs.append({"url": item})
        elif not specs:
            raise ValueError(f"a worker starts with its URL, not with '{key}='")
        elif key in specs[-1]:
            raise ValueError(f"'{key}' is given twice for one worker")
        else:
            specs[-1][key] = value
    return specs


def parse_spec(
    keys: Mapping[str, str], role: Role | None, defined_in: str | None, pod_uid: str | None = None
) -> WorkerSpec:
    """`role` is the one that the flag or section implies, if any."""
    parsed: dict[str, Any] = {}
    for written, text in keys.items():
        key = values.normal_name(written)
        if key not in _PARSERS:
            raise ValueError(f"unknown key '{written}'; {values.suggest(key, _PARSERS)}")
        try:
            if text.strip():
                parsed[key] = _PARSERS[key](text.strip())
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    if "url" not in parsed:
        raise ValueError("url: a worker needs one")
    if role is not None and parsed.get("role", role) is not role:
        raise ValueError(f"role: '{parsed['role']}' contradicts '{role}'")
    parsed.setdefault("role", role or Role.WORKER)
    return WorkerSpec(address=parsed.pop("url"), pod_uid=pod_uid, defined_in=defined_in, **parsed)


def _zmq_endpoint(text: str) -> str:
    if text.lower() in (EVENTS_OFF, "none", "false"):
        return EVENTS_OFF
    if text.startswith("ipc://"):
        return text
    if text.isdigit():
        text = f"*:{text}"
    scheme, _, location = text.rpartition("://")
    try:
        parts = urlsplit(f"//{location}")
        valid = scheme.lower() in ("", "tcp") and parts.hostname and parts.port and parts.path in ("", "/")
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"'{text}' is not a ZMQ address, such as tcp://host:5557")
    return f"tcp://{parts.netloc}"


def _events(text: str) -> str:
    if text.lower().startswith(BIND_PREFIX):
        return BIND_PREFIX + _zmq_endpoint(text[len(BIND_PREFIX) :])
    return _zmq_endpoint(text)


def _ports(text: str) -> tuple[int, ...]:
    return tuple(values.port(each.strip()) for each in text.split(":"))


def _hosts(text: str) -> tuple[str, ...]:
    hosts = re.split(r":(?![^\[]*\])", text)
    try:
        if not any("/" in each for each in hosts):
            return tuple(Address.parse(each.strip()).host for each in hosts)
    except ValueError:
        pass
    raise ValueError(f"'{text}' is not a list of hosts without ports, such as gpu2:gpu3 or [fd00::2]")


_PARSERS: dict[str, Callable[[str], object]] = {
    "url": Address.parse,
    "role": parse_role,
    "name": values.name,
    "events": _events,
    "replay": _zmq_endpoint,
    "connector": module_of(CONNECTOR_PACKAGE),
    "bootstrap_port": values.port,
    "init_port": _ports,
    "alloc_port": _ports,
    "nodes": _hosts,
    "weight": values.weight,
}
SPEC_KEYS = tuple(key for key in _PARSERS if key not in ("url", "role"))
