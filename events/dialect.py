"""The ways in which engines differ in what their KV events mean."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EventDialect:
    announces_copies: bool = False
    """A block may be cached twice. Each copy is stored and removed by an event of its own."""
    clear_keeps_lower_tiers: bool = False
    """AllBlocksCleared empties the device tier alone."""
    ownership_marks_foreign_blocks: bool = False
    """An event with an `ownership` field is about a cache that is not the rank's own, and is skipped."""
