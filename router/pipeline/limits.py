"""A tenant's limits on open requests, and on requests and tokens in any minute, over all replicas."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto

from kvrouter.router.config.tenants import Tenant
from kvrouter.router.errors import ApiError
from kvrouter.state.load.bulletin import LimitUse, TenantBulletin

_WINDOW_S = 60
# A client can see its reply end, and send the next request, just before we or another replica count the end.
_GRACE_S = 0.1
_GRACE_POLL_S = 0.005
_MAX_CONFIRMATION_WAIT_S = 1.0
# The most of a limit that all other replicas together can have admitted without our having heard of it.
_UNCONFIRMED_PART = 0.1


class Limit(StrEnum):
    MAX_CONCURRENT = auto()
    REQUESTS_PER_MINUTE = auto()
    TOKENS_PER_MINUTE = auto()


class LimitError(ApiError):
    def __init__(self, limit: Limit, message: str, wait_s: float) -> None:
        super().__init__(429, "rate_limit_exceeded", message, retry_after_s=max(1, math.ceil(wait_s)))
        self.limit = limit


@dataclass(slots=True)
class Second:
    ends_at: float
    amount: int = 0


class Window:
    """A sum over the last minute. A token bucket would allow twice its limit in the first."""

    def __init__(self) -> None:
        self.total = 0
        self._seconds: deque[Second] = deque()

    def add(self, amount: int, now: float) -> Second:
        if not self._seconds or self._seconds[-1].ends_at <= now:
            self._seconds.append(Second(now + 1))
        self._seconds[-1].amount += amount
        self.total += amount
        return self._seconds[-1]

    def refund(self, amount: int, second: Second) -> None:
        amount = min(amount, second.amount)
        second.amount -= amount
        self.total -= amount

    def expire(self, now: float) -> None:
        while self._seconds and self._seconds[0].ends_at + _WINDOW_S - 1 <= now:
            self.refund(self._seconds[0].amount, self._seconds.popleft())

    def frees_in_s(self, amount: int, now: float) -> float:
        """Until so much has expired. Infinite if it does not hold so much."""
        for second in self._seconds:
            if (amount := amount - second.amount) <= 0:
                return second.ends_at + _WINDOW_S - 1 - now
        return math.inf


class Confirmations:
    """Lets requests wait until the other replicas have been told of what this one has admitted."""

    def __init__(self, bulletin: TenantBulletin, count_replicas: Callable[[], int]) -> None:
        self.bulletin = bulletin
        self.count_replicas = count_replicas
        self._event = asyncio.Event()
        bulletin.on_confirmed = self._wake

    async def wait(self, until: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(until - time.monotonic()):
                await self._event.wait()

    def _wake(self) -> None:
        self._event.set()
        self._event.clear()


class Limiter:
    """Decides from what the replicas have last told each other.

    A replica admits only a small part of a limit before the others have heard of it, which bounds how far
    they can pass it together. Only a burst that is larger than that part waits.
    """

    def __init__(self, tenant: Tenant, confirmations: Confirmations) -> None:
        self.tenant = tenant
        self.open_requests = 0
        self._requests = Window()
        self._tokens = Window()
        self._owed_tokens = 0
        """Used beyond the limit. They enter the window as it gets room, so none is ever free."""
        self._confirmations = confirmations
        self._bulletin = confirmations.bulletin
        self._unconfirmed: dict[Limit, deque[tuple[int, int]]] = {limit: deque() for limit in Limit}
        """The amounts that we have admitted, each with the edition of the news that tells of it."""

    def configure(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self._bulletin.limits.withdraw(tenant.name)
        self._post()

    async def open(self) -> None:
        """Raises LimitError. Otherwise the caller must call `close`."""
        if self.tenant.has_limits:
            if self.left(Limit.TOKENS_PER_MINUTE) < 1:  # It need not be read and tokenized first.
                raise self._refusal(Limit.TOKENS_PER_MINUTE, 1, int(self.left(Limit.TOKENS_PER_MINUTE)))
            give_up_at = time.monotonic() + _GRACE_S
            while self.left(Limit.MAX_CONCURRENT) < 1 and time.monotonic() < give_up_at:  # noqa: ASYNC110
                await asyncio.sleep(_GRACE_POLL_S)
            await self._until_allowed({Limit.MAX_CONCURRENT: 1, Limit.REQUESTS_PER_MINUTE: 1})
            self._requests.add(1, time.monotonic())
        self.open_requests += 1
        self._post()

    def close(self) -> None:
        self.open_requests -= 1
        self._post()

    async def reserve(self, prompt_tokens: int, is_exact: bool, reply_tokens: int) -> tuple[int, Second]:
        """For a tenant with a limit on tokens. Raises LimitError. The caller must `settle` the result."""
        limit = self.tenant.tokens_per_minute
        assert limit
        if is_exact and prompt_tokens > limit:  # Not a 429, which clients would retry for ever.
            cause = f"its {prompt_tokens} tokens are more than the {limit} a minute of '{self.tenant.name}'"
            raise ApiError(400, "prompt_over_limit", f"This prompt can never be served: {cause}.")
        tokens = min(prompt_tokens + reply_tokens, limit)
        await self._until_allowed({Limit.TOKENS_PER_MINUTE: tokens})
        second = self._tokens.add(tokens, time.monotonic())
        self._post()
        return tokens, second

    def settle(self, reservation: tuple[int, Second], tokens: int) -> None:
        reserved, second = reservation
        if tokens > reserved:
            self._owed_tokens += tokens - reserved
            self.tick(time.monotonic())
        else:
            self._tokens.refund(reserved - tokens, second)

    def tick(self, now: float) -> None:
        self._requests.expire(now)
        self._tokens.expire(now)
        if self._owed_tokens:
            room = (self.tenant.tokens_per_minute or self._owed_tokens) - self._tokens.total
            self._tokens.add(paid := max(0, min(room, self._owed_tokens)), now)
            self._owed_tokens -= paid
        self._post()

    def left(self, limit: Limit) -> float:
        if (allowed := getattr(self.tenant, limit)) is None:
            return math.inf
        uses = self._own_use(), *self._bulletin.limits.of_others(self.tenant.name)
        return float(allowed - sum([getattr(use, _FIELDS[limit]) for use in uses]))

    def frees_in_s(self, limit: Limit, amount: int) -> float:
        """About how long until so much more is left."""
        if limit is Limit.MAX_CONCURRENT or amount <= 0:
            return 0.0
        window = self._tokens if limit is Limit.TOKENS_PER_MINUTE else self._requests
        others = self._bulletin.limits.of_others(self.tenant.name)
        elsewhere = [
            getattr(use, f"{_FIELDS[limit]}_free_in_s") for use in others if getattr(use, _FIELDS[limit])
        ]
        return min(window.frees_in_s(amount, time.monotonic()), _WINDOW_S, *elsewhere)

    async def _until_allowed(self, amounts: dict[Limit, int]) -> None:
        give_up_at = time.monotonic() + _MAX_CONFIRMATION_WAIT_S
        while False in [self._is_own_part(*each) for each in amounts.items()]:
            if time.monotonic() >= give_up_at:
                break
            await self._confirmations.wait(give_up_at)
        for limit, amount in amounts.items():
            if getattr(self.tenant, limit) and self._confirmations.count_replicas() > 1:
                self._unconfirmed[limit].append((self._bulletin.edition + 1, amount))

    def _is_own_part(self, limit: Limit, amount: int) -> bool:
        """Raises LimitError if so much is not left at all."""
        if (left := self.left(limit)) < amount:
            raise self._refusal(limit, amount, int(left))
        replicas, unconfirmed = self._confirmations.count_replicas(), self._unconfirmed[limit]
        while unconfirmed and (replicas == 1 or unconfirmed[0][0] <= self._bulletin.confirmed):
            unconfirmed.popleft()
        if left == math.inf or not (taken := sum([each for _, each in unconfirmed])):
            return True
        part: float = _UNCONFIRMED_PART * getattr(self.tenant, limit) / (replicas - 1)
        return taken + amount <= min(part, (left + taken) / replicas)

    def _refusal(self, limit: Limit, amount: int, left: int) -> LimitError:
        what = f"{getattr(self.tenant, limit)} {_UNITS[limit]}"
        message = f"The tenant '{self.tenant.name}' is at its limit of {what}."
        if left > 0:
            message += f" This request reserves {amount} for its prompt and max_tokens, and {left} are left."
        return LimitError(limit, message, self.frees_in_s(limit, amount - left))

    def _own_use(self, *free_in_s: int) -> LimitUse:
        tokens = self._tokens.total + self._owed_tokens
        return LimitUse(self.open_requests, self._requests.total, tokens, *free_in_s)

    def _post(self) -> None:
        if self.tenant.has_limits:
            waits = [
                min(each.frees_in_s(1, time.monotonic()), _WINDOW_S)
                for each in (self._requests, self._tokens)
            ]
            self._bulletin.limits.post(self.tenant.name, self._own_use(*map(math.ceil, waits)))


_FIELDS = dict(zip(Limit, ("open_requests", "requests", "tokens"), strict=True))
_UNITS = dict(zip(Limit, ("open requests", "requests a minute", "tokens a minute"), strict=True))
