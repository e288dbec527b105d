"""Serves a request with `n` above 1 as that many hand-offs on one pair, and joins their replies."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.http.connection import Pipe
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.joining import ChoicesJoiner, Joiner

HandOff = Callable[[Exchange, Body, Callable[[], None]], Awaitable[Leg]]
"""Runs both legs for a body, and calls the function once prefill has replied."""

# SGLang derives the seeds of a request's samples in this way, so a seed gives what it would unsplit.
_SEED_STRIDE = 0x9E3779B97F4A7C15


async def run_samples(exchange: Exchange, count: int, hand_off: HandOff) -> Leg:
    """Returns at the first output, as any leg does. Closing the leg ends every sample."""
    samples = _Samples(exchange, count, hand_off)
    running = asyncio.create_task(samples.run())
    samples.pipe.on_close = running.cancel
    leg = Leg.unwatched(exchange.decode, samples.pipe.response)
    await leg.begin(exchange.services.uses_our_key)
    return leg


class _Samples:
    def __init__(self, exchange: Exchange, count: int, hand_off: HandOff) -> None:
        api, body = exchange.request.api, exchange.request.body
        self.pipe = Pipe()
        self._exchange = exchange
        self._hand_off = hand_off
        # Made now, since the request's own body is released at its first output.
        self._bodies = [body.amended(_one_sample(api, body, sample)) for sample in range(count)]
        self._joiner = (Joiner if api.sampling_field else ChoicesJoiner)(count)
        self._is_prompt_cached = asyncio.Event()

    async def run(self) -> None:
        """The first failure ends all samples. The reader of the pipe gets it."""
        tasks = [asyncio.create_task(self._run_sample(*each)) for each in enumerate(self._bodies)]
        try:
            is_stream, *_ = await asyncio.gather(*tasks)
            self.pipe.end(self._joiner.last_events() if is_stream else self._joiner.reply())
        except UNREADABLE:
            self.pipe.fail(LegError(self._exchange.decode, Fault.BROKEN, "its reply is not a completion"))
        except Exception as error:  # noqa: BLE001 - raised again in the request's own task
            self.pipe.fail(error)
        finally:
            for task in tasks:
                task.cancel()

    async def _run_sample(self, sample: int, body: Body) -> bool:
        """Returns whether its reply was a stream."""
        if sample:  # Sent together, they might each compute the prompt.
            await self._is_prompt_cached.wait()
        on_prefilled = (lambda: None) if sample else self._first_prefilled
        with await self._hand_off(self._exchange, body, on_prefilled) as leg:
            body.release()
            self._is_prompt_cached.set()
            self.pipe.begin(leg.response.headers)
            if leg.is_stream:
                await self._pass_events(sample, leg)
            else:
                self._joiner.add_reply(sample, leg.first)
            return leg.is_stream

    def _first_prefilled(self) -> None:
        self._exchange.prefill_ended()
        self._is_prompt_cached.set()

    async def _pass_events(self, sample: int, leg: Leg) -> None:
        events = leg.first
        while events:
            if not leg.reader.error:  # `more` raises it.
                await self.pipe.write(self._joiner.events(sample, events))
                leg.note_resumed(time.monotonic())
            events = await leg.more()
        if not leg.reader.has_final_event:
            raise LegError(leg.rank, Fault.BROKEN, "its stream ended in the middle of the reply")


def _one_sample(api: Api, body: Body, sample: int) -> dict[str, object]:
    """The changes that leave one sample of the request."""
    # An engine refuses a request whose id is already running.
    changes: dict[str, object] = {"rid": None} if sample else {}
    if api.sampling_field is None:
        return changes | _with_own_seed(body.only([api.seed_field]), api.seed_field, sample)
    settings = body.get(api.sampling_field)
    if isinstance(settings, list):
        own = [
            _with_own_seed(each, api.seed_field, sample) if isinstance(each, dict) else each
            for each in settings
        ]
        return changes | {api.sampling_field: own}
    return changes | {api.sampling_field: _with_own_seed(settings, api.seed_field, sample)}


def _with_own_seed(settings: dict[str, object], seed_field: str, sample: int) -> dict[str, object]:
    seed = settings.get(seed_field)
    if sample and isinstance(seed, int | float | str):
        try:
            signed = (int(seed) + sample * _SEED_STRIDE + 2**63) % 2**64 - 2**63
        except (ValueError, OverflowError):
            return settings | {"n": 1}  # The engine will refuse the first sample for it.
        return settings | {"n": 1, seed_field: signed}
    return settings | {"n": 1}
