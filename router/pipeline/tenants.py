"""Finds the tenant that a request's key belongs to."""

from collections.abc import Sequence

from kvrouter.router.config.settings import Settings
from kvrouter.router.config.tenants import DEFAULT_NAME, Tenant, digest_of
from kvrouter.router.http.headers import Headers
from kvrouter.router.pipeline.access import check_not_from_other_site, offered_keys, wrong_key


class Tenants:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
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
        self.all = [*([self._default] if api_key or listed is None else []), *(listed or ())]
        # A lookup by digest takes no longer for a key that is nearly right.
        self._by_key = {key: tenant for tenant in self.all for key in tenant.keys}

    def identify(self, headers: Headers) -> Tenant:
        """Raises ApiError if the client may not call us."""
        if not self.needs_key:
            check_not_from_other_site(headers, self._settings)
            return self._default
        for key in offered_keys(headers):
            if tenant := self._by_key.get(digest_of(key)):
                return tenant
        raise wrong_key("API key")
