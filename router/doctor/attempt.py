"""Sends one request to chosen ranks through the router's own hand-off, with no retry, and records it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kvrouter.router.config.settings import Settings
from kvrouter.router.doctor.pairs import RankPair
from kvrouter.router.doctor.samples import SampleRequest
from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.connector import run_legs
from kvrouter.router.handoff.exchange import Exchange, Request, Services, new_id
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.http.connection import Payload
from kvrouter.router.http.headers import bearer, for_engine
from kvrouter.router.protocol.apis import COMPLETIONS
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.usage import Usage
from kvrouter.router.scheduling.booking import Booking, Decision
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.keys import Prompt

_MAX_KEPT_BYTES = 2**20
_MAX_PERIODS = 3
_LONGEST_STEP_S = 300.0


@dataclass
class SentLeg:
    rank: Rank
    body: bytes
    is_clean_up: bool
    """Sent after the attempt had ended, to free the KV that it left on an engine."""
    sent_at: float = field(default_factory=time.time)
    seconds: float | None = None
    status: int | None = None
    reply: bytes = b""
    error: str | None = None

    @property
    def usage(self) -> Usage | None:
        return read_output(self.reply).usage


@dataclass
class Attempt:
    prompt: Prompt
    id: str = ""
    legs: list[SentLeg] = field(default_factory=list)
    fallbacks: Counter[HandoffFallback] = field(default_factory=Counter)
    has_ended: bool = False
    is_served: bool = False
    error: ApiError | None = None
    silent: list[Rank] = field(default_factory=list)
    """The ranks that had not replied when the time ran out."""
    timeout_s: float = 0.0
    """Grows while the engines show progress."""
    length: int = 0
    """The prompt's tokens, as the engine counted them."""
    hit: int | None = None
    """The first rank's cache hit, if the replies tell it."""

    def leg_to(self, rank: Rank) -> SentLeg | None:
        return next((leg for leg in self.legs if leg.rank is rank and not leg.is_clean_up), None)


class _RecordedExchange(Exchange):
    attempt: Attempt

    async def send(self, rank: Rank, body: Payload, *args: Any, **options: Any) -> Leg:
        whole = b"".join(body) if isinstance(body, list) else body
        sent = SentLeg(rank, whole, is_clean_up=self.attempt.has_ended)
        self.attempt.legs.append(sent)
        try:
            leg = await super().send(rank, body, *args, **options)
        except LegError as error:
            sent.error = error.cause
            if error.answer:
                sent.status, sent.reply = error.answer[0].status, error.answer[1][:_MAX_KEPT_BYTES]
            raise
        finally:
            sent.seconds = round(time.time() - sent.sent_at, 3)
        sent.status, sent.reply = leg.response.status, leg.first[:_MAX_KEPT_BYTES]
        return leg


async def send(
    attempt: Attempt, sample: SampleRequest, pair: RankPair, services: Services, settings: Settings
) -> None:
    """Fills in `attempt` as it goes, so that an interrupted one still shows how far it got."""
    prefill, decode = pair.prefill, pair.decode
    first = Candidate(prefill, sample.prompt, is_whole=prefill is decode)
    decision = Decision(first, first if first.is_whole else Candidate(decode, sample.prompt))
    speed = SpeedModel(settings.ttft_target)
    booking = Booking(sample.shape, decision, speed, time.monotonic(), on_release=lambda _: None)
    headers = for_engine([], bearer(settings.worker_key))
    request = Request(COMPLETIONS, headers, sample.body, b"doctor-" + new_id(8))
    services = replace(services, fallbacks=attempt.fallbacks)
    exchange = _RecordedExchange(services, request, booking, is_retry=True)
    exchange.attempt, attempt.id = attempt, exchange.id.decode()
    try:
        async with _deadline(attempt, (prefill, decode)):
            leg = await run_legs(exchange)
    except ApiError as error:
        attempt.error = error
    except TimeoutError:
        # With no leg open, the connector was waiting for prefill's bootstrap server or notice.
        attempt.silent = [each.rank for each in attempt.legs if each.status is None] or [prefill]
    else:
        leg.close()
        _note_reply(attempt, exchange, leg.first)
        booking.completed(None, time.monotonic())
    finally:
        attempt.has_ended = True
        booking.release(time.monotonic())


@asynccontextmanager
async def _deadline(attempt: Attempt, ranks: tuple[Rank, Rank]) -> AsyncIterator[None]:
    """A timeout that is extended a few times while the engines' counters show progress."""
    period_s = attempt.timeout_s

    async def expire(deadline: asyncio.Timeout) -> None:
        for period in range(1, _MAX_PERIODS + 1):
            attempt.timeout_s, before = period * period_s, [rank.work_done for rank in ranks]
            await asyncio.sleep(period_s)
            if before == [rank.work_done for rank in ranks] or attempt.timeout_s >= _LONGEST_STEP_S:
                break
        deadline.reschedule(asyncio.get_running_loop().time())

    async with asyncio.timeout(None) as deadline:
        expiry = asyncio.create_task(expire(deadline))
        try:
            yield
        finally:
            expiry.cancel()


def _note_reply(attempt: Attempt, exchange: Exchange, reply: bytes) -> None:
    usage = read_output(exchange.hits.corrected(reply)).usage
    if usage is None:
        attempt.error = LegError(exchange.decode, Fault.BROKEN, "its reply is not a completion")
        return
    attempt.is_served, attempt.length, attempt.hit = True, usage.prompt_tokens, usage.cached_tokens
