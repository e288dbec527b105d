"""Why events were skipped, or a rank's index was cleared. The values are metric labels."""

from enum import StrEnum, auto


class SkipReason(StrEnum):
    # Whole batches
    MALFORMED_FRAMES = auto()
    CORRUPT_BATCH = auto()
    OVERSIZED_BATCH = auto()
    # Events that the decoder leaves out
    MALFORMED_EVENT = auto()
    UNKNOWN_EVENT = auto()
    UNKNOWN_MEDIUM = auto()
    UNKNOWN_OWNER = auto()
    INACTIVE_OFF_DEVICE = auto()
    TOKEN_COUNT_MISMATCH = auto()
    # Events that the index leaves out
    SPARSE_GROUP = auto()
    OTHER_GROUP = auto()
    PARTIAL_BLOCK = auto()
    UNALIGNED_CHUNK = auto()
    INDEX_FULL = auto()
    # Blocks that the index drops without a removal event
    OVER_CAPACITY = auto()
    EXPIRED_OFFLOAD = auto()


class GapOutcome(StrEnum):
    FILLED = auto()
    """The engine replayed the missing batches."""
    RELOADED = auto()
    """The index was reloaded from Redis."""
    LOST = auto()


class ResetReason(StrEnum):
    RESTART = auto()
    LINK_LOST = auto()
    """The event link dropped, and nothing shows that the engine is still the same process."""
    GAP = auto()
    CORRUPT_BATCH = auto()
    RESYNC = auto()
    INTERNAL_ERROR = auto()
