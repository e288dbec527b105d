"""Estimates the length of what the router does not tokenize."""

from kvrouter.router.engines.prompts.chat import Json, texts_of

_CHARS_PER_TOKEN = 4
# A second of speech is about 25 tokens, and 16 to 32 KB.
_AUDIO_BYTES_PER_TOKEN = 1000


def characters_in(request: Json) -> int:
    contents = [message.get("content") for message in request.get("messages", ())] or [request.get("prompt")]
    contents += [message.get("reasoning_content") for message in request.get("messages", ())]
    return sum(len(text) for content in contents for text in texts_of(content))


def estimate_tokens(characters: int) -> int:
    return max(1, characters // _CHARS_PER_TOKEN)


def estimate_audio_tokens(file_bytes: int) -> int:
    return max(1, file_bytes // _AUDIO_BYTES_PER_TOKEN)
