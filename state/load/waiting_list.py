"""The requests that wait for room in the fleet's caches, as replicas tell each other of them."""

from collections.abc import Iterator

from msgspec import Struct


class Claim(Struct, array_like=True, frozen=True, gc=False):
    """One waiting context."""

    model: str
    anchor: int
    """A block key by which every replica knows its conversation."""
    tokens: int
    prefill_s: float
    priority: int
    since: float
    """By this replica's clock. In a message, it is relative to the time of sending."""
    is_returning: bool


class WaitingList:
    def __init__(self) -> None:
        self.own: dict[str, list[Claim]] = {}
        """By base model."""
        self.has_changed = False
        self.by_replica: dict[str, list[Claim]] = {}

    def publish(self, model: str, claims: list[Claim]) -> None:
        if claims != self.own.get(model, []):
            self.own[model], self.has_changed = claims, True
            if not claims:
                del self.own[model]

    def of_others(self, model: str) -> Iterator[Claim]:
        return (claim for claims in self.by_replica.values() for claim in claims if claim.model == model)
