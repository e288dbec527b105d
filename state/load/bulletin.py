"""What replicas tell each other of their tenants. Each entry is a current state, so none is ever replayed."""

from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from msgspec import Struct

Entry = TypeVar("Entry")


class LimitUse(Struct, array_like=True, frozen=True, gc=False):
    """How much of one tenant's limits a replica has used."""

    open_requests: int
    requests: int
    """In the last minute, like `tokens`."""
    tokens: int
    requests_free_in_s: int = 0
    """Until the oldest of those are a minute old."""
    tokens_free_in_s: int = 0


class ShareUse(Struct, array_like=True, frozen=True, gc=False):
    """One tenant's GPU time on one model, through one replica."""

    model: str
    tenant: str
    weight: float
    virtual_s: float
    """All that the replica has charged, over the tenant's share."""
    is_waiting: bool


class TenantNews(Struct, array_like=True):
    """The entries that have changed. None withdraws one."""

    edition: int
    limits: dict[str, LimitUse | None]
    shares: dict[str, ShareUse | None]


class Board(Generic[Entry]):
    def __init__(self, on_post: Callable[[], None]) -> None:
        self.own: dict[str, Entry] = {}
        self.changed: dict[str, Entry | None] = {}
        self.others: dict[str, dict[str, Entry]] = {}
        """By key, and then by replica."""
        self.on_change: Callable[[Entry, Entry | None], None] = lambda new, old: None
        """Called when another replica has posted an entry."""
        self._on_post = on_post

    def post(self, key: str, entry: Entry) -> None:
        if self.own.get(key) != entry:
            self.own[key] = self.changed[key] = entry
            self._on_post()

    def withdraw(self, key: str) -> None:
        if self.own.pop(key, None) is not None:
            self.changed[key] = None

    def of_others(self, key: str) -> Collection[Entry]:
        return self.others[key].values() if key in self.others else ()

    def receive(self, replica: str, entries: dict[str, Entry | None]) -> None:
        for key, entry in entries.items():
            by_replica = self.others.setdefault(key, {})
            old = by_replica.pop(replica, None)
            if entry is not None:
                by_replica[replica] = entry
                self.on_change(entry, old)
            elif not by_replica:
                del self.others[key]

    def forget(self, replica: str) -> None:
        self.receive(replica, dict.fromkeys(self.others))


class TenantBulletin:
    def __init__(self) -> None:
        self.on_post: Callable[[], None] = lambda: None
        self.on_confirmed: Callable[[], None] = lambda: None
        self.limits = Board[LimitUse](lambda: self.on_post())
        self.shares = Board[ShareUse](lambda: self.on_post())
        self.edition = 0
        """Of the last news that was sent."""
        self.confirmed = 0
        """The last edition that has come back to us. We have then read all that was sent before it."""

    @property
    def has_news(self) -> bool:
        return bool(self.limits.changed or self.shares.changed)

    def take_news(self) -> TenantNews:
        self.edition += 1
        news = TenantNews(self.edition, self.limits.changed, self.shares.changed)
        self.limits.changed, self.shares.changed = {}, {}
        return news

    def post_all_again(self) -> None:
        self.limits.changed |= self.limits.own
        self.shares.changed |= self.shares.own

    def confirm(self, news: TenantNews) -> None:
        self.confirmed = news.edition
        self.on_confirmed()

    def receive(self, replica: str, news: TenantNews) -> None:
        self.limits.receive(replica, news.limits)
        self.shares.receive(replica, news.shares)

    def forget(self, replica: str) -> None:
        self.limits.forget(replica)
        self.shares.forget(replica)
