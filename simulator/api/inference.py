"""The inference routes, from request to reply."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from itertools import cycle

from kvrouter.simulator.api.audio import read_form
from kvrouter.simulator.api.endpoints import ENDPOINTS, Endpoint
from kvrouter.simulator.api.output import Step
from kvrouter.simulator.api.replies import Reply
from kvrouter.simulator.api.stream import EventStream, StepError
from kvrouter.simulator.api.validation import pinned_rank, sequences_for
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.generation import Generation
from kvrouter.simulator.handoff.channel import TransferError
from kvrouter.simulator.handoff.connector import CoreRequest, Leg
from kvrouter.simulator.http.body import Body, parse_json
from kvrouter.simulator.http.errors import ApiError
from kvrouter.simulator.http.server import Exchange
from kvrouter.simulator.process import Process, ReceivedRequest
from kvrouter.simulator.rank import Rank

# vLLM's balancer counts a waiting request as this many running ones.
_WAITING_WEIGHT = 4


class Inference:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._config = process.config
        self._round_robin = cycle(process.ranks)

    async def handle(self, exchange: Exchange) -> None:
        record = ReceivedRequest(exchange.path, exchange.headers, exchange.body, exchange.client_port)
        request_log = self._process.request_log
        request_log.requests.append(record)
        request_log.open_requests += 1
        try:
            endpoint = ENDPOINTS[exchange.path]
            record.json = read_form(exchange) if endpoint.takes_form else parse_json(exchange.body)
            await self._crash_without_bootstrap_room(exchange, record)
            await self._inject_faults(exchange, record)
            await self._serve(exchange, record, endpoint)
        except ApiError:
            record.outcome = "rejected"
            raise
        finally:
            request_log.open_requests -= 1
            record.outcome = record.outcome or "aborted"

    async def _crash_without_bootstrap_room(self, exchange: Exchange, record: ReceivedRequest) -> None:
        """Before 1.0, SGLang's controller asserts that a request names a room, which picks prefill's rank."""
        config = self._config
        is_old = config.kind == "sglang" and (config.version or "").startswith("0.")
        if is_old and config.role == "prefill" and config.ranks > 1 and "bootstrap_room" not in record.json:
            self._process.connector.crash("req.bootstrap_room should not be None")
            await exchange.hang()

    async def _inject_faults(self, exchange: Exchange, record: ReceivedRequest) -> None:
        faults = self._process.faults
        if faults.reset_reused_connections > 0 and exchange.reused_connection:
            faults.reset_reused_connections -= 1
            record.outcome = "rejected"
            await exchange.cut()
        if faults.fail_status is not None:
            raise ApiError("Injected failure", faults.fail_status)
        if faults.hang:
            await exchange.hang()

    async def _serve(self, exchange: Exchange, record: ReceivedRequest, endpoint: Endpoint) -> None:
        config, connector = self._config, self._process.connector
        body = endpoint.parse(record.json, config.kind)
        if not endpoint.keeps_salt(config):
            body.cache_salt = None
        reply = endpoint.replies[config.kind](config, body, exchange.headers.get("x-request-id"))
        try:
            connector.check(body)
            sequences = self._sequences_for(body, endpoint)
            pin = exchange.headers.get("x-data-parallel-rank") if endpoint.is_pinned(config) else None
            rank = self._choose_rank(pin, body, len(sequences))
        except ApiError:
            await connector.decline(body.kv_transfer_params or {}, reply.id)
            raise
        record.rank, record.sequences = rank.index, sequences
        requests = [
            CoreRequest(body, reply.id, rank, sequence, index) for index, sequence in enumerate(sequences)
        ]
        legs = [
            Leg(connector, request) if endpoint.embeds else connector.leg(request) for request in requests
        ]
        reply.attach(legs)
        generation = Generation(connector, legs)
        try:
            answer = self._stream if body.stream else self._answer_unstreamed
            await answer(exchange, record, generation, reply)
        finally:
            generation.close()

    def _sequences_for(self, body: Body, endpoint: Endpoint) -> list[Sequence]:
        sequences = sequences_for(body, self._config, chat=body.messages is not None)
        stops = self._process.faults.first_token_stops and not (body.ignore_eos or body.min_tokens)
        for sequence in sequences:
            sequence.embeds = endpoint.embeds
            if stops:
                sequence.stop_at_once()
            if body.frequency_penalty or body.presence_penalty or body.response_format:
                # Penalties and grammars see only generated tokens, so where the prompt ends matters.
                sequence.checksum ^= len(sequence.prompt.tokens)
        return sequences

    def _choose_rank(self, pin: str | None, body: Body, sequences: int) -> Rank:
        ranks = self._process.ranks
        pinned = pinned_rank(pin, body, self._config)
        if pinned is None:
            pinned = self._process.connector.rank_for(body)
        if pinned is not None:
            rank = ranks[pinned]
        elif self._config.kind == "vllm":
            rank = min(ranks, key=lambda rank: _WAITING_WEIGHT * rank.waiting + rank.running)
        else:
            rank = next(self._round_robin)
        if not rank.scheduler.has_room_for(sequences):
            raise ApiError("The request queue is full.", 503)
        return rank

    async def _steps(self, generation: Generation, reply: Reply) -> AsyncIterator[tuple[int, Step]]:
        """Each choice's steps up to its end, which a stop string or token may bring before its limit."""
        abort_after, running = self._process.faults.abort_after_tokens, len(reply.outputs)
        async with aclosing(generation.tokens()) as tokens:
            async for index, position in tokens:
                output = reply.outputs[index]
                if not output.finish_reason:
                    yield index, output.advance(aborts=position + 1 == abort_after)
                    running -= bool(output.finish_reason)
                if not running:
                    return

    async def _answer_unstreamed(
        self, exchange: Exchange, record: ReceivedRequest, generation: Generation, reply: Reply
    ) -> None:
        try:
            async for _ in self._steps(generation, reply):
                pass
        except TransferError as error:
            raise self._failure(error) from error
        record.outcome = "finished"
        await exchange.reply_json(reply.whole(generation.handoff))

    async def _stream(
        self, exchange: Exchange, record: ReceivedRequest, generation: Generation, reply: Reply
    ) -> None:
        stream = EventStream(exchange, self._process.faults, named=reply.names_events)
        try:
            if (opening := reply.opening_events()) is not None:
                await stream.begin()
                await stream.send(opening)
            async for index, step in self._steps(generation, reply):
                await stream.send(reply.token_events(index, step))
        except (TransferError, StepError) as error:
            record.outcome = "rejected"
            await stream.send(reply.error_events(self._failure(error)) or await exchange.cut())
        else:
            await stream.send(reply.closing_events())
        await stream.send_done()
        record.outcome = record.outcome or "finished"
        await exchange.end_stream()

    def _failure(self, error: TransferError | StepError) -> ApiError:
        if isinstance(error, StepError):
            return ApiError("Injected failure", 500)
        # vLLM gives the reason only in its log.
        return ApiError("Internal server error" if self._config.kind == "vllm" else str(error), error.status)
