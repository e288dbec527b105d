"""Gives block keys to a prompt's images and other media, and so to all that follows them.

An engine hashes an image after processing it, which the router cannot do. So either a worker renders the
prompt and names its images, or each image is replaced with a stand-in: text made from a digest of its bytes.
No event confirms the blocks of a stand-in, so they match only the router's own record of what it sent.
"""

from collections import OrderedDict
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.router.engines.prompts.chat import Json, text_of
from kvrouter.router.tokenize.counters import TokenizeReason
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.state.index.keys import Prompt, chain

STAND_IN_TOKENS = 512
"""The usual size of an image. The router cannot know the real one."""
_FILLER = " the" * (STAND_IN_TOKENS - 32)  # A word that every tokenizer has as one token.
_MAX_ITEMS = 1024
_URL_FIELDS = ("image_url", "video_url", "audio_url")
# Clients move these to the newest message in each turn.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")
_MAX_REMEMBERED_BYTES = 32 * 2**20
_BYTES_PER_ENTRY = 512
_BYTES_PER_SPAN = 256


class MediaSpan(NamedTuple):
    """Where an item's placeholder tokens are in a prompt, and the engine's name for it."""

    identifier: str
    offset: int
    length: int


class Rendering(NamedTuple):
    packed: bytes
    spans: tuple[MediaSpan, ...]


class StandIns(NamedTuple):
    messages: list[Json]
    digests: list[bytes]
    needs_fetch: bool
    """Some item is given by its URL, so rendering the prompt would make a worker download it."""


def has_media(messages: list[Json]) -> bool:
    contents = (message.get("content") for message in messages)
    return any(None in map(text_of, content) for content in contents if isinstance(content, list))


def with_stand_ins(messages: list[Json]) -> StandIns:
    """Raises NoTokensError if there are too many items."""
    items: list[Json] = []
    digests: list[bytes] = []

    def stand_in(part: Json) -> Json:
        if len(items) == _MAX_ITEMS:
            raise NoTokensError(TokenizeReason.TOO_LARGE)
        items.append(part)
        digests.append(digest_of({name: value for name, value in part.items() if name not in _CACHE_HINTS}))
        return {"type": "text", "text": digests[-1].hex() + _FILLER}

    replaced = [
        message | {"content": [stand_in(part) if text_of(part) is None else part for part in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]
    return StandIns(replaced, digests, any(map(_is_fetched, items)))


def stand_in_tokens(media: object) -> bytes:
    """Packed ids for the first item of a field of SGLang's own routes. They go before the prompt's text."""
    while isinstance(media, list):
        media = media[0]
    digest = digest_of(media)
    return digest * (STAND_IN_TOKENS * TOKEN_BYTES // len(digest))


def digest_of(item: object) -> bytes:
    return xxh3_128_digest(msgspec.json.encode(item))


def _is_fetched(part: Json) -> bool:
    sources = (part.get(name) for name in (*_URL_FIELDS, "source"))
    urls = (each.get("url") if isinstance(each, dict) else each for each in sources)
    return any(isinstance(url, str) and not url.startswith("data:") for url in urls)


class RenderedPrompt(Prompt):
    """Its keys hold the engine's names for its media, as those of vLLM's events do."""

    __slots__ = ("spans",)
    spans: tuple[MediaSpan, ...]

    def keys(self, block_size: int) -> list[int]:
        if block_size not in self._keys:
            count = len(self.tokens) // TOKEN_BYTES // block_size
            by_block: dict[int, list[tuple[str, int]]] = {}
            for identifier, offset, length in self.spans:
                for block in range(offset // block_size, min(count, (offset + length - 1) // block_size + 1)):
                    by_block.setdefault(block, []).append((identifier, offset - block * block_size))
            media = [b""] * count
            for block, items in by_block.items():
                media[block] = msgspec.msgpack.encode(items)
            self._keys[block_size] = chain(self.root, self.tokens, block_size, media)
        return self._keys[block_size]


class _Opening(NamedTuple):
    """The part of a prompt up to its last item: in the engine's tokens, and in ours with stand-ins."""

    theirs: Rendering
    our_length: int
    our_digest: bytes

    @property
    def size(self) -> int:
        return len(self.theirs.packed) + _BYTES_PER_SPAN * len(self.theirs.spans) + _BYTES_PER_ENTRY


class Renderings:
    """Recent renderings. A turn that adds only text reuses the last one, and so asks no worker."""

    def __init__(self) -> None:
        self._openings: OrderedDict[bytes, _Opening] = OrderedDict()
        self._size = 0

    def recall(self, key: bytes, ours: bytes) -> Rendering | None:
        """`key` stands for the prompt's items, and `ours` is its tokens with stand-ins."""
        opening = self._openings.get(key)
        if opening is None or xxh3_128_digest(ours[: opening.our_length]) != opening.our_digest:
            return None
        self._openings.move_to_end(key)
        return Rendering(opening.theirs.packed + ours[opening.our_length :], opening.theirs.spans)

    def remember(self, key: bytes, ours: bytes, theirs: Rendering) -> None:
        # Unless our tokens end as the engine's do, we could not add the next turn's to them.
        if not (shared := _shared_end(ours, theirs.packed)):
            return
        length = len(ours) - shared
        opening = _Opening(
            theirs._replace(packed=theirs.packed[:-shared]), length, xxh3_128_digest(ours[:length])
        )
        if replaced := self._openings.pop(key, None):
            self._size -= replaced.size
        self._openings[key] = opening
        self._size += opening.size
        while self._size > _MAX_REMEMBERED_BYTES:
            self._size -= self._openings.popitem(last=False)[1].size


def _shared_end(first: bytes, second: bytes) -> int:
    """In bytes, of whole tokens."""
    low, high = 0, min(len(first), len(second)) // TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first.endswith(second[-middle * TOKEN_BYTES :]) else (low, middle - 1)
    return low * TOKEN_BYTES
