"""Which routes each kind serves, which of them its API key covers, and the small handlers."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec

from kvrouter.simulator.api import discovery, metrics
from kvrouter.simulator.api.chat import chat_prompt
from kvrouter.simulator.api.endpoints import ENDPOINTS
from kvrouter.simulator.api.health import Health
from kvrouter.simulator.api.inference import Inference
from kvrouter.simulator.api.messages import parse_messages
from kvrouter.simulator.api.validation import adapter_for
from kvrouter.simulator.http.body import Body, convert, parse_body, parse_json
from kvrouter.simulator.http.errors import ApiError
from kvrouter.simulator.http.server import Exchange
from kvrouter.simulator.process import Process
from kvrouter.simulator.tokenizer import VOCABULARY_LIMIT, decode, encode

_VLLM_GUARDED = ("/v1", "/v2", "/inference", "/cohere")
_RENDERED = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
_SGLANG_UNGUARDED = ("/health", "/ready", "/metrics")
_FLUSHED = (
    b"Cache flushed.\nPlease check backend logs for more details. "
    b"(When there are running or waiting requests, the operation will not be performed.)\n"
)

Handler = Callable[[Exchange], Awaitable[None]]
Table = dict[tuple[str, str], Handler]


class _Detokenize(msgspec.Struct):
    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=VOCABULARY_LIMIT)]]


class Routes:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._config = process.config
        self._health = Health(process)
        inference = Inference(process)
        offered = [path for path, endpoint in ENDPOINTS.items() if self._config.kind in endpoint.replies]
        self._table: Table = {
            **{("POST", path): inference.handle for path in offered},
            ("POST", "/tokenize"): self._tokenize,
            ("POST", "/detokenize"): self._detokenize,
            ("POST", "/v1/messages/count_tokens"): self._count_tokens,
            ("GET", "/v1/models"): self._document(discovery.models),
            ("GET", "/metrics"): self._metrics,
        }
        self._table |= self._vllm_routes() if self._config.kind == "vllm" else self._sglang_routes()

    async def handle(self, exchange: Exchange) -> None:
        if not self._authorized(exchange):
            await exchange.reply_json({"error": "Unauthorized"}, 401)
        elif handler := self._table.get((exchange.method, exchange.path)):
            try:
                await handler(exchange)
            except ApiError as error:
                await exchange.reply_json(error.body(self._config.kind, exchange.path), error.status)
        elif any(path == exchange.path for _, path in self._table):
            await exchange.reply_json({"detail": "Method Not Allowed"}, 405)
        else:
            await exchange.reply_json({"detail": "Not Found"}, 404)

    def _vllm_routes(self) -> Table:
        routes: Table = {
            ("GET", "/health"): self._health.report,
            ("GET", "/version"): self._document(discovery.vllm_version),
            ("POST", "/reset_prefix_cache"): self._reset_prefix_cache,
        }
        if self._config.render_routes or self._config.release >= (0, 33):
            routes |= {("POST", f"{path}/render"): self._render for path in _RENDERED}
        if self._config.discovery:
            routes["GET", "/kv_event_sources"] = self._document(discovery.vllm_event_sources)
        return routes

    def _sglang_routes(self) -> Table:
        return {
            ("GET", "/health"): self._health.generate,
            ("GET", "/health_generate"): self._health.generate,
            ("GET", "/ready"): self._health.report,
            ("GET", "/server_info"): self._document(discovery.sglang_server_info),
            ("GET", "/model_info"): self._document(discovery.sglang_model_info),
            ("GET", "/v1/loads"): self._document(discovery.sglang_loads),
            ("POST", "/v1/tokenize"): self._tokenize,
            ("POST", "/v1/detokenize"): self._detokenize,
            ("GET", "/flush_cache"): self._flush_cache,
            ("POST", "/flush_cache"): self._flush_cache,
        }

    def _authorized(self, exchange: Exchange) -> bool:
        if self._config.kind == "vllm":
            guarded = exchange.path.startswith(_VLLM_GUARDED)
        else:
            guarded = not exchange.path.startswith(_SGLANG_UNGUARDED)
        scheme, _, key = exchange.headers.get("authorization", "").partition(" ")
        presented = key if scheme.lower() == "bearer" else None
        return not guarded or not self._config.api_key or presented == self._config.api_key

    def _document(self, describe: Callable[[Process], Any]) -> Handler:
        return lambda exchange: exchange.reply_json(describe(self._process))

    async def _metrics(self, exchange: Exchange) -> None:
        await exchange.reply(200, metrics.exposition(self._process).encode(), metrics.CONTENT_TYPE)

    async def _reset_prefix_cache(self, exchange: Exchange) -> None:
        await exchange.reply_json({"success": self._process.reset_cache()})

    async def _flush_cache(self, exchange: Exchange) -> None:
        if self._process.reset_cache():
            await exchange.reply(200, _FLUSHED)
        else:
            await exchange.reply(400, b"Flush cache failed.\n")

    def _begin_tokenizing(self) -> None:
        self._process.request_log.tokenize_calls += 1
        if (status := self._process.faults.tokenize_status) is not None:
            raise ApiError("Injected failure", status)

    async def _render(self, exchange: Exchange) -> None:
        if not self._config.render_routes:
            raise ApiError("The render routes need --enable-scale-out.", 403, label="PermissionDeniedError")
        self._begin_tokenizing()
        body = ENDPOINTS[exchange.path.removesuffix("/render")].parse(parse_json(exchange.body), "vllm")
        prompt = chat_prompt(body, "vllm", self._config.builtin_encoder)
        features = {
            "mm_hashes": {"image": [each.identifier for each in prompt.images]},
            "mm_placeholders": {
                "image": [{"offset": each.start, "length": each.length} for each in prompt.images]
            },
            "kwargs_data": None if body.mm_payload == "none" else {"image": ["AAAA"] * len(prompt.images)},
        }
        await exchange.reply_json(
            {"token_ids": prompt.tokens, "features": features if prompt.images else None}
        )

    async def _detokenize(self, exchange: Exchange) -> None:
        self._begin_tokenizing()
        text = decode(convert(parse_json(exchange.body), _Detokenize).tokens)
        await exchange.reply_json({"prompt" if self._config.kind == "vllm" else "text": text})

    async def _count_tokens(self, exchange: Exchange) -> None:
        self._begin_tokenizing()
        body = parse_messages(convert(parse_json(exchange.body), dict) | {"max_tokens": 1}, self._config.kind)
        await exchange.reply_json({"input_tokens": len(self._chat_tokens(body))})

    def _chat_tokens(self, body: Body) -> list[int]:
        return chat_prompt(body, self._config.kind, self._config.builtin_encoder).tokens

    async def _tokenize(self, exchange: Exchange) -> None:
        self._begin_tokenizing()
        tokens = self._tokens(parse_body(parse_json(exchange.body)))
        reply = {"count": len(tokens), "max_model_len": self._config.max_model_len, "tokens": tokens}
        await exchange.reply_json(reply | {"token_strs": None} if self._config.kind == "vllm" else reply)

    def _tokens(self, body: Body) -> list[int]:
        if self._config.kind == "vllm":
            adapter_for(body, self._config)
            # vLLM's route lacks these fields, so it can disagree with the chat route.
            body.tool_choice = None
            if self._config.release < (0, 35):
                body.reasoning_effort = body.response_format = None
        if body.messages is not None:
            return self._chat_tokens(body)
        if not isinstance(body.prompt, str):
            raise ApiError("Either a string `prompt` or `messages` must be provided.")
        return encode(body.prompt)
