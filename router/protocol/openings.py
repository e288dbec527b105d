"""A hash of how a conversation opens, which is the same for all of its turns and on every replica."""

from collections.abc import Iterator
from typing import Any

import msgspec
from xxhash import xxh3_64, xxh3_64_intdigest

from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body

_OPENING_ROLES = ("system", "developer", "user")
# Claude Code puts this in its system prompt, with a value that changes in each request.
_BILLING_HEADER = "x-anthropic-billing-header"


def opening_hash(api: Api, body: Body) -> int:
    """Of a conversation's messages up to the first answer to its user, or else of the whole prompt.

    Nothing in a plain prompt shows where a shared preamble ends. `instructions` may differ between turns.
    """
    prompt = body.get(api.prompt_field)
    if isinstance(prompt, str):  # The Responses API's short form of a first message.
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        return xxh3_64_intdigest(body.undecoded(api.prompt_field) if api.prompt_field in body else body.raw)
    digest = xxh3_64()
    for content in (body.get("system"), *_opening_contents(prompt)):
        for part in content if isinstance(content, list) else [content]:
            digest.update(_substance(part))
    return digest.intdigest()


def _opening_contents(messages: list[Any]) -> Iterator[Any]:
    """Agents often open with a user message that all their conversations share, and then the real one."""
    has_user_spoken = False
    for message in messages:
        role = message.get("role") if isinstance(message, dict) else None
        if role in _OPENING_ROLES:
            has_user_spoken |= role == "user"
            yield message.get("content")
        elif has_user_spoken:
            return


def _substance(part: Any) -> bytes:
    """Clients move their cache markers from turn to turn, and with them turn a text into a list of parts."""
    if isinstance(part, dict):
        part = part.get("text", {key: value for key, value in part.items() if key != "cache_control"})
    if isinstance(part, str):
        return b"" if part.startswith(_BILLING_HEADER) else part.encode()
    return b"" if part is None else msgspec.json.encode(part, order="sorted")
