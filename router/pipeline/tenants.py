"""The tenants that are configured now: whose key a request has, and each one's account."""

from collections.abc import Callable, Sequence

from kvrouter.router.config.settings import Settings
from kvrouter.router.config.tenants import DEFAULT_NAME, Tenant, digest_of
from kvrouter.router.http.headers import Headers
from kvrouter.router.pipeline.access import check_not_from_other_site, offered_keys, wrong_key
from kvrouter.router.pipeline.accounts import Account, Tab
from kvrouter.router.pipeline.limits import Confirmations
from kvrouter.router.pipeline.outcomes import RequestRecord
from kvrouter.state.load.bulletin import TenantBulletin

_TICK_S = 0.25


class Tenants:
    def __init__(
        self, settings: Settings, bulletin: TenantBulletin, count_replicas: Callable[[], int]
    ) -> None:
        self.accounts: dict[str, Account] = {}
        self._settings = settings
        self._confirmations = Confirmations(bulletin, count_replicas)
        self._next_tick_at = 0.0
        self.configure(settings.tenants)

    def configure(self, listed: Sequence[Tenant] | None) -> None:
        """`listed` is None if the config file has no list of tenants."""
        api_key = self._settings.api_key
        self.are_listed = listed is not None
        self.needs_key = self.are_listed or bool(api_key)
        self._default = Tenant(
            DEFAULT_NAME,
            frozenset([digest_of(api_key.encode())] if api_key else []),
            max_priority=None,
            cache="private" if self.are_listed else "shared",
        )
        tenants = [*([self._default] if api_key or listed is None else []), *(listed or ())]
        self.by_name = {tenant.name: tenant for tenant in tenants}
        # A lookup by digest takes no longer for a key that is nearly right.
        self._by_key = {key: tenant for tenant in tenants for key in tenant.keys}
        for tenant in tenants:
            if tenant.name not in self.accounts:
                self.accounts[tenant.name] = Account(tenant, self._confirmations)
            self.accounts[tenant.name].limiter.configure(tenant)

    @property
    def are_several(self) -> bool:
        return len(self.by_name) > 1

    def identify(self, headers: Headers) -> Tenant:
        """Raises ApiError if the client may not call us."""
        if not self.needs_key:
            check_not_from_other_site(headers, self._settings)
            return self._default
        for key in offered_keys(headers):
            if tenant := self._by_key.get(digest_of(key)):
                return tenant
        raise wrong_key("API key")

    def tab_for(self, record: RequestRecord) -> Tab:
        record.tenant = tenant = self.identify(record.call.headers)
        return Tab(tenant, self.accounts[tenant.name], record.api, record.reply)

    def tick(self, now: float) -> None:
        if now < self._next_tick_at:
            return
        self._next_tick_at = now + _TICK_S
        for name, account in list(self.accounts.items()):
            account.limiter.tick(now)
            if name not in self.by_name and not account.limiter.open_requests:
                del self.accounts[name]
                self._confirmations.bulletin.limits.withdraw(name)
