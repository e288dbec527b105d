"""What a replica without a rank's lease should do about the stored copy. The longer history always wins."""

from dataclasses import dataclass
from enum import Enum, auto

from kvrouter.state.reasons import StoreProblem
from kvrouter.state.redis.archive import ArchiveView, history_start


class LeaseAction(Enum):
    WAIT = auto()
    RELOAD = auto()
    WRITE = auto()


@dataclass(frozen=True)
class LocalCopy:
    """This replica's own index, as compared with the stored copy."""

    replica: str
    last: int | None
    since: int | None
    same_incarnation: bool | None
    """Whether the stored copy is of the engine's current incarnation. None without proof either way."""
    can_load: bool
    """Loading this copy has not failed before."""
    is_stuck: bool
    """The stored copy was ahead at the last poll too, and we have applied no batch since."""
    holder_is_stalled: bool
    is_other_worker: bool
    """The copy is of another worker by the same name, as during a change of configuration."""


def decide(view: ArchiveView, own: LocalCopy) -> LeaseAction:
    lease = view.lease if view.lease and view.lease.replica != own.replica else None
    head = view.head
    stored_seq = head.seq if head and own.same_incarnation is not False else None
    own_seq, own_since = -1 if own.last is None else own.last, history_start(own.since)

    if head and stored_seq is not None and own.can_load:
        # A copy that trails ours is of use only while somebody brings it up to date.
        is_fuller = history_start(head.since) < own_since and (lease is not None or stored_seq >= own_seq)
        if is_fuller or (stored_seq > own_seq and own.is_stuck):
            return LeaseAction.RELOAD
        if stored_seq > own_seq:
            return LeaseAction.WAIT
    if stored_seq is not None and own.last is None:
        return LeaseAction.WAIT  # We have no batch yet, and the first one may prove the stored copy valid.
    if lease is None:
        return LeaseAction.WRITE
    if view.problem == StoreProblem.NEWER_RECORD or own.is_other_worker:
        return LeaseAction.WAIT
    is_ahead = own_seq > (-1 if stored_seq is None else stored_seq)
    # The holder has lost history that we have, or has died, or has missed the latest batch.
    takes_over = own_since < lease.since or (own.holder_is_stalled and is_ahead and own_since == lease.since)
    return LeaseAction.WRITE if takes_over else LeaseAction.WAIT
