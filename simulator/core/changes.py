"""What a pool reports about its cache, before any wire format is chosen."""

from dataclasses import dataclass
from typing import Literal

from kvrouter.simulator.core.prompt import Prompt

TierName = Literal["device", "host", "storage"]


@dataclass(frozen=True, slots=True)
class Stored:
    digests: list[bytes]
    parent: bytes | None
    tokens: list[int]
    start: int
    prompt: Prompt
    tier: TierName = "device"
    kept: range | None = None
    """The positions of the blocks that `digests` names, if `tokens` covers others too."""


@dataclass(frozen=True, slots=True)
class Removed:
    digests: list[bytes]
    tier: TierName = "device"


@dataclass(frozen=True, slots=True)
class Inactive:
    digests: list[bytes]


@dataclass(frozen=True, slots=True)
class Cleared:
    pass


Change = Stored | Removed | Inactive | Cleared


def short_hash(digest: bytes) -> int:
    return int.from_bytes(digest[-8:], "big")
