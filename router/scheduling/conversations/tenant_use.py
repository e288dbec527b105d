"""How much of a thrashing fleet each tenant has had of late, which decides whose conversations make room.

The fair queue cannot say: it forgives a tenant's lag unless requests wait for a free rank, and here they wait
for cache instead.
"""

import math

_FORGOTTEN_S = 0.001


class TenantUse:
    def __init__(self) -> None:
        self._used_s: dict[str, float] = {}
        """GPU time over the tenant's weight, for this replica's requests."""
        self._faded_at = 0.0

    def charge(self, tenant: str, weighted_s: float) -> None:
        self._used_s[tenant] = self._used_s.get(tenant, 0.0) + weighted_s

    def standings(self, horizon_s: float, now: float) -> dict[str | None, float]:
        """Each tenant's use as a share of the greatest. Use fades over `horizon_s`."""
        fade, self._faded_at = math.exp((self._faded_at - now) / horizon_s), now
        self._used_s = {name: fade * used for name, used in self._used_s.items() if used > _FORGOTTEN_S}
        most = max(self._used_s.values(), default=0.0) or 1.0
        return {name: used / most for name, used in self._used_s.items()}
