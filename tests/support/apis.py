"""One request in each API, and its answer as the official clients read it."""

from dataclasses import dataclass

import anthropic
import openai

from tests.support.bodies import body_for

PATHS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}


@dataclass
class Answer:
    text: str
    prompt_tokens: int
    cached_tokens: int


class Clients:
    def __init__(self, gateway, key="none"):
        common = {"api_key": key, "max_retries": 0}
        self.openai = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", **common)
        self.anthropic = anthropic.AsyncAnthropic(base_url=gateway.url, **common)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.openai.close()
        await self.anthropic.close()

    async def ask(self, api, text, stream, limit=4):
        body = body_for(PATHS[api], text, limit)
        if api == "messages":
            return await self._message(body, stream)
        if api == "responses":
            return await self._response(body, stream)
        create = (self.openai.chat.completions if api == "chat" else self.openai.completions).create
        if stream:
            chunks = [
                c async for c in await create(**body, stream=True, stream_options={"include_usage": True})
            ]
        else:
            chunks = [await create(**body)]
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
        parts = [(c.delta if stream else c.message).content if api == "chat" else c.text for c in choices]
        usage = chunks[-1].usage
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        return Answer("".join(filter(None, parts)), usage.prompt_tokens, cached or 0)

    async def _response(self, body, stream):
        response = await self.openai.responses.create(**body, stream=stream)
        if stream:
            response = [event async for event in response][-1].response
        usage = response.usage
        return Answer(response.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens)

    async def _message(self, body, stream):
        if stream:
            async with self.anthropic.messages.stream(**body) as events:
                message = await events.get_final_message()
        else:
            message = await self.anthropic.messages.create(**body)
        usage = message.usage
        read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        return Answer(message.content[0].text, usage.input_tokens + read + written, read)
