"""The store's states, problems and restore outcomes. The values are metric labels."""

from enum import StrEnum, auto


class StoreState(StrEnum):
    OK = auto()
    CONNECTING = auto()
    REFILLING = auto()
    """Redis lacks ranks that this replica holds."""
    FULL = auto()
    DOWN = auto()


class StoreProblem(StrEnum):
    OUTAGE = auto()
    READ_ONLY = auto()
    REFUSED_COMMAND = auto()
    OUT_OF_MEMORY = auto()
    EVICTED = auto()
    EMPTIED = auto()
    LEASE_LOST = auto()
    DAMAGED_RECORD = auto()
    NEWER_RECORD = auto()
    UNANSWERED = auto()
    TOO_MANY_REPLICAS = auto()
    INTERNAL_ERROR = auto()


class RestoreOutcome(StrEnum):
    RESTORED = auto()
    NOTHING_STORED = auto()
    OTHER_INCARNATION = "other_life"
    """The copy is from before the engine restarted, or of another worker."""
    UNPROVEN = auto()
    """Nothing shows whether the engine has restarted since the copy was written."""
    TOO_OLD = auto()
    """The copy ends before the batches that were missed."""
    KEPT_CHANGING = auto()
    STORE_DOWN = auto()
    DAMAGED_RECORD = auto()
    NEWER_RECORD = auto()
