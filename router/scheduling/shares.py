"""Tenants' GPU time on one model, kept as in start-time fair queueing.

A tenant's virtual time is the GPU time that it has had, over its share. The clock follows the tenant that is
being served, and one that has been idle starts near the clock, so idle time is neither saved up nor owed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrouter.router.scheduling.decaying_ratio import DecayingRatio
from kvrouter.state.load.bulletin import Board, ShareUse

_INITIAL_REPLY_TOKENS = 256
# A tenant that waits for a few full ranks must not hold the clock back while the other ranks serve on.
_MOST_LAG_CREDITS = 8


@dataclass(eq=False, slots=True)
class Share:
    tenant: str
    virtual_s: float
    weight: float = 1.0
    own_virtual_s: float = 0.0
    """The part of it that this replica has charged."""
    lines: int = 0
    """Those in which it waits on this replica."""
    reply_tokens: DecayingRatio = field(default_factory=lambda: DecayingRatio(_INITIAL_REPLY_TOKENS))

    @property
    def is_waiting(self) -> bool:
        return self.lines > 0


class Shares:
    def __init__(self, model: str, credit_s: float, board: Board[ShareUse]) -> None:
        """A tenant that has been idle may have `credit_s` of GPU time ahead of those that wait."""
        self.clock = 0.0
        self.credit_s = credit_s
        self.by_tenant: dict[str, Share] = {}
        self._model = model
        self._board = board
        self._waiting: set[Share] = set()
        self._waiting_elsewhere: set[Share] = set()

    def arrive(self, tenant: str, weight: float, has_credit: bool = True) -> Share:
        earliest_s = self.clock - has_credit * self.credit_s / weight
        if (share := self.by_tenant.get(tenant)) is None:
            share = self.by_tenant[tenant] = Share(tenant, earliest_s if self.by_tenant else self.clock)
        elif not (share.is_waiting or share in self._waiting_elsewhere):
            share.virtual_s = max(share.virtual_s, earliest_s)
        share.weight = weight
        return share

    def count_lines(self, share: Share, change: int) -> None:
        share.lines += change
        (self._waiting.add if share.lines else self._waiting.discard)(share)
        self.post(share)

    def serve(self, share: Share) -> None:
        """The tenant is getting GPU time, so the clock follows it, as far as those that wait allow."""
        self._follow(share)
        if (floor_s := share.virtual_s - _MOST_LAG_CREDITS * self.credit_s / share.weight) > self.clock:
            self.clock = floor_s
            for each in self._waiting | self._waiting_elsewhere:
                each.virtual_s = max(each.virtual_s, floor_s)

    def settle(self, share: Share) -> None:
        """What a tenant has used while nobody waited is not held against it."""
        if not self._waiting and self.least_elsewhere() == math.inf:
            self.clock = max(self.clock, share.virtual_s)

    def least_elsewhere(self) -> float:
        """The least virtual time of the tenants that wait only on other replicas."""
        if self._waiting_elsewhere:
            self._waiting_elsewhere = set(filter(self._waits_elsewhere, self._waiting_elsewhere))
        waiting = [each.virtual_s for each in self._waiting_elsewhere if not each.is_waiting]
        return min(waiting, default=math.inf)

    def charge(self, share: Share, virtual_s: float) -> None:
        share.virtual_s += virtual_s
        share.own_virtual_s += virtual_s
        self.post(share)

    def post(self, share: Share) -> None:
        if self.by_tenant.get(share.tenant) is share:
            use = ShareUse(self._model, share.tenant, share.weight, share.own_virtual_s, share.is_waiting)
            self._board.post(self._key(share.tenant), use)

    def follow(self, use: ShareUse, old: ShareUse | None) -> None:
        """Applies another replica's news."""
        # Its own replica grants it any credit. Two views that each found the other behind would both yield.
        share = self.arrive(use.tenant, use.weight, has_credit=False)
        if use.is_waiting:
            self._waiting_elsewhere.add(share)
        # The first news may be of a long history, which the clock has already forgiven.
        charged_s = use.virtual_s - old.virtual_s if old else min(use.virtual_s, self.credit_s / use.weight)
        if charged_s > 0:
            self._follow(share)
        share.virtual_s += charged_s

    def forget(self, tenant: str) -> None:
        self._waiting_elsewhere.discard(self.by_tenant.pop(tenant))
        self._board.withdraw(self._key(tenant))

    def _follow(self, share: Share) -> None:
        waiting_s = min([each.virtual_s for each in self._waiting], default=math.inf)
        self.clock = max(self.clock, min(share.virtual_s, waiting_s, self.least_elsewhere()))

    def _waits_elsewhere(self, share: Share) -> bool:
        return any(each.is_waiting for each in self._board.of_others(self._key(share.tenant)))

    def _key(self, tenant: str) -> str:
        return f"{tenant} {self._model}"


@dataclass(eq=False, slots=True)
class Bill:
    """One request's GPU time. An estimate is charged in advance, so that a burst cannot outrun its cost."""

    tenant: str
    weight: float
    footprint: float = 0.0
    """Its part of the router's room for open requests, from 0 to 1."""
    is_owed: bool = False
    """Its tenant has had less than its share, so it goes ahead of others."""
    spent_s: float = 0.0
    _advance_s: float = 0.0
    _account: tuple[Shares, Share] | None = None
    _on_spend: Callable[[], None] = lambda: None

    def open(self, shares: Shares, share: Share, on_spend: Callable[[], None]) -> None:
        self.expect(0.0)  # It may have tried another model of its alias.
        self._account, self._on_spend = (shares, share), on_spend

    def reply_tokens(self, max_tokens: int | None) -> float:
        """The length to expect of one of its choices."""
        usual = self._account[1].reply_tokens.value if self._account else 0.0
        return min(usual, max_tokens or usual)

    def expect(self, gpu_s: float) -> None:
        """Replaces the advance. The owner must call it with 0 at the end."""
        if self._account and gpu_s != self._advance_s:
            shares, share = self._account
            shares.charge(share, (gpu_s - self._advance_s) / self.weight)
        self._advance_s = gpu_s

    def spend(self, gpu_s: float, reply_tokens: float) -> None:
        """An attempt has ended."""
        self.expect(gpu_s)
        self._advance_s, self.spent_s = 0.0, self.spent_s + gpu_s
        if self._account:
            shares, share = self._account
            shares.settle(share)
            if reply_tokens:
                share.reply_tokens.observe(reply_tokens, 1)
        self._on_spend()
