"""A workload's request as the router and the engines see it, made without any work per token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from xxhash import xxh3_64_digest

from kvrouter.events.types import TOKEN_BYTES, BlockRemoved, BlockStored, Event, Tier
from kvrouter.simulator.core import prompt as engine_prompt
from kvrouter.simulator.core.changes import Change, Removed, Stored
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.workloads.request import Request
from kvrouter.state.index.keys import Prompt, chain

_GENERATED_TOKEN = b"\xff" * TOKEN_BYTES


def prompt_of(request: Request) -> Prompt:
    """Token values matter only for prefix matching, so a segment just repeats the hash of its key."""
    return Prompt(
        b"".join(
            [
                (xxh3_64_digest(key.encode()) * (length // 2 + 1))[: length * TOKEN_BYTES]
                for key, length, _ in request.segments
            ]
        )
    )


def placeholder_tokens(count: int) -> list[int]:
    """The block pool never reads the tokens of a sequence whose digests are known, so a range will do."""
    return cast(list[int], range(count))


@dataclass(frozen=True, slots=True)
class PackedPrompt(engine_prompt.Prompt):
    """The tokens of a prompt and its whole reply as bytes, with each block's digest computed in advance."""

    packed: bytes = b""
    digests: tuple[bytes, ...] = ()

    @classmethod
    def of(cls, prompt: Prompt, output_tokens: int, block_size: int) -> "PackedPrompt":
        packed, keys = prompt.tokens + _GENERATED_TOKEN * output_tokens, prompt.keys(block_size)
        rest = packed[len(keys) * block_size * TOKEN_BYTES :]
        keys = keys + chain(keys[-1] if keys else prompt.root, rest, block_size)
        digests = tuple([key.to_bytes(8) for key in keys])
        return cls(placeholder_tokens(prompt.length), packed=packed, digests=digests)


class VirtualLeg(Sequence):
    """One request on one engine."""

    __slots__ = ("on_reserved", "on_tokens", "synced_step")

    def __init__(
        self, prompt: PackedPrompt, max_tokens: int, on_tokens: Callable[["VirtualLeg", int], None]
    ) -> None:
        super().__init__(prompt, max_tokens)
        self.digests = list(prompt.digests)
        self.on_tokens = on_tokens
        """Called for the first token at once, and for the others once per block."""
        self.on_reserved: Callable[[VirtualLeg], None] | None = None
        """Set on a decode leg. Called once blocks are reserved for its remote KV."""
        self.synced_step = 0
        """While the leg decodes, `tokens` and `computed` are up to date only as of this step."""

    def __post_init__(self) -> None:
        self.tokens = self.prompt.tokens


def as_events(changes: list[Change], block_size: int) -> list[Event]:
    """The KV events that the router would decode from these changes. Adjacent removals become one."""
    events: list[Event] = []
    removed: list[int] = []
    for change in changes:
        if isinstance(change, Stored | Removed) and change.tier != "device":
            removed, tier, hashes = [], Tier(change.tier), list(map(int.from_bytes, change.digests))
            is_store = isinstance(change, Stored)
            events.append(BlockStored(hashes, None, b"", 0, tier) if is_store else BlockRemoved(hashes, tier))
        elif isinstance(change, Removed):
            if not removed:
                events.append(BlockRemoved(removed))
            removed += map(int.from_bytes, change.digests)
        elif isinstance(change, Stored):
            removed = []
            start = change.start * TOKEN_BYTES
            tokens = cast(PackedPrompt, change.prompt).packed[
                start : start + len(change.tokens) * TOKEN_BYTES
            ]
            parent = int.from_bytes(change.parent) if change.parent else None
            events.append(BlockStored(list(map(int.from_bytes, change.digests)), parent, tokens, block_size))
    return events
