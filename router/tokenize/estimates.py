"""Estimates the length of what the router does not tokenize, such as a prompt from its first image on."""

from kvrouter.router.engines.prompts.chat import Json, text_of, texts_of

_CHARS_PER_TOKEN = 4
_TOKENS_PER_MEDIA_ITEM = 512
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


def cut_at_media(messages: list[Json]) -> tuple[list[Json], int]:
    """The conversation up to its first image, and an estimate of the tokens cut off (0 without an image).

    The router cannot compute an engine's hash of an image, so it can match no block from there on.
    """
    for position, message in enumerate(messages):
        content = message.get("content")
        if not isinstance(content, list):
            continue
        first = next((index for index, part in enumerate(content) if text_of(part) is None), None)
        if first is not None:
            rest = [content[first:], *(later.get("content") or "" for later in messages[position + 1 :])]
            texts = [text_of(part) for each in rest for part in ([each] if isinstance(each, str) else each)]
            cut = sum(
                _TOKENS_PER_MEDIA_ITEM if text is None else estimate_tokens(len(text)) for text in texts
            )
            return [*messages[:position], {**message, "content": content[:first] or ""}], cut
    return messages, 0
