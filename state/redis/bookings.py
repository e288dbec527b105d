"""Replicas tell each other of their requests, so that every ledger covers the whole fleet. No I/O here."""

from dataclasses import dataclass, field
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from kvrouter.state.ages.reuse import HitDepths
from kvrouter.state.load.backlog import PrefillEnd
from kvrouter.state.load.ledger import Entry
from kvrouter.state.load.rank_load import PrefillWork
from kvrouter.state.rank import RankState
from kvrouter.state.redis.shared import Hint
from kvrouter.state.store import RankId

PEER_EXPIRY_S = 5.0
_MAX_PEERS = 256
_KEYS_PER_MESSAGE = 16_384


class Opening(Struct, array_like=True, gc=False):
    rank_id: RankId
    keys: list[int]
    prompt_tokens: int
    block_size: int
    work: PrefillWork | None
    depths: HitDepths | None = None
    """What it hit. The request's own stores may arrive before this does."""


class Update(Struct, array_like=True, gc=False):
    """How one request stands on one rank. The first also says what it is."""

    id: int
    opening: Opening | None
    own_tokens: int
    prefill_end: PrefillEnd | None
    is_prefilled: bool
    has_ended: bool


class Message(Struct, array_like=True):
    replica: str
    number: int
    updates: list[Update]
    hints: list[Hint]
    wants_all: bool
    is_leaving: bool = False


@dataclass(slots=True)
class _Own:
    id: int
    opening: Opening
    state: RankState
    told_blocks: int | None = None
    """None until the others have its opening."""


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
    """Messages are numbered. Whoever misses one drops that replica's bookings, and asks for them all."""

    def __init__(self, replica: str, ranks: dict[RankId, RankState]) -> None:
        self.peers: dict[str, _Peer] = {}
        self.wants_all = True
        self.hints: dict[Hint, None] = {}
        self._replica = replica
        self._ranks = ranks
        self._ids = count()
        self._number = 0
        self._own: dict[Entry, _Own] = {}
        self._changed: dict[Entry, None] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._changed or self.hints or self.wants_all)

    # Ours

    def entry_changed(self, rank_id: RankId, state: RankState, entry: Entry) -> None:
        if not entry.is_ours:
            return
        if entry not in self._own:
            work = (entry.prefill.tokens, entry.prefill.estimate_s) if entry.prefill else None
            reuse = state.ages.pending.get(entry) if self.peers else None
            depths = reuse.depths if reuse else None
            opening = Opening(rank_id, entry.keys, entry.prompt_tokens, entry.block_size, work, depths)
            self._own[entry] = _Own(next(self._ids), opening, state)
        if self.peers:
            self._changed[entry] = None
        elif entry not in state.load.ledger.entries:
            self._changed.pop(entry, None)
            # Someone whom we have stopped hearing may still hold it. A gap makes them let go.
            self._number += self._own.pop(entry).told_blocks is not None

    def note_progress(self) -> None:
        """Tell of requests that have grown by a block, and repeat those that still await their prefill."""
        if self.peers:
            for entry, own in self._own.items():
                if own.told_blocks != entry.own_blocks or entry.prefill:
                    self._changed[entry] = None

    def next_message(self, is_leaving: bool = False) -> Message:
        updates: list[Update] = []
        room = _KEYS_PER_MESSAGE
        for entry in list(self._changed):
            del self._changed[entry]
            updates.append(self._update_of(entry))
            room -= 16 + (len(entry.keys) if updates[-1].opening else 0)
            if room <= 0:
                break
        self._number += 1
        message = Message(self._replica, self._number, updates, list(self.hints), self.wants_all, is_leaving)
        self.hints, self.wants_all = {}, False
        return message

    def _update_of(self, entry: Entry) -> Update:
        own = self._own[entry]
        opening, own.told_blocks = own.opening if own.told_blocks is None else None, entry.own_blocks
        if opening and opening.depths:
            own.opening = replace(opening, depths=None)  # Told again, it must not count as a second hit.
        if has_ended := entry not in own.state.load.ledger.entries:
            del self._own[entry]
        return Update(own.id, opening, entry.own_tokens, entry.prefill_end, entry.is_prefilled, has_ended)

    def _tell_all_again(self) -> None:
        for entry, own in self._own.items():
            own.told_blocks = None
            self._changed[entry] = None

    # Theirs

    def receive(self, message: Message, now: float) -> None:
        peer = self.peers.get(message.replica)
        if message.replica == self._replica or (peer is None and len(self.peers) >= _MAX_PEERS):
            return
        missed_some = peer is None or message.number != peer.number + 1
        peer = self.peers.setdefault(message.replica, _Peer(0, now))
        peer.number, peer.heard_at = message.number, now
        if missed_some:
            peer.release_all(now)
            self.wants_all = True
        # What we missed may have been a wish to hear it all.
        if missed_some or message.wants_all:
            self._tell_all_again()
        for update in message.updates:
            self._apply(peer, update, now)
        if message.is_leaving:
            self.peers.pop(message.replica).release_all(now)

    def expire_peers(self, now: float) -> None:
        for name in [name for name, peer in self.peers.items() if now > peer.heard_at + PEER_EXPIRY_S]:
            self.peers.pop(name).release_all(now)

    def _apply(self, peer: _Peer, update: Update, now: float) -> None:
        if update.id not in peer.entries:
            opening = update.opening
            if opening is None or opening.rank_id not in self._ranks or opening.block_size < 1:
                return
            entry = Entry(
                opening.keys, opening.prompt_tokens, opening.block_size, update.own_tokens, is_ours=False
            )
            state = self._ranks[opening.rank_id]
            peer.entries[update.id] = state, entry
            if opening.depths:
                state.ages.track(entry, opening.depths, now)
            state.load.open(entry, None, opening.work, now)
        state, entry = peer.entries[update.id]
        state.load.ledger.grow(entry, update.own_tokens - entry.own_tokens)
        if how := update.prefill_end:
            # An end that we hear of only afterwards says nothing about the rank's backlog now.
            is_stale = how is PrefillEnd.SEEN and update.opening is not None
            state.load.end_prefill(entry, PrefillEnd.UNSEEN if is_stale else how, now)
        elif entry.prefill:
            state.load.backlog.vouched_at = now
        if update.is_prefilled:
            state.load.prefilled(entry, now)
        if update.has_ended:
            state.load.release(peer.entries.pop(update.id)[1], now)
