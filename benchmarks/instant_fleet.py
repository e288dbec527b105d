"""Two prefill and two decode workers that compute nothing, so that a router's own cost can be measured.

They tokenize for real, and stream vLLM's events, with token ids if they are asked for.
Each prefill worker announces the long system prompt whenever another router listens.
"""

import asyncio
import json
import sys
from array import array

import msgspec
import uvloop

from kvrouter.router.engines.registry import profile_of
from kvrouter.router.tokenize.local import load_tokenizers
from tests.support.publisher import Publisher, stored
from tests.support.rig import words
from tests.support.stub import STREAM_HEAD, Stub, chunk, reply

MODEL = "m"
PACE_S = 0.025
SENT_IDS = "with-ids"
"""The fingerprint of a stream that had token ids, which a router strips."""
LONG_SYSTEM_PROMPT = {"role": "system", "content": words(20_000, 0)[:63_000]}
_BLOCK = 16
_HEAD = {"id": "chatcmpl-0123456789abcdef", "created": 1_700_000_000, "model": MODEL}
_CHUNK_HEAD = {**_HEAD, "object": "chat.completion.chunk"}
_WORD_ID = 2229
_ANSWER = {
    **_HEAD,
    "object": "chat.completion",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "word"}, "finish_reason": "length"}],
    "usage": {"prompt_tokens": 200, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}},
}
_PARAMS = {"do_remote_prefill": True, "remote_engine_id": "p", "remote_host": "127.0.0.1", "remote_port": 1}


class _Asked(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 1
    kv_transfer_params: dict | None = None
    return_token_ids: bool = False


def _event(delta, more_of_choice, **more):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **more_of_choice}
    return chunk(b"data: %b\n\n" % msgspec.json.encode({**_CHUNK_HEAD, "choices": [choice], **more}))


async def start_worker(source, tokenizer, is_prefill):
    def tokens_of(body):
        return array("I", tokenizer.encode(body, profile_of("vllm").prompt_rules)).tolist()

    async def tokenize(call):
        key = "tokens" if call.path == "/tokenize" else "token_ids"
        return reply(msgspec.json.encode({key: tokens_of(msgspec.json.decode(call.body))}))

    async def chat(call):
        stub.calls.clear()
        asked = msgspec.json.decode(call.body, type=_Asked)
        if not asked.kv_transfer_params:
            return reply("the request was not handed off", 400)
        prompt_ids = None
        if asked.return_token_ids:
            prompt_ids = tokens_of(msgspec.json.decode(call.body))
        if not asked.stream:
            return (
                answer if prompt_ids is None else reply(_ANSWER | params | {"prompt_token_ids": prompt_ids})
            )
        opening = _event(
            {"role": "assistant", "content": ""}, {}, prompt_token_ids=prompt_ids, prompt_text=None
        )
        call.writer.write(STREAM_HEAD + opening)
        ids = {"token_ids": [_WORD_ID] if asked.return_token_ids else None}
        event = _event({"content": " word"}, ids)
        for _ in range(asked.max_tokens - 1):
            call.writer.write(event)
            await asyncio.sleep(PACE_S)
        ending = {"finish_reason": "length", "stop_reason": None, **ids}
        last = _event({"content": " word"}, ending, system_fingerprint=SENT_IDS if prompt_ids else "plain")
        return last + chunk(b"data: [DONE]\n\n") + chunk(b"")

    async def announce():
        ids = tokens_of({"messages": [LONG_SYSTEM_PROMPT]})[: -2 * _BLOCK]
        hashes = list(range(1, len(ids) // _BLOCK + 1))
        told = 0
        while True:
            await asyncio.sleep(0.1)
            if told < (told := publisher.subscribers):
                publisher.send(stored(hashes, ids[: len(hashes) * _BLOCK], block_size=_BLOCK, medium="GPU"))

    params = {"kv_transfer_params": {**_PARAMS, "remote_block_ids": [list(range(16))]}} if is_prefill else {}
    answer, publisher = reply(_ANSWER | params), Publisher()
    publisher.topic = b""  # vllm-router ignores any other.
    card = {"id": MODEL, "owned_by": "vllm", "root": source, "max_model_len": 2**17}
    sources = {"0": {"endpoint": publisher.endpoint.replace("127.0.0.1", "*")}}
    routes = {
        "/v1/models": reply({"data": [card]}),
        "/kv_event_sources": reply(sources),
        "/tokenize": tokenize,
        "/version": reply({"version": "0.32.0"}),
    }
    stub = Stub(**routes, **{"/v1/chat/completions": chat, "/v1/chat/completions/render": tokenize})
    await stub.start()
    return stub.url, publisher.endpoint, announce


async def main(source):
    tokenizer = load_tokenizers(source, may_download=True)[0]
    workers = [await start_worker(source, tokenizer, is_prefill=number < 2) for number in range(4)]
    print(json.dumps([worker[:2] for worker in workers]), flush=True)
    await asyncio.gather(*(announce() for _, _, announce in workers[:2]))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
