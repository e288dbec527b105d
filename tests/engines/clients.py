"""Asks each inference API through its official client, and gives the answers one shape."""

import random
from typing import Any, NamedTuple

import anthropic
import openai

from tests.engines.launch import MODEL

APIS = ("completions", "chat", "responses", "messages")
_MAX_TOKENS = 8


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int
    headers: Any
    usage: Any

    @property
    def predicted_tokens(self):
        return int(self.headers["x-kvrouter-cached-tokens"])


def story(seed, sentences=16):
    """About 8 tokens a sentence."""
    chance = random.Random(seed)
    people, things = ["clerk", "baker", "nurse", "driver"], ["apples", "boxes", "chairs"]
    return " ".join(
        f"The {chance.choice(people)} sold {chance.randint(2, 99)} {chance.choice(things)}."
        for _ in range(sentences)
    )


class Clients:
    def __init__(self, stack, url):
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=180)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0, timeout=180)
        stack.push_async_callback(self.openai.close)
        stack.push_async_callback(self.anthropic.close)

    async def ask(self, api, prompt, stream=False, **extra):
        """The prompt is a text or, except for completions, a list of messages."""
        if api != "completions" and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        common = {"model": MODEL, "extra_body": {"temperature": 0, **extra}}
        if api == "messages":
            return await self._messages(stream, messages=prompt, max_tokens=_MAX_TOKENS, **common)
        if api == "responses":
            return await self._responses(stream, input=prompt, max_output_tokens=_MAX_TOKENS, **common)
        field = "messages" if api == "chat" else "prompt"
        return await self._completions(stream, **{field: prompt}, max_tokens=_MAX_TOKENS, **common)

    async def _completions(self, stream, **request):
        route = self.openai.chat.completions if "messages" in request else self.openai.completions
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        raw = await route.with_raw_response.create(**request, **options)
        parts = [each async for each in raw.parse()] if stream else [raw.parse()]
        text = "".join(_text_of(choice) for part in parts for choice in part.choices)
        usage = parts[-1].usage
        return Answer(
            text, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, raw.headers, usage
        )

    async def _responses(self, stream, **request):
        raw = await self.openai.responses.with_raw_response.create(**request, stream=stream)
        if stream:
            events = [each async for each in raw.parse()]
            text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
            usage = events[-1].response.usage
        else:
            text, usage = raw.parse().output_text, raw.parse().usage
        return Answer(text, usage.input_tokens, usage.input_tokens_details.cached_tokens, raw.headers, usage)

    async def _messages(self, stream, **request):
        if stream:
            async with self.anthropic.messages.stream(**request) as events:
                message, headers = await events.get_final_message(), events.response.headers
        else:
            raw = await self.anthropic.messages.with_raw_response.create(**request)
            message, headers = await raw.parse(), raw.headers
        usage = message.usage
        cached = usage.cache_read_input_tokens or 0
        prompt_tokens = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
        return Answer("".join(block.text for block in message.content), prompt_tokens, cached, headers, usage)


def _text_of(choice):
    message = getattr(choice, "delta", None) or getattr(choice, "message", None)
    return (message.content if message else choice.text) or ""
