"""Replicas tell each other of their requests, so that every ledger covers the whole fleet. No I/O here."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, count, islice

from msgspec import Struct
from msgspec.structs import replace

from kvrouter.state.ages.reuse import HitDepths
from kvrouter.state.load.backlog import PrefillEnd
from kvrouter.state.load.bulletin import TenantBulletin, TenantNews
from kvrouter.state.load.ledger import Entry
from kvrouter.state.load.rank_load import PrefillWork
from kvrouter.state.load.waiting_list import Claim, WaitingList
from kvrouter.state.rank import RankState
from kvrouter.state.redis.context import Hint
from kvrouter.state.store import RankId

PEER_EXPIRY_S = 5.0
_MAX_PEERS = 256
_KEYS_PER_MESSAGE = 16_384
_MAX_CLAIMS = 4096
# With more bookings than this, their growth is told less often, since every replica must apply each update.
_GROWTH_PER_ROUND = 256
_MOST_ROUNDS = 10


class BookingStart(Struct, array_like=True, gc=False):
    rank_id: RankId
    keys: list[int]
    prompt_tokens: int
    block_size: int
    work: PrefillWork | None
    depths: HitDepths | None = None
    """The request's hits, as its router saw them. Its own store events may arrive before this message."""
    session: int = 0
    held_s: float = 0.0


class BookingUpdate(Struct, array_like=True, gc=False):
    """The current state of one request on one rank. Only its first update has `start`."""

    id: int
    start: BookingStart | None
    own_tokens: int
    prefill_end: PrefillEnd | None
    is_prefilled: bool
    has_ended: bool


class BusMessage(Struct, array_like=True):
    replica: str
    number: int
    updates: list[BookingUpdate]
    hints: list[Hint]
    wants_resend: bool
    is_leaving: bool = False
    waiting: list[Claim] | None = None
    """The sender's whole waiting list, if it has changed."""
    tenants: TenantNews | None = None


@dataclass(slots=True)
class _Own:
    id: int
    start: BookingStart
    state: RankState
    sent_blocks: int | None = None
    """The request's own blocks at its last update. None until its start has been sent."""


@dataclass
class _Peer:
    number: int
    heard_at: float
    entries: dict[int, tuple[RankState, Entry]] = field(default_factory=dict)

    def release_all(self, now: float) -> None:
        for state, entry in self.entries.values():
            state.load.release(entry, now)
        self.entries.clear()


class Bookings:
    """Messages are numbered. A replica that misses one drops the sender's bookings, and asks for them all."""

    def __init__(
        self,
        replica: str,
        ranks: dict[RankId, RankState],
        waiting: WaitingList,
        tenants: TenantBulletin | None = None,
    ) -> None:
        self.peers: dict[str, _Peer] = {}
        self.wants_resend = True
        self.hints: dict[Hint, None] = {}
        self._replica = replica
        self._ranks = ranks
        self._waiting = waiting
        self._tenants = tenants or TenantBulletin()
        self._ids = count()
        self._number = self._round = 0
        self._own: dict[Entry, _Own] = {}
        self._changed: dict[Entry, None] = {}

    @property
    def has_news(self) -> bool:
        return bool(
            self._changed
            or self.hints
            or self.wants_resend
            or self._waiting.has_changed
            or (self.peers and self._tenants.has_news)
        )

    # This replica's bookings

    def entry_changed(self, rank_id: RankId, state: RankState, entry: Entry) -> None:
        if not entry.is_ours:
            return
        if entry not in self._own:
            work = (entry.prefill.tokens, entry.prefill.estimate_s) if entry.prefill else None
            reuse = state.ages.pending.get(entry) if self.peers else None
            depths = reuse.depths if reuse else None
            start = BookingStart(
                rank_id,
                entry.keys,
                entry.prompt_tokens,
                entry.block_size,
                work,
                depths,
                entry.session,
                entry.held_s,
            )
            self._own[entry] = _Own(next(self._ids), start, state)
        if self.peers:
            self._changed[entry] = None
        elif entry not in state.load.ledger.entries:
            self._changed.pop(entry, None)
            # A replica that we no longer hear may still hold this booking. Skipping a number makes it resync.
            self._number += self._own.pop(entry).sent_blocks is not None

    def note_progress(self) -> None:
        """Queue updates for requests that have grown by a block, or that still await their prefill."""
        if self.peers:
            self._round += 1
            rounds = min(1 + len(self._own) // _GROWTH_PER_ROUND, _MOST_ROUNDS)
            turn = self._round % rounds
            for entry, own in self._own.items():
                if entry.prefill or (own.id % rounds == turn and own.sent_blocks != entry.own_blocks):
                    self._changed[entry] = None

    def next_message(self, now: float, is_leaving: bool = False) -> BusMessage:
        updates: list[BookingUpdate] = []
        room = _KEYS_PER_MESSAGE
        for entry in list(self._changed):
            del self._changed[entry]
            updates.append(self._update_of(entry))
            room -= 16 + (len(entry.keys) if updates[-1].start else 0)
            if room <= 0:
                break
        self._number += 1
        message = BusMessage(
            self._replica, self._number, updates, list(self.hints), self.wants_resend, is_leaving
        )
        if self._waiting.has_changed:
            self._waiting.has_changed = False
            message.waiting = _shifted(chain.from_iterable(self._waiting.own.values()), -now)
        if self._tenants.has_news:
            message.tenants = self._tenants.take_news()
        self.hints, self.wants_resend = {}, False
        return message

    def _update_of(self, entry: Entry) -> BookingUpdate:
        own = self._own[entry]
        start, own.sent_blocks = own.start if own.sent_blocks is None else None, entry.own_blocks
        if start and start.depths:
            own.start = replace(start, depths=None)  # If resent, it must not count as a hit again.
        if has_ended := entry not in own.state.load.ledger.entries:
            del self._own[entry]
        return BookingUpdate(
            own.id, start, entry.own_tokens, entry.prefill_end, entry.is_prefilled, has_ended
        )

    def _resend_all(self) -> None:
        self._waiting.has_changed = True
        self._tenants.post_all_again()
        for entry, own in self._own.items():
            own.sent_blocks = None
            self._changed[entry] = None

    # Other replicas' bookings

    def receive(self, message: BusMessage, now: float) -> None:
        peer = self.peers.get(message.replica)
        if message.replica == self._replica:
            if message.tenants:
                self._tenants.confirm(message.tenants)
            return
        if peer is None and len(self.peers) >= _MAX_PEERS:
            return
        if peer and message.number <= peer.number:  # A process has replaced the one that had this name.
            self._forget(message.replica, now)
            peer = None
        missed_some = peer is None or message.number != peer.number + 1
        peer = self.peers.setdefault(message.replica, _Peer(0, now))
        peer.number, peer.heard_at = message.number, now
        if missed_some:
            peer.release_all(now)
            self.wants_resend = True
        # A missed message may have been a request to resend everything.
        if missed_some or message.wants_resend:
            self._resend_all()
        for update in message.updates:
            self._apply(peer, update, now)
        if message.waiting is not None:
            self._waiting.by_replica[message.replica] = _shifted(message.waiting, now)
        if message.tenants:
            self._tenants.receive(message.replica, message.tenants)
        if message.is_leaving:
            self._forget(message.replica, now)

    def expire_peers(self, now: float) -> None:
        for name in [name for name, peer in self.peers.items() if now > peer.heard_at + PEER_EXPIRY_S]:
            self._forget(name, now)

    def _forget(self, replica: str, now: float) -> None:
        self.peers.pop(replica).release_all(now)
        self._waiting.by_replica.pop(replica, None)
        self._tenants.forget(replica)

    def _apply(self, peer: _Peer, update: BookingUpdate, now: float) -> None:
        if update.id not in peer.entries:
            start = update.start
            if start is None or start.rank_id not in self._ranks or start.block_size < 1:
                return
            entry = Entry(start.keys, start.prompt_tokens, start.block_size, update.own_tokens, is_ours=False)
            entry.session, entry.held_s = start.session, start.held_s
            state = self._ranks[start.rank_id]
            peer.entries[update.id] = state, entry
            if start.depths:
                state.ages.track(entry, start.depths, now)
            state.load.open(entry, None, start.work, now)
        state, entry = peer.entries[update.id]
        state.load.ledger.grow(entry, update.own_tokens - entry.own_tokens)
        if how := update.prefill_end:
            # A prefill that ended before we learnt of its start says nothing about the backlog now.
            is_stale = how is PrefillEnd.SEEN and update.start is not None
            state.load.end_prefill(entry, PrefillEnd.UNSEEN if is_stale else how, now)
        elif entry.prefill:
            state.load.backlog.confirmed_at = now
        if update.is_prefilled:
            state.load.prefilled(entry, now)
        if update.has_ended:
            state.load.release(peer.entries.pop(update.id)[1], now)


def _shifted(claims: Iterable[Claim], by_s: float) -> list[Claim]:
    """Replicas' clocks differ, so times travel as ages."""
    return [replace(claim, since=claim.since + by_s) for claim in islice(claims, _MAX_CLAIMS)]
