"""What events do to a rank, once their tokens have become keys.

Live events and a restore both reach the index in this form. These are also stored in Redis as they
are, so their tags and the order of their fields are part of the format.
"""

from msgspec import Struct

from kvrouter.events.types import DEVICE, Tier

STEP_BLOCKS = 1024
"""Long events are cut into changes of about this many blocks, so that applying one is brief."""


class _Change(Struct, array_like=True, gc=False):
    pass


class Stored(_Change, tag=1):
    """A chain of keys that continues `parent`. Each hash covers `span` keys. Orphans have no keys."""

    tier: Tier
    parent: int | None
    hashes: list[int]
    keys: list[int]
    span: int = 1


class Copied(_Change, tag=2):
    """A tier has stored blocks that are given by hash alone. Their keys come from another tier."""

    tier: Tier
    hashes: list[int]
    span: int


class Anchored(_Change, tag=3):
    """An unannounced parent hash was matched to a prompt that we sent. `keys` run from the root to it."""

    hash: int
    keys: list[int]


class Removed(_Change, tag=4):
    tier: Tier
    hashes: list[int]
    timed_out: bool = False


class Deactivated(_Change, tag=5):
    hashes: list[int]


class Cleared(_Change, tag=6):
    device_only: bool


class Geometry(_Change, tag=7):
    """How a rank's events are laid out."""

    block_size: int | None = None
    confirmed: bool = False
    """Whether the size comes from device events, which override every other source."""
    group: int | None = None
    """Cache groups repeat the same hashes, so only the first dense one is indexed."""
    window: int | None = None
    """In tokens, if the model has no dense group and a sliding-window one is indexed instead."""


Change = Stored | Copied | Anchored | Removed | Deactivated | Cleared | Geometry


class Extended(Struct, gc=False):
    """Several chains on the device have each got one more block, under a hash that no tier has."""

    parents: list[int]
    hashes: list[int]
    keys: list[int]

    def as_stores(self) -> list[Change]:
        """The form in which it goes to Redis."""
        rows = zip(self.parents, self.hashes, self.keys, strict=True)
        return [Stored(DEVICE, parent, [engine_hash], [key]) for parent, engine_hash, key in rows]
