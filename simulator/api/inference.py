"""The completion and chat routes."""

from contextlib import suppress
from itertools import cycle
from typing import Any

import msgspec

from simulator.api.body import Body, parse_body, parse_json
from simulator.api.errors import ApiError
from simulator.api.replies import Reply, SglangReply, VllmReply
from simulator.api.server import Exchange
from simulator.api.validation import pinned_rank, sequences_for
from simulator.core.sequence import Sequence
from simulator.generation import Generation
from simulator.nixl import RemoteBlocks, TransferError
from simulator.process import Process, ReceivedRequest
from simulator.rank import Rank

# vLLM's balancer counts a waiting request as this many running ones.
_WAITING_WEIGHT = 4


def _failed_transfer() -> ApiError:
    return ApiError("Internal server error", 500)


class _EventStream:
    """Server-sent events, cut short after `limit` of them."""

    def __init__(self, exchange: Exchange, limit: int | None) -> None:
        self._exchange = exchange
        self._limit = limit
        self._begun = False
        self._sent = 0

    async def begin(self) -> None:
        if not self._begun:
            self._begun = True
            await self._exchange.begin_stream()
            await self._cut_at_limit()

    async def send(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            await self.send_data(msgspec.json.encode(event))

    async def send_data(self, data: bytes) -> None:
        await self.begin()
        await self._exchange.write(b"data: " + data + b"\n\n")
        self._sent += 1
        await self._cut_at_limit()

    async def _cut_at_limit(self) -> None:
        if self._sent == self._limit:
            await self._exchange.cut()


class Inference:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._config = process.config
        self._turns = cycle(process.ranks)

    async def handle(self, exchange: Exchange) -> None:
        record = ReceivedRequest(exchange.path, exchange.headers, exchange.body, exchange.client_port)
        self._process.journal.requests.append(record)
        try:
            record.json = parse_json(exchange.body)
            await self._inject_faults(exchange, record)
            await self._serve(exchange, record)
        except ApiError:
            record.outcome = "rejected"
            raise
        finally:
            record.outcome = record.outcome or "aborted"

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

    async def _serve(self, exchange: Exchange, record: ReceivedRequest) -> None:
        chat = exchange.path == "/v1/chat/completions"
        body = parse_body(record.json, needs_messages=chat)
        remote = self._remote_blocks(body)
        try:
            sequences = sequences_for(body, self._config, chat=chat)
            rank = self._choose_rank(exchange, body, len(sequences))
        except ApiError:
            await self._decline(remote)
            raise
        record.rank, record.sequences = rank.index, sequences
        shape = VllmReply if self._config.kind == "vllm" else SglangReply
        reply = shape(self._config, body, sequences, exchange.headers.get("x-request-id"), chat)
        self._prepare_handoff(body, sequences, remote, reply)
        generation = Generation(self._process, rank, sequences, remote, reply.id)
        try:
            answer = self._stream if body.stream else self._answer_whole
            await answer(exchange, record, generation, reply)
        finally:
            generation.close()

    def _transfer_params(self, body: Body) -> dict[str, Any]:
        # An unsplit worker has no connector, and ignores them.
        return (body.kv_transfer_params or {}) if self._config.role != "worker" else {}

    def _remote_blocks(self, body: Body) -> RemoteBlocks | None:
        """Incomplete parameters are ignored, and the engine computes the prompt itself."""
        params = self._transfer_params(body)
        if params.get("do_remote_prefill"):
            with suppress(msgspec.ValidationError):
                return msgspec.convert(params, RemoteBlocks)
        return None

    def _prepare_handoff(
        self, body: Body, sequences: list[Sequence], remote: RemoteBlocks | None, reply: Reply
    ) -> None:
        if remote:
            reported = remote.remote_prefill_cached_tokens
            reply.remote_cached_tokens = len(sequences[-1].tokens) if reported is None else reported
        elif self._transfer_params(body).get("do_remote_decode"):
            for sequence in sequences:
                sequence.keeps_blocks = not self._process.faults.no_handoff_params

    async def _decline(self, remote: RemoteBlocks | None) -> None:
        """Tell the prefill engine that its blocks will not be read."""
        if remote:
            connector = self._process.connector
            with suppress(TransferError):
                connector.finish(await connector.claim(remote))

    def _choose_rank(self, exchange: Exchange, body: Body, sequences: int) -> Rank:
        ranks = self._process.ranks
        pinned = pinned_rank(exchange.headers.get("x-data-parallel-rank"), body, self._config)
        if pinned is not None:
            rank = ranks[pinned]
        elif self._config.kind == "vllm":
            rank = min(ranks, key=lambda rank: _WAITING_WEIGHT * rank.waiting + rank.running)
        else:
            rank = next(self._turns)
        if not rank.scheduler.has_room_for(sequences):
            raise ApiError("The request queue is full.", 503)
        return rank

    async def _answer_whole(
        self, exchange: Exchange, record: ReceivedRequest, generation: Generation, reply: Reply
    ) -> None:
        try:
            async for _ in generation.tokens():
                pass
        except TransferError as error:
            raise _failed_transfer() from error
        record.outcome = "finished"
        await exchange.reply_json(reply.whole(generation.handoff))

    async def _stream(
        self, exchange: Exchange, record: ReceivedRequest, generation: Generation, reply: Reply
    ) -> None:
        stream = _EventStream(exchange, self._process.faults.break_after_chunks)
        # SGLang holds its headers back until it has a first token.
        if self._config.kind == "vllm":
            await stream.begin()
        try:
            async for index, position in generation.tokens():
                await stream.send(reply.token_events(index, position))
        except TransferError:
            record.outcome = "rejected"
            await stream.send([_failed_transfer().body(self._config.kind)])
        else:
            await stream.send(reply.closing_events())
        await stream.send_data(b"[DONE]")
        record.outcome = record.outcome or "finished"
        await exchange.end_stream()
