"""What each tenant has used, and one request's part in that."""

import math
import time
from collections import Counter
from datetime import UTC, datetime

from kvrouter.router.config.tenants import Tenant
from kvrouter.router.http.headers import Headers
from kvrouter.router.pipeline.limits import Confirmations, Limit, Limiter, LimitError, Second
from kvrouter.router.pipeline.privacy import check_use
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.protocol.apis import MESSAGES, Api, error_api_for
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.decaying_ratio import DecayingRatio
from kvrouter.router.scheduling.shares import Bill

# Reserved for a reply that has no limit of its own, until the tenant's usual length is known.
_INITIAL_REPLY_TOKENS = 1024
_HEADER_UNITS = {Limit.REQUESTS_PER_MINUTE: "requests", Limit.TOKENS_PER_MINUTE: "tokens"}


class Account:
    """One for each tenant's name. It outlives reloads of the config file."""

    def __init__(self, tenant: Tenant, confirmations: Confirmations) -> None:
        self.limiter = Limiter(tenant, confirmations)
        self.requests = self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.gpu_s = 0.0
        self.lowered_priorities = 0
        self.refusals: Counter[Limit] = Counter()
        self.reply_tokens = DecayingRatio(_INITIAL_REPLY_TOKENS)


class Tab:
    """One request on its tenant's account. The owner must call `close`, however the request ends."""

    _is_open = _was_refused = False
    _reservation: tuple[int, Second] | None = None
    _bill: Bill | None = None

    def __init__(self, tenant: Tenant, account: Account, api: Api, reply: Reply) -> None:
        self.tenant = tenant
        self.account = account
        self._api = api
        self._reply = reply

    async def open(self) -> None:
        """Applies the limits on requests, before the body is read."""
        try:
            await self.account.limiter.open()
            self._is_open = True
        except LimitError as error:
            self.account.refusals[error.limit] += 1
            raise
        finally:
            self._show_limits()

    async def reserve(self, shape: RequestShape) -> None:
        """Applies the limit on tokens, to the prompt and the longest reply that was asked for."""
        self._bill, account = shape.bill, self.account
        if account.limiter.tenant.tokens_per_minute:
            reply_tokens = shape.choices * (shape.max_tokens or math.ceil(account.reply_tokens.value))
            is_exact = all(each.is_exact for each in shape.prompts.values())
            try:
                self._reservation = await account.limiter.reserve(shape.prompt_tokens, is_exact, reply_tokens)
            except LimitError as error:
                account.refusals[error.limit] += 1
                self._was_refused = True
                raise
            finally:
                self._show_limits()

    def close(self) -> None:
        if not self._is_open:
            return
        account, entry = self.account, self._reply.entry
        prompt_tokens, completion_tokens = entry.prompt_tokens or 0, entry.completion_tokens or 0
        account.requests += not self._was_refused
        account.prompt_tokens += prompt_tokens
        account.cached_tokens += entry.cached_tokens or 0
        account.completion_tokens += completion_tokens
        if bill := self._bill:
            bill.expect(0.0)
            account.gpu_s += bill.spent_s
            if self.tenant.cache == "private" and (exchange := self._reply.exchange):
                check_use(self._api, exchange.prefill.worker)
        if self._reservation:
            account.limiter.settle(self._reservation, prompt_tokens + completion_tokens)
            if completion_tokens:
                account.reply_tokens.observe(completion_tokens, 1)
        account.limiter.close()

    def _show_limits(self) -> None:
        if self.tenant.has_limits:
            self._reply.set_limit_headers(_limit_headers(self.account.limiter, self._api))


def _limit_headers(limiter: Limiter, api: Api) -> Headers:
    """OpenAI's, and on Anthropic's routes that API's as well."""
    headers = {}
    for limit, unit in _HEADER_UNITS.items():
        if allowed := getattr(limiter.tenant, limit):
            left = max(0, int(limiter.left(limit)))
            reset_s = math.ceil(limiter.frees_in_s(limit, allowed - left))
            for name, value in (("limit", allowed), ("remaining", left), ("reset", f"{reset_s}s")):
                headers[f"x-ratelimit-{name}-{unit}"] = value
            if error_api_for(api.path) is MESSAGES:
                reset_at = f"{datetime.fromtimestamp(time.time() + reset_s, UTC):%Y-%m-%dT%H:%M:%SZ}"
                for name, value in (("limit", allowed), ("remaining", left), ("reset", reset_at)):
                    headers[f"anthropic-ratelimit-{unit}-{name}"] = value
    return [(name.encode(), str(value).encode()) for name, value in headers.items()]
