"""The Responses API's state. The router keeps it, so that any worker can serve a conversation's next turn."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Raw

from kvrouter.events.time_slicer import TimeSlicer, end_tasks
from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.pipeline.body_budget import Kept, Share
from kvrouter.router.pipeline.call import Call
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.response_items import (
    PREVIOUS_ID,
    Fields,
    ItemList,
    decode_fields,
    input_of,
    output_of,
    with_input,
)
from kvrouter.router.protocol.sse import edit_payloads
from kvrouter.state.redis.context import StoreContext
from kvrouter.state.redis.link import RedisLink, StoreError
from kvrouter.state.redis.responses import RedisResponses
from kvrouter.state.responses import Chain, MemoryResponses, NewResponse, ResponseStore, StoreOutcome

log = logging.getLogger(__name__)

MAX_TURNS = 10_000
"""This bounds the time for which reading a chain occupies Redis."""
_SWEEP_INTERVAL_S = 1.0
_FINISHED = (b'"completed"', b'"incomplete"')
_WHY_MISSING = {
    "none": "This router stores no responses (--response-store none). Send the whole history as input.",
    "memory": (
        "It has expired, was evicted or deleted, was not stored, or was made by another replica: "
        "each keeps its own, unless they run with --response-store redis."
    ),
    "redis": "It has expired, was evicted or deleted, or was not stored.",
}


class StoredResponses:
    def __init__(
        self,
        settings: Settings,
        redis: StoreContext | None,
        open_requests: OpenRequests,
        shared: ResponseStore | None = None,
    ) -> None:
        """`shared` stands in for memory in a router of several processes."""
        self.outcomes: Counter[StoreOutcome] = Counter()
        self.store: ResponseStore
        limits = settings.response_ttl, settings.response_store_bytes
        if settings.response_store == "redis" and settings.redis and redis:
            self.store = RedisResponses(RedisLink(settings.redis, redis.prefix), redis.prefix, *limits)
        else:
            self.store = shared or MemoryResponses(*limits)
        self._kind = settings.response_store
        self._open_requests = open_requests
        self._slicer = TimeSlicer()
        self._sweeper = asyncio.create_task(self._keep_sweeping())

    async def begin(self, call: Call, tenant: str, body: Body) -> Body:
        """Returns the body with its history in `input`, and has the reply stored if the request wants it."""
        previous_id, chain = body.get(PREVIOUS_ID), Chain()
        is_stored = self._kind != "none" and body.get("store") in (None, True)
        if not (previous_id or is_stored):
            return body
        new_input = input_of(body)
        if previous_id:
            if not isinstance(previous_id, str):
                raise ApiError(400, "invalid_request", f"{PREVIOUS_ID} must be a string.", PREVIOUS_ID)
            if new_input is None:
                raise ApiError(400, "invalid_request", "input must be a string or a list of items.", "input")
            chain, body = await self._continued(call, tenant, previous_id, body, new_input)
        call.editor = pending = _PendingResponse(self, call, tenant, previous_id, chain)
        if is_stored and new_input is not None:
            pending.keep_input(new_input, Kept(self._open_requests.bodies))
        return body

    async def get(self, tenant: str, response_id: str) -> bytes:
        with _reaching_store():
            found = await self.store.get(tenant, response_id)
        if not found:
            raise self._missing(response_id)
        return found

    async def delete(self, tenant: str, response_id: str) -> None:
        with _reaching_store():
            if not await self.store.delete(tenant, response_id):
                raise self._missing(response_id)

    async def input_items(self, tenant: str, response_id: str) -> ItemList:
        """All that the model was given for this response, earlier turns included."""
        share, items = Share(self._open_requests.bodies), ItemList(response_id)
        try:
            with _reaching_store():
                if chain := await self.store.chain(tenant, response_id, renews=False):
                    share.arrived(chain.size)
                if not (runs := chain and await self.store.items(chain)):
                    raise self._missing(response_id)
            await self._slicer.run(items.read(runs[:-1]))
        finally:
            share.release()
        return items

    async def put(self, new: NewResponse) -> None:
        """The client gets its reply whatever happens here."""
        try:
            self.outcomes[await self.store.put(new)] += 1
        except StoreError:
            self.outcomes[StoreOutcome.REDIS_FAILED] += 1

    async def close(self) -> None:
        await end_tasks(self._sweeper)
        await self.store.close()

    async def _continued(
        self, call: Call, tenant: str, previous_id: str, body: Body, new_input: bytes
    ) -> tuple[Chain, Body]:
        with _reaching_store():
            if chain := await self.store.chain(tenant, previous_id, renews=True):
                if chain.turns >= MAX_TURNS:
                    message = f"A chain may have {MAX_TURNS} responses. Send the history as input."
                    raise ApiError(413, "body_too_large", message, PREVIOUS_ID)
                self._open_requests.make_room(call, len(body.raw) + chain.size)
            if not (chain and (runs := await self.store.items(chain))):
                raise self._missing(previous_id, PREVIOUS_ID)
        return chain, await self._open_requests.parse_body(call, with_input(body, [*runs, new_input]))

    def _missing(self, response_id: str, param: str | None = None) -> ApiError:
        """Another tenant's response gets the same words as one that never was."""
        message = f"Response with id '{response_id[:200]}' not found. {_WHY_MISSING[self._kind]}"
        return ApiError(404, "previous_response_not_found" if param else "response_not_found", message, param)

    async def _keep_sweeping(self) -> None:
        cause = None
        while True:
            try:
                await self.store.sweep()
                cause = None
            except StoreError as error:
                if cause != str(error):
                    log.warning("responses cannot be stored", extra={"cause": str(error)})
                cause = str(error)
            await asyncio.sleep(_SWEEP_INTERVAL_S)


@contextmanager
def _reaching_store() -> Iterator[None]:
    try:
        yield
    except StoreError:
        message = "The stored responses cannot be reached. The router's log has the cause."
        raise ApiError(503, "response_store_down", message) from None


class _PendingResponse:
    """Reads the reply as the client gets it, and so needs to know nothing of retries and resumed streams."""

    _input: bytes | None = None
    """None if there is nothing to store."""
    _kept: Kept | None = None
    _lost_input = False

    def __init__(
        self, responses: StoredResponses, call: Call, tenant: str, previous_id: str | None, before: Chain
    ) -> None:
        self._responses = responses
        self._call = call
        self._tenant = tenant
        self._previous_id = previous_id
        self._before = before

    def keep_input(self, items: bytes, kept: Kept) -> None:
        self._input, self._kept = items, kept
        kept.hold(len(items), self._lose_input)

    def whole(self, body: bytes) -> bytes:
        with suppress(KeyError, *UNREADABLE):
            response = decode_fields(body)
            if self._previous_id:
                response[PREVIOUS_ID] = Raw(msgspec.json.encode(self._previous_id))
                body = msgspec.json.encode(response)
            if bytes(response["status"]) in _FINISHED:
                self._store(response, body)
        return body

    def events(self, data: bytes) -> bytes:
        return edit_payloads(data, b'"response":', self._event)

    def close(self) -> None:
        self._input = None
        if self._kept:
            self._kept.release()

    def _event(self, payload: bytes) -> bytes:
        with suppress(KeyError, *UNREADABLE):
            event = decode_fields(payload)
            event["response"] = Raw(self.whole(bytes(event["response"])))
            if self._previous_id:
                return msgspec.json.encode(event)
        return payload

    def _lose_input(self) -> None:
        self._input, self._lost_input = None, True

    def _store(self, response: Fields, body: bytes) -> None:
        if self._lost_input:
            self._responses.outcomes[StoreOutcome.OPEN_BYTES] += 1
        elif self._input is not None:
            before, output = self._before, output_of(response)
            chain = Chain(
                secrets.token_hex(12), before.turns + 1, before.size + len(self._input) + len(output)
            )
            response_id = msgspec.json.decode(response["id"], type=str)
            new = NewResponse(self._tenant, response_id, body, chain, before.turn, self._input, output)
            # The client may send its next turn, to any replica, as soon as it has read this.
            self._call.hold_reply(self._responses.put(new))
        self.close()
